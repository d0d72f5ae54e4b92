"""Checks of ragged calls to the attention ops and their cache writes. `features` has the cases."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from hal.conformance.graphs import capture, rewrite
from hal.conformance.real import needles
from hal.conformance.real.caches import check_write
from hal.conformance.real.pages import Layer, Pages
from hal.conformance.rig import Rig, require
from hal.ops.types import Batch, Spans

Chunk = tuple[int, int]  # a request's tokens in the call, and its length with them
PADDING: Chunk = (0, 1)


class Call:
    """The `chunks` of a ragged call, with `outside` rows before and after them that have cache slots of their own."""

    def __init__(self, chunks: Sequence[Chunk], outside: tuple[int, int], in_graph: bool = False) -> None:
        first, last = ((count, max(count, 1)) for count in outside)
        self.chunks, self._in_graph = [first, *chunks, last], in_graph
        self.lengths = [length for _, length in self.chunks]

    def batch(self, pages: Pages) -> Batch:
        whole, size, slots = pages.batch(self.lengths, 1), pages.block_size, []
        for table, (count, length) in zip(whole.block_table, self.chunks, strict=True):
            index = torch.arange(length - count, length)
            slots.append(table[index // size].long() * size + index % size)
            if not count:
                table.zero_()
        *offsets, tokens = accumulate(count for count, _ in self.chunks)
        longest = tokens if self._in_graph else max(end - begin for begin, end in pairwise(offsets))
        spans = Spans(torch.tensor(offsets, dtype=torch.int32), longest, None if self._in_graph else tuple(offsets))
        table, lengths = whole.block_table[1:-1].clone(), whole.lengths[1:-1].clone()
        return Batch(longest, table, lengths, torch.cat(slots), lengths.clone(), spans=spans)


class Scene:
    """A `call` written to `pages`. The scratch block is NaN, as are the outside rows and their cache entries."""

    def __init__(self, rig: Rig, layer: Layer, pages: Pages, call: Call) -> None:
        self._rig, self._layer, self._counts = rig, layer, [count for count, _ in call.chunks]
        self.batch = call.batch(pages)
        self._requests = [needles.random_request(rig, layer, length, count) for count, length in call.chunks[1:-1]]
        before, after = (rig.randn(self._counts[at], layer.heads, layer.size) * torch.nan for at in (0, -1))
        self.queries = layer.laid_out(torch.cat([before, *(request.queries for request in self._requests), after]))
        slots = self.batch.cache_slots
        for part in pages.parts:
            part[rig.put(slots // pages.block_size)] = torch.nan
        for table, request in zip(self.batch.block_table, self._requests, strict=True):
            pages.store(table, request.entries)
        for part in pages.parts:
            part[0] = torch.nan

    def check(self, what: str, output: Tensor) -> None:
        """Compare the op's `output`, on the host, with the reference's for each request alone."""
        rows = self._layer.by_token(output)
        require(len(rows) == sum(self._counts), f"{what} has shape {tuple(output.shape)}.")
        before, *owned, after = rows.split(self._counts)
        for at, (request, actual) in enumerate(zip(self._requests, owned, strict=True)):
            if len(actual):
                whose = f"{what} of request {at}, of length {len(request.entries[0])},"
                self._rig.close_to(whose, actual, needles.expected(self._layer, request))
        outside = torch.cat([before, after])
        self._rig.same(f"{what} outside the offsets", outside, torch.zeros_like(outside))


def write(rig: Rig, layer: Layer, call: Call) -> None:
    pages = Pages(rig, layer, call.lengths)
    check_write(rig, layer, pages, call.batch(pages))


def attention(rig: Rig, layer: Layer, call: Call, **cache: int) -> None:
    pages = Pages(rig, layer, call.lengths, **cache)
    scene = Scene(rig, layer, pages, call)
    output = layer.attend(rig.ops, rig.input(scene.queries), pages.cache, rig.input(scene.batch))
    scene.check("The output", rig.result(output))


def new_offsets(rig: Rig, layer: Layer) -> None:
    """A graph is captured on padding, and must then serve any division of its tokens."""
    padding, *calls = (
        Call(chunks, (before, 192 - before - sum(count for count, _ in chunks)), in_graph=True)
        for before, chunks in (
            (0, [PADDING] * 3),
            (0, [(192, 192), PADDING, PADDING]),
            (5, [(1, 300), (70, 70), (33, 130)]),
            (150, [(2, 2), (17, 257), PADDING]),
        )
    )
    pages = Pages(rig, layer, [300] * len(padding.lengths), graphs=1)
    blank = Scene(rig, layer, pages, padding)
    mirror = blank.batch.lengths.clone()
    queries, batch = rig.put(blank.queries), replace(rig.put(blank.batch), mirror=mirror)
    graph = capture(rig, partial(layer.attend, rig.ops, queries, pages.cache, batch))
    for call in calls:
        scene = Scene(rig, layer, pages, call)
        rewrite((queries, batch), rig.put((scene.queries, scene.batch)))
        mirror.copy_(scene.batch.lengths)
        scene.check("The replay's output", rig.get(graph.replay()))
