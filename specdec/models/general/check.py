"""Checking, on a skeleton, that our way of running a model gives what its own forward pass gives."""

from collections.abc import Sequence

import torch
from torch import Tensor

import hal
from specdec.errors import SpecdecError
from specdec.models.context import BuildContext
from specdec.models.general import UnsupportedError, attention
from specdec.models.general.classes import use_attention
from specdec.models.general.passes import Passes, first_tensor
from specdec.models.general.skeleton import Call, Skeleton
from specdec.models.general.survey import AttentionCall
from specdec.models.layers.rotary import Rotation
from specdec.models.weights import Weights
from specdec.state.running import RunningBatch

TOKENS = 11
_TOLERANCE = 2e-4  # of the largest value


class Check:
    """Each layer and each attention module is compared on its own, so that rounding cannot add up with depth."""

    def __init__(self, skeleton: Skeleton, calls: Sequence[AttentionCall], limit: int) -> None:
        """Runs the model's own pass, with its eager attention."""
        self._skeleton, self._calls, self._limit, anatomy = skeleton, calls, limit, skeleton.anatomy
        self._tokens = torch.arange(3, 3 + min(TOKENS, limit)) * 7 % skeleton.modules[anatomy.embedding].num_embeddings
        self._compared = {*skeleton.layers, *(call.module for call in calls)}
        self._expected: list[Tensor] = []
        self.trace: list[Call] = []  # every module's calls, as they ended
        use_attention(skeleton.modules[anatomy.trunk], "eager")
        with skeleton.watching(skeleton.modules, self._note), skeleton.running():
            self._logits = skeleton.model(input_ids=self._tokens[None], use_cache=False).logits
        if not self._logits.isfinite().all() or self._logits.min() == self._logits.max():
            raise SpecdecError("With it, the model's own forward pass gives logits that are all alike or not finite.")

    def run(self) -> None:
        """Runs ours, and raises where it differs. The skeleton's whole model cannot be called after it.

        One more token follows, at the last position. Like another request's in the same pass, it must change nothing.
        """
        skeleton, count, zero = self._skeleton, len(self._tokens) + 1, torch.zeros(1, dtype=torch.long)
        tokens, positions = torch.cat([self._tokens, zero]), torch.tensor([*range(count - 1), self._limit - 1])
        context = BuildContext(hal.Ops(), torch.device("cpu"), torch.float32, 0, lambda size: None)
        layers = [attention.PagedAttention(Weights("", None, context, 0), "", call) for call in self._calls]
        for layer in layers:
            layer.allocate_pages(1, count)
        batch = RunningBatch(zero, zero, (zero[None].int(),), count, None).rectangle(0, count)
        use_attention(skeleton.modules[skeleton.anatomy.trunk], attention.NAME)
        passes, unturned = Passes(skeleton.model, skeleton.anatomy), Rotation(torch.empty(count, 0), {})
        with skeleton.watching(self._compared, self._compare), skeleton.running():
            with attention.attending(layers, unturned, batch):
                hidden = passes.hidden(tokens, positions)
            logits = passes.logits(hidden)
        _require_equal(logits[:-1], self._logits, "its logits")

    def _note(self, call: Call) -> None:
        self.trace.append(call)
        if call.path in self._compared:
            self._expected.append(first_tensor(call.output).clone())

    def _compare(self, call: Call) -> None:
        output, expected = first_tensor(call.output), self._expected.pop(0)
        count = len(self._tokens)
        output = output.narrow(output.shape.index(count + 1), 0, count)
        _require_equal(output, expected, call.path)
        output.copy_(expected.reshape(output.shape))


def _require_equal(ours: Tensor, theirs: Tensor, where: str) -> None:
    if not (ours.flatten() - theirs.flatten()).abs().max() <= _TOLERANCE * theirs.abs().max():
        raise UnsupportedError(f"over paged attention, {where} would differ from the model's own forward pass")
