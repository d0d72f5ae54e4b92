"""DFlash, whose drafts do not depend on each other. The other block drafters add to it."""

import torch
from torch import Tensor

import hal
from specdec.drafters.base import Draft, Drafter, Lattice, tokens_at
from specdec.drafters.block.backbone import Backbone
from specdec.drafters.block.wiring import BlockWiring
from specdec.models.caches import Caches
from specdec.models.protocol import Model
from specdec.models.reads import Reads
from specdec.models.weights import Weights
from specdec.state.batch import ForwardBatch
from specdec.state.running import RunningBatch
from specdec.state.slots import Slots

_FOR_TRAINING = ("d2t", "t2d", "verifier_lm_head.weight", "verifier_norm.weight")


class BlockDrafter(Drafter):
    """Its cache has an entry for each token that the target has read, which depends on no later token."""

    is_serial = False

    def __init__(self, weights: Weights, wiring: BlockWiring, target: Model) -> None:
        self._wiring, self._backbone = wiring, Backbone(weights, wiring, target)
        self.caches, self.taps = Caches(layer.mixer for layer in self._backbone.layers), wiring.taps
        self._vocabulary = None if wiring.vocabulary is None else wiring.vocabulary.to(weights.context.device)
        self._take_heads(weights)
        weights.finish(ignoring=_FOR_TRAINING)

    def bind(self, ops: hal.Ops, slots: Slots) -> None:
        super().bind(ops, slots)
        self._masks = slots.lengths.new_full((len(slots.lengths) * self._wiring.rows,), self._wiring.mask_token)

    def observe(self, batch: ForwardBatch, features: list[Tensor], kept: Tensor, prompt: bool) -> None:
        self._backbone.write_context(batch, features)

    def idle(self, batch: ForwardBatch, features: list[Tensor]) -> None:
        """The target's hidden states are gone after this step, so their entries cannot wait."""
        self._backbone.write_context(batch, features)

    def propose(self, running: RunningBatch, depth: int) -> Draft:
        _, states = self._block(running, depth)
        logits = self._backbone.logits(states)
        draft = Draft.full(self._independent(logits, running))
        return self.with_chances(draft, logits, running, self._vocabulary) if self.wants_chances else draft

    def lattice(self, running: RunningBatch, height: int, candidates: int) -> Lattice:
        _, states = self._block(running, height)
        logits = self._backbone.logits(states)[:, :, None]
        scores, columns = self.shortlist(logits, running, candidates, self._vocabulary)
        return Lattice(tokens_at(columns[:, :, 0], self._vocabulary), scores.log_softmax(-1))

    def reach(self, depth: int, tree: bool = False) -> int:
        return self._wiring.rows if depth else 0

    def reads(self, depth: int) -> Reads:
        return self._backbone.context_reads + self._backbone.block_reads * self.passes(depth)

    def activations(self) -> int:
        return self._backbone.activations

    def _take_heads(self, weights: Weights) -> None:
        """Whatever the checkpoint holds besides the backbone."""

    def _block(self, running: RunningBatch, depth: int) -> tuple[Tensor, Tensor]:
        """The anchors (requests, 1), and the backbone's states."""
        anchors = self.slots.read(running.slots, running.starts[:, None])
        return anchors, self._backbone(anchors, running, depth)

    def _independent(self, logits: Tensor, running: RunningBatch) -> Tensor:
        """Sample all places at once. The penalties see masks where the earlier drafts will be."""
        requests, depth, _ = logits.shape
        pending = self._masks[: requests * (depth - 1)].view(requests, depth - 1)
        return self.slots.sample(self.ops, logits, running, pending, self._vocabulary)


def parents_of(anchors: Tensor, tokens: Tensor) -> Tensor:
    """For candidates (requests, levels, count), those of the level before. The first level's are all the anchor."""
    return torch.cat([anchors[:, :, None].expand(-1, 1, tokens.shape[2]), tokens[:, :-1]], 1)
