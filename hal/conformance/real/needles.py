"""Long requests whose output shows a single dropped or misplaced key.

Among thousands of random keys each weighs too little to be missed. So a few, the needles, point the way that every
query does, and share about three quarters of the softmax.
"""

import math
from collections.abc import Sequence
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hal.conformance.masks import CAUSAL, Mask
from hal.conformance.paged import batch_of
from hal.conformance.real.pages import Layer, Pages
from hal.conformance.rig import REFERENCE, Rig, mapped, require, widened
from hal.ops.types import Batch

_ROWS_AT_ONCE = 64  # for the reference, whose scores take float64


class Request(NamedTuple):
    queries: Tensor  # (width, heads, size)
    entries: tuple[Tensor, ...]  # (length, ...) for each part of the cache, keys first


class Scene:
    """Requests of these `lengths`, written to `pages`. `seen` holds the op's keywords for the `mask`."""

    def __init__(
        self, rig: Rig, layer: Layer, pages: Pages, lengths: Sequence[int], width: int, mask: Mask = CAUSAL
    ) -> None:
        self._rig, self._layer = rig, layer
        self.batch: Batch = pages.batch(lengths, width)
        self.seen = mask.draw(rig, len(lengths), width)
        span = 0 if mask == CAUSAL else mask.span or width
        self._requests = [random_request(rig, layer, length, width, span) for length in lengths]
        self.queries = layer.laid_out(torch.cat([request.queries for request in self._requests]))
        for table, request in zip(self.batch.block_table, self._requests, strict=True):
            pages.store(table, request.entries)

    def check(self, what: str, output: Tensor) -> None:
        """Compare the op's `output`, on the host, with the reference's."""
        rows, width = self._layer.by_token(output), self.batch.width
        require(len(rows) == width * len(self._requests), f"{what} has shape {tuple(output.shape)}.")
        for at, (request, actual) in enumerate(zip(self._requests, rows.split(width), strict=True)):
            own = mapped(itemgetter(slice(at, at + 1)), self.seen)
            whose = f"{what} of request {at}, of length {len(request.entries[0])},"
            self._rig.close_to(whose, actual, expected(self._layer, request, **own))


def positions(length: int, width: int, window: int | None, span: int = 0) -> list[int]:
    """Where the needles are: on both sides of the middle, of tiles' edges, and of the first and last rows' masks.

    A mask that is not causal has one at each of the `span` keys that it decides on, and wherever its windows may start.
    """
    first = length - width + 1  # keys that the first row sees
    edges = [0, 64, 128, 256, 512, *range(1024, length, 1024), length // 2, first, length]
    edges += range(length - span, length)
    if window:
        edges += [first - window, *range(length - window - span, length - window + 1)]
    return sorted({at for edge in edges for at in (edge - 1, edge) if 0 <= at < length})


def random_request(rig: Rig, layer: Layer, length: int, width: int, span: int = 0) -> Request:
    queries = rig.randn(width, layer.heads, layer.size)
    entries = tuple(rig.randn(length, *layer.entry) for _ in range(layer.PARTS))
    needles = positions(length, width, layer.window, span)
    # The last channels carry the direction, since a latent cache's others are its values too.
    direction = torch.cat([torch.zeros(layer.size - 32), (rig.randint(2, 32) * 2 - 1) / 32**0.5])
    lead = math.log(3 * length / len(needles))  # of a needle's score
    entries[0][needles] = _pointing(entries[0][needles], direction, 2 * lead)
    return Request(_pointing(queries, direction, layer.size**0.5 / 2), entries)


def _pointing(x: Tensor, direction: Tensor, reach: float) -> Tensor:
    """`x`, with its component along the unit `direction` set to `reach`."""
    return (x + (reach - (x * direction).sum(-1, keepdim=True)) * direction).to(x.dtype)


def expected(layer: Layer, request: Request, **mask: Any) -> Tensor:
    """The reference on a cache that is this request alone, as one block."""
    length = len(request.entries[0])
    cache: Any = layer.joined([widened(part)[None] for part in request.entries])
    seen, outputs = length - len(request.queries), []
    for queries in widened(request.queries).split(len(request.queries) if mask else _ROWS_AT_ONCE):
        seen += len(queries)
        batch = batch_of([[0]], [seen], len(queries), length, 1)
        outputs.append(layer.by_token(layer.attend(REFERENCE, layer.laid_out(queries), cache, batch, **mask)))
    return torch.cat(outputs)
