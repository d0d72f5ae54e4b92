"""Keeping the hidden states that the target computes anyway while the engine generates."""

from collections.abc import Sequence

import torch
from torch import Tensor

import hal
from specdec.drafters.base import Drafter
from specdec.errors import SpecdecError
from specdec.models.context import BuildContext
from specdec.state.batch import ForwardBatch
from specdec.state.slots import Slots


class Recorder(Drafter):
    """Its table is indexed like the KV cache, so a block shared through the prefix cache brings its states along."""

    keeps_blocks = True

    def __init__(self, context: BuildContext, taps: tuple[int, ...], hidden: int) -> None:
        self.taps, self._context, self._hidden = taps, context, hidden

    def bind(self, ops: hal.Ops, slots: Slots) -> None:
        super().bind(ops, slots)
        shape = slots.block_tables.numel() * slots.block_size, len(self.taps), self._hidden
        self._table = torch.full(shape, torch.nan, dtype=self._context.dtype, device=self._context.device)

    def observe(self, batch: ForwardBatch, features: list[Tensor], kept: Tensor, prompt: bool) -> None:
        self.idle(batch, features)

    def idle(self, batch: ForwardBatch, features: list[Tensor]) -> None:
        self._table[batch.each(lambda segment: segment.paged[0].cache_slots)] = torch.stack(features, 1)

    def read(self, backend: hal.Backend, blocks: Sequence[int], count: int) -> Tensor:
        """The first `count` states in `blocks`, on the host. Call it before a later step can reuse the blocks."""
        paged = self._table.unflatten(0, (-1, self.slots.block_size))
        states = paged[hal.Backend.upload(backend, blocks)].flatten(0, 1)[:count].cpu()
        if not states[:, -1, 0].isfinite().all():  # the final norm spreads an overflow to every channel
            raise SpecdecError("The target's hidden states are not finite. Use --dtype bfloat16 or float32.")
        return states
