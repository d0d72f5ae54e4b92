"""A transformers model as a `Model`."""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

from torch import Tensor, nn

from specdec.models.architecture import Architecture
from specdec.models.caches import Caches
from specdec.models.general import attention
from specdec.models.general.assembly import Assembly
from specdec.models.general.classes import use_attention
from specdec.models.general.passes import Passes
from specdec.models.general.plan import Plan, layer_input
from specdec.models.layers.rotary import Rotary
from specdec.models.reads import Reads
from specdec.models.weights import Weights
from specdec.state.batch import ForwardBatch

_STREAM_COPIES = 12  # as in `Decoder`, and a norm of the model's own may hold several more in float32


class GeneralModel:
    def __init__(self, weights: Weights, arch: Architecture, config: Any, plan: Plan) -> None:
        self._context = context = weights.context
        self.arch, self.group, anatomy, parts = arch, context.group, plan.anatomy, Assembly(weights, config, plan)
        self.embedding, self.head, model = parts.embedding, parts.head, parts.model
        self._reads, self._widest = parts.reads, parts.activations
        self._attention = [
            attention.PagedAttention(weights, anatomy.name(call.module), call) for call in plan.attention
        ]
        self.caches, self.rotary = Caches(self._attention), Rotary(context, arch)
        self._layers = [model.get_submodule(path) for path in plan.layers]
        use_attention(model.get_submodule(anatomy.trunk), attention.NAME)
        self._passes = Passes(model, anatomy)

    def __call__(self, tokens: Tensor, batch: ForwardBatch, taps: Sequence[int] = ()) -> tuple[Tensor, list[Tensor]]:
        # Padding may lie past the end of a table of positions.
        positions = batch.each(lambda segment: segment.index.flatten().clamp(max=self.arch.max_positions - 1))
        tapped: dict[int, Tensor] = {}

        def tap(at: int, _: nn.Module, args: Any, kwargs: Any) -> None:
            tapped[at] = layer_input(args, kwargs).flatten(1).to(self._context.dtype, copy=True)

        with attention.attending(self._attention, self.rotary(batch), batch), ExitStack() as hooks:
            for at in set(taps) - {len(self._layers)}:
                hooks.enter_context(self._layers[at].register_forward_pre_hook(partial(tap, at), with_kwargs=True))
            hidden = tapped[len(self._layers)] = self._passes.hidden(tokens, positions).to(self._context.dtype)
        return hidden, [tapped[at] for at in taps]

    def logits(self, hidden: Tensor) -> Tensor:
        return self._passes.logits(hidden).to(self._context.dtype)

    def reads(self, logits: bool = True) -> Reads:
        own = self._reads + self.head.reads if logits else self._reads
        return sum((layer.cache_reads for layer in self._attention), own)

    def activations(self) -> int:
        return _STREAM_COPIES * self.arch.hidden + self._widest + max(layer.activations for layer in self._attention)
