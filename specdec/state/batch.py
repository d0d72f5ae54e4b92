"""Where a pass's tokens are: in their sequences, in the cache, and in the host's mirror of the lengths."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

import hal


@dataclass(frozen=True)
class ImageRows:
    """What images bring to a pass over prompts. Each request has one row more than the pass: its next token's."""

    positions: Tensor  # (3, requests * width)
    mask: Tensor  # (requests, width + 1, 1): which rows are an image's
    features: Tensor  # (requests, width + 1, levels, hidden); anything, even NaN, outside the mask

    def embed(self, embedded: Tensor, following: bool = False) -> Tensor:
        """`embedded` tokens, with an image's features in place of each placeholder.

        They are the pass's own tokens or, if `following`, the token after each, which is what a drafter's head reads.
        """
        return self._fill(embedded, 0, slice(1, None) if following else slice(-1), add=False)

    def deepen(self, x: Tensor, layer: int) -> Tensor:
        """`layer`'s output, plus the features that the tower makes for that depth, if any."""
        return self._fill(x, layer + 1, slice(-1), add=True) if layer + 1 < self.features.shape[2] else x

    def _fill(self, x: Tensor, level: int, rows: slice, add: bool) -> Tensor:
        features = self.features[:, rows, level]
        x = x.view(features.shape)
        return torch.where(self.mask[:, rows], x + features if add else features, x).flatten(0, 1)


@dataclass(frozen=True)
class ForwardBatch:
    """The input of one forward pass: the same number of consecutive tokens from each request."""

    slots: Tensor  # (requests,)
    index: Tensor  # (requests, width): each token's place in its sequence
    paged: hal.Batch  # where they are in the paged cache
    state_slots: Tensor  # (requests,): where recurrent state is
    kept: Tensor | None  # (requests,): how many of the tokens become history, or None until drafts are accepted
    shifts: Tensor | None = None  # (requests,), for a vision model: position minus index, past the prompt's images
    images: ImageRows | None = None  # for a vision model's pass over prompts
    _updates: list[Callable[[Tensor], object]] = field(default_factory=list, init=False)

    def recur(self, op: Callable[[Tensor | None], Tensor]) -> Tensor:
        """Run `op(kept)`, which advances a recurrent state by `kept` tokens or, given None, leaves it alone."""
        if self.kept is None:
            self._updates.append(op)
        return op(self.kept)

    def keep(self, kept: Tensor) -> None:
        """Replay the accepted tokens' updates, so that no state ever holds a rejected draft."""
        while self._updates:
            self._updates.pop()(kept)

    def pick(self, per_token: Tensor, column: Tensor) -> Tensor:
        """From (requests * width, ...), each request's row at its `column`."""
        requests, width = self.index.shape
        return per_token[torch.arange(0, requests * width, width, device=column.device) + column]


@dataclass(frozen=True)
class RunningBatch:
    """The requests of one step. All its passes are offsets from `starts`, so device and host lengths agree."""

    slots: Tensor  # (requests,)
    starts: Tensor  # (requests,): the first token that the target has not read
    block_table: Tensor
    block_size: int
    mirror: Tensor | None  # `starts`, on the host
    shifts: Tensor | None = None  # as on `ForwardBatch`
    promise: str | None = None  # a feature of `Ops.sample` that holds for every request

    def forward_batch(self, offset: int, width: int, counts: Tensor | None = None) -> ForwardBatch:
        """The `width` tokens from `starts + offset`. Those past `counts`, or past a request's blocks, go to scratch."""
        column = torch.arange(offset, offset + width, device=self.starts.device)
        index = self.starts[:, None] + column
        blocks = self.block_table.gather(1, index // self.block_size)
        if counts is not None:
            blocks = blocks * (column < counts[:, None])
        cache_slots = torch.add(index % self.block_size, blocks, alpha=self.block_size).flatten()
        lengths = (self.starts + (offset + width)).to(torch.int32)
        paged = hal.Batch(width, self.block_table, lengths, cache_slots, self.mirror, offset + width)
        return ForwardBatch(self.slots, index, paged, self.slots, counts, self.shifts)
