"""Laying a step's decodes and prompt chunks along the token axis of a pass."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

from specdec.engine.plan import Chunk

MAX_CHUNK_PADDING = 64  # tokens after any one chunk; the tables and caches reach this far past the context
_FREE_PADDING = 16  # a rectangle this much larger costs less than another rectangle


@dataclass(frozen=True)
class Layout:
    """A pass's shape, padding included: decoding requests, then chunks that are either in rectangles or ragged."""

    decodes: int = 0
    width: int = 1  # tokens of each decoding request
    rectangles: tuple[tuple[int, int], ...] = ()  # requests and width
    ragged: tuple[int, int] | None = None  # requests, and all the tokens of the pass
    offsets: tuple[int, ...] | None = None  # of the ragged chunks. A graph has none, and so serves any.

    @property
    def chunks(self) -> int:
        return self.ragged[0] if self.ragged else sum(requests for requests, _ in self.rectangles)

    @property
    def tokens(self) -> int:
        if self.ragged:
            return self.ragged[1]
        return self.decodes * self.width + sum(requests * width for requests, width in self.rectangles)


@dataclass(frozen=True)
class Pass:
    layout: Layout
    decodes: int  # that are not padding
    chunks: Sequence[Chunk] = ()

    @property
    def offsets(self) -> list[int]:
        """Each chunk's first row, and the end of the last."""
        layout, first = self.layout, self.decodes * self.layout.width
        widths = [width for requests, width in layout.rectangles for _ in range(requests)]
        return list(accumulate(widths or (chunk.count for chunk in self.chunks), initial=first))


@dataclass(frozen=True)
class Packer:
    """`graphs` are the layouts with chunks that have one, smallest first. With `strict`, no chunk may do without."""

    ragged: bool
    most_tokens: int
    graphs: Sequence[Layout] = ()
    strict: bool = False

    def passes(self, decodes: int, width: int, chunks: Sequence[Chunk]) -> Iterator[Pass]:
        """One pass for all of them, unless that would cost a chunk the graph that it must have."""
        if not chunks:
            yield Pass(Layout(decodes, width), decodes)
        elif self.ragged and (graph := self._graph(decodes, width, chunks)):
            yield Pass(graph, decodes, chunks)
        elif self.strict and self.graphs:
            if decodes:
                yield Pass(Layout(decodes, width), decodes)
            yield from self._in_graphs(chunks)
        else:
            yield self.eager(chunks, decodes, width)

    def eager(self, chunks: Sequence[Chunk], decodes: int = 0, width: int = 1) -> Pass:
        if self.ragged:
            offsets = tuple(accumulate((chunk.count for chunk in chunks), initial=decodes * width))
            return Pass(Layout(decodes, width, (), (len(chunks), offsets[-1]), offsets), decodes, chunks)
        spare = self.most_tokens - decodes * width - sum(chunk.count for chunk in chunks)
        groups = list(_grouped(chunks, spare))
        layout = Layout(decodes, width, tuple((len(group), group[0].count) for group in groups))
        return Pass(layout, decodes, [chunk for group in groups for chunk in group])

    def in_turns(self, chunks: Sequence[Chunk]) -> Iterator[Pass]:
        """Eager passes for any number of tokens."""
        return map(self.eager, _filled(chunks, self.most_tokens, len(chunks)))

    def _graph(self, decodes: int, width: int, chunks: Sequence[Chunk]) -> Layout | None:
        tokens = decodes * width + sum(chunk.count for chunk in chunks)
        for graph in self.graphs:
            serves = graph.decodes >= decodes and graph.width == width if decodes else not graph.decodes
            if serves and graph.tokens >= tokens and graph.chunks >= len(chunks):
                return graph
        return None

    def _in_graphs(self, chunks: Sequence[Chunk]) -> Iterator[Pass]:
        graphs = [graph for graph in self.graphs if not graph.decodes]
        if self.ragged:
            for some in _filled(chunks, graphs[-1].tokens, graphs[-1].chunks):
                yield from self.passes(0, 1, some)
            return
        for chunk in chunks:  # One chunk each, cut in two where the next graph is too far off.
            while chunk.count:
                fitting = (graph for graph in graphs if 0 <= graph.tokens - chunk.count <= MAX_CHUNK_PADDING)
                graph = next(fitting, None) or [graph for graph in graphs if graph.tokens < chunk.count][-1]
                part, chunk = _cut(chunk, graph.tokens)
                yield Pass(graph, 0, [part])


def _grouped(chunks: Sequence[Chunk], spare: int) -> Iterator[list[Chunk]]:
    """Chunks of like length share a rectangle, with at most about a quarter of padding, and `spare` tokens in all."""
    group: list[Chunk] = []
    real = 0
    for chunk in sorted(chunks, key=lambda chunk: -chunk.count):
        if group:
            padding, allowed = group[0].count - chunk.count, (real + chunk.count) * 5 // 4 + _FREE_PADDING
            if padding > min(spare, MAX_CHUNK_PADDING) or (len(group) + 1) * group[0].count > allowed:
                yield group
                group, real = [], 0
            else:
                spare -= padding
        group.append(chunk)
        real += chunk.count
    yield group


def _filled(chunks: Sequence[Chunk], tokens: int, most: int) -> Iterator[list[Chunk]]:
    """`chunks` in order, in lists of at most `tokens` tokens and `most` chunks. One that does not fit is cut."""
    some: list[Chunk] = []
    room = tokens
    for chunk in chunks:
        while chunk.count:
            part, chunk = _cut(chunk, room)
            some.append(part)
            room -= part.count
            if not room or len(some) == most:
                yield some
                some, room = [], tokens
    if some:
        yield some


def _cut(chunk: Chunk, count: int) -> tuple[Chunk, Chunk]:
    count = min(count, chunk.count)
    return replace(chunk, count=count), replace(chunk, start=chunk.start + count, count=chunk.count - count)
