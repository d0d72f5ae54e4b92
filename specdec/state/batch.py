"""Where a pass's tokens are: on its one token axis, in their sequences, and in the cache.

Products and experts run once over that axis. What looks at other tokens runs once for each `Segment` of it.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate, pairwise

import torch
from torch import Tensor

import hal
from specdec.state.images import ImageRows


class ForwardBatch(ABC):
    """The input of one forward pass: one segment, or several."""

    slots: Tensor  # (requests,)

    @property
    @abstractmethod
    def segments(self) -> Sequence["Segment"]: ...

    @property
    @abstractmethod
    def rows(self) -> Sequence[slice]:
        """Of each segment, on the token axis."""

    @property
    def writer(self) -> "ForwardBatch":
        """The same tokens, in the segments that write the cache."""
        return self

    @abstractmethod
    def join(self, results: Sequence[Tensor], axis: int = 0) -> Tensor:
        """A result for each segment, as one for the pass. The last may be overwritten."""

    def each(self, fn: Callable[..., Tensor], *per_token: Tensor, axis: int = 0) -> Tensor:
        """`fn(segment, *its rows of per_token)` for each segment, joined along the results' `axis`."""
        pairs = zip(self.segments, self.rows, strict=True)
        return self.join([fn(segment, *(x[rows] for x in per_token)) for segment, rows in pairs], axis)

    @property
    def image_levels(self) -> int:
        """As on `ImageRows`, or 0 for a pass with none. Chunks come last."""
        images = self.segments[-1].images
        return images.levels if images else 0

    def with_images(self, fn: Callable[[ImageRows, Tensor], Tensor], x: Tensor) -> Tensor:
        """`x`, with `fn` applied to the rows of each segment that has images."""
        if not self.image_levels:
            return x
        return self.each(lambda own, rows: fn(own.images, rows) if own.images else rows, x)

    def changed(self, **fields: object) -> "ForwardBatch":
        """With these fields of every segment replaced."""
        return joined([replace(segment, **fields) for segment in self.segments])  # type: ignore[arg-type]

    def recur(self, op: Callable[..., Tensor], per_token: Sequence[Tensor], layer: object, state: Tensor) -> Tensor:
        """Run a recurrent op of `hal.Ops`. Over drafts it leaves `state` alone, until `Segment.keep` runs it again."""

        def run(segment: Segment, *rows: Tensor) -> Tensor:
            if segment.kept is None:  # A view would keep the whole pass's rows alive until `keep`.
                held = rows if segment is self else [x.clone() for x in rows]
                segment.updates.append(lambda kept: op(*held, layer, state, segment.state_slots, kept))
            spans = {"spans": segment.spans} if segment.spans else {}
            return op(*rows, layer, state, segment.state_slots, segment.kept, **spans)

        return self.each(run, *per_token)

    @abstractmethod
    def pick(self, per_token: Tensor, column: Tensor) -> Tensor:
        """From (tokens, ...), each request's row at its `column`."""


@dataclass(frozen=True)
class Segment(ForwardBatch):
    """Requests that share a call of attention or of a recurrence: a rectangle or, with `spans`, a ragged run."""

    slots: Tensor
    owners: Tensor  # the slot of each row of `index`
    index: Tensor  # each token's place in its sequence: (requests, width), or (tokens, 1) if ragged
    paged: tuple[hal.Batch, ...]  # where they are in each cache group
    state_slots: Tensor  # (requests,): where recurrent state is
    kept: Tensor | None  # (requests,): how many of the tokens become history, or None until drafts are accepted
    prompt: bool = False  # these are chunks, and not decoding requests
    spans: hal.Spans | None = None
    shifts: Tensor | None = None  # as `owners`, for a vision model: position minus index, past the prompt's images
    images: ImageRows | None = None  # for a vision model's prompts
    tree: Tensor | None = None  # as `Ops.attention` takes it. `index` then goes by depth, and `paged` by row.
    updates: list[Callable[[Tensor], object]] = field(default_factory=list, init=False)

    @property
    def segments(self) -> Sequence["Segment"]:
        return (self,)

    @property
    def rows(self) -> Sequence[slice]:
        return (slice(None),)

    def join(self, results: Sequence[Tensor], axis: int = 0) -> Tensor:
        return results[0]

    def each(self, fn: Callable[..., Tensor], *per_token: Tensor, axis: int = 0) -> Tensor:
        return fn(self, *per_token)

    def keep(self, kept: Tensor) -> None:
        """Replay the accepted tokens' updates, so that no state ever holds a rejected draft."""
        while self.updates:
            self.updates.pop()(kept)

    def pick(self, per_token: Tensor, column: Tensor) -> Tensor:
        if self.spans:  # padding has no rows, and takes any
            return per_token[(self.spans.offsets[:-1] + column).clamp(0, len(per_token) - 1)]
        requests, width = self.index.shape
        return per_token[torch.arange(0, requests * width, width, device=column.device) + column]


class _Mixed(ForwardBatch):
    """Rectangles, one after another."""

    def __init__(self, segments: Sequence[Segment]) -> None:
        self._segments = segments

    @property
    def segments(self) -> Sequence[Segment]:
        return self._segments

    @cached_property
    def slots(self) -> Tensor:  # type: ignore[override]
        return torch.cat([segment.slots for segment in self.segments])

    @cached_property
    def rows(self) -> Sequence[slice]:
        return [slice(*ends) for ends in pairwise([0, *accumulate(each.index.numel() for each in self.segments)])]

    def join(self, results: Sequence[Tensor], axis: int = 0) -> Tensor:
        return torch.cat(list(results), axis)

    def pick(self, per_token: Tensor, column: Tensor) -> Tensor:
        columns = column.split([len(segment.slots) for segment in self.segments])
        parts = zip(self.segments, self.rows, columns, strict=True)
        return torch.cat([segment.pick(per_token[rows], own) for segment, rows, own in parts])


class _Overlaid(_Mixed):
    """The decoding rectangle, over the first rows of a ragged segment that covers the whole axis.

    The chunks start where the real requests end, under the rectangle's padding. So a graph wastes no row on that.
    """

    @cached_property
    def rows(self) -> Sequence[slice]:
        return slice(self.segments[0].index.numel()), slice(None)

    @cached_property
    def writer(self) -> ForwardBatch:
        decodes, chunks = self.segments
        paged = [
            replace(whole, cache_slots=self.join([part.cache_slots, whole.cache_slots.clone()]))
            for part, whole in zip(decodes.paged, chunks.paged, strict=True)
        ]
        return replace(chunks, paged=tuple(paged))

    def join(self, results: Sequence[Tensor], axis: int = 0) -> Tensor:
        decoded, whole = results
        head = whole[self.rows[0]]
        torch.where(self._decoding.view(-1, *[1] * (whole.ndim - 1)), decoded, head, out=head)
        return whole

    @cached_property
    def _decoding(self) -> Tensor:
        decodes, chunks = self.segments
        assert chunks.spans
        return torch.arange(decodes.index.numel(), device=decodes.index.device) < chunks.spans.offsets[0]


def joined(segments: Sequence[Segment]) -> ForwardBatch:
    """One pass over `segments`."""
    if len(segments) == 1:
        return segments[0]
    return (_Overlaid if segments[-1].spans else _Mixed)(segments)
