"""A step's requests, and the segments that its passes read of them."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

import hal
from specdec.state.batch import Segment


@dataclass(frozen=True)
class RunningBatch:
    """All of a step's passes are offsets from `starts`, so device and host lengths agree."""

    slots: Tensor  # (requests,)
    starts: Tensor  # (requests,): the first token that the target has not read
    block_tables: tuple[Tensor, ...]  # for each cache group
    block_size: int
    mirror: Tensor | None  # `starts`, on the host
    shifts: Tensor | None = None  # as on `Segment`
    promise: str | None = None  # a feature of `Ops.sample` that holds for every request
    forced: Tensor | None = None  # (requests, depth): drafts that are settled already, or -1

    def __getitem__(self, requests: slice) -> "RunningBatch":
        return replace(
            self,
            slots=self.slots[requests],
            starts=self.starts[requests],
            block_tables=tuple(table[requests] for table in self.block_tables),
            mirror=None if self.mirror is None else self.mirror[requests],
            shifts=None if self.shifts is None else self.shifts[requests],
        )

    def rectangle(self, offset: int, width: int, counts: Tensor | None = None) -> Segment:
        """The `width` tokens from `starts + offset`. Those past `counts`, or past a request's blocks, go to scratch."""
        column = torch.arange(offset, offset + width, device=self.starts.device)
        index = self.starts[:, None] + column
        lengths = (self.starts + (offset + width)).to(torch.int32)
        paged = []
        for table in self.block_tables:
            blocks = table.gather(1, index // self.block_size)
            if counts is not None:
                blocks = blocks * (column < counts[:, None])
            paged.append(
                hal.Batch(width, table, lengths, self._cache_slots(blocks, index), self.mirror, offset + width)
            )
        return Segment(self.slots, self.slots, index, tuple(paged), self.slots, counts, shifts=self.shifts)

    def tree(self, mask: Tensor) -> Segment:
        """The last rows of a tree that begins at `starts`. `mask` is as `Ops.attention` takes it."""
        _, width, span = mask.shape
        index = mask.sum(2) + (self.starts[:, None] - 1)
        return replace(self.rectangle(span - width, width), index=index, tree=mask)

    def ragged(self, spans: hal.Spans, counts: Tensor, tokens: int) -> Segment:
        """The `counts` tokens from `starts`, among `tokens` rows. The other rows are scratch's.

        Here `mirror` must hold where each request's tokens end.
        """
        row, offsets = torch.arange(tokens, device=self.starts.device), spans.offsets
        request, owned = (row[:, None] >= offsets[1:-1]).sum(1), (row >= offsets[0]) & (row < offsets[-1])
        index = ((self.starts - offsets[:-1])[request] + row) * owned
        lengths = (self.starts + counts).to(torch.int32)
        paged = []
        for table in self.block_tables:
            slots = self._cache_slots(table[request, index // self.block_size] * owned, index)
            paged.append(hal.Batch(spans.longest, table, lengths, slots, self.mirror, spans=spans))
        shifts = None if self.shifts is None else self.shifts[request] * owned
        owners = self.slots[request] * owned
        return Segment(self.slots, owners, index[:, None], tuple(paged), self.slots, counts, spans=spans, shifts=shifts)

    def _cache_slots(self, blocks: Tensor, index: Tensor) -> Tensor:
        return torch.add(index % self.block_size, blocks, alpha=self.block_size).flatten()
