"""Fitting prompt chunks into rectangular passes."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from specdec.engine.plan import Chunk

MAX_CHUNK_PADDING = 64  # tokens after any one chunk; the tables and caches reach this far past the context
_FREE_PADDING = 16  # a pass this much larger costs less than another pass

Pass = tuple[list[Chunk], int]  # the chunks, and the width that they are padded to


def prefill_buckets(longest: int) -> tuple[int, ...]:
    """Widths of the prefill graphs, for chunks of up to `longest` tokens."""
    widths = [8, 16, 32, *range(64, 512, MAX_CHUNK_PADDING), *(2**power for power in range(9, 25))]
    return (*(width for width in widths if width < longest), longest)


def grouped(chunks: Sequence[Chunk], budget: int) -> Iterator[Pass]:
    """Eager passes: chunks of like length share one, with at most about a quarter of padding."""
    group: list[Chunk] = []
    real = 0
    for chunk in sorted(chunks, key=lambda chunk: -chunk.count):
        if group:
            width = group[0].count
            area, allowed = (len(group) + 1) * width, (real + chunk.count) * 5 // 4 + _FREE_PADDING
            if width - chunk.count > MAX_CHUNK_PADDING or area > min(allowed, budget):
                yield group, width
                group, real = [], 0
        group.append(chunk)
        real += chunk.count
    if group:
        yield group, group[0].count


def in_turns(chunks: Sequence[Chunk], budget: int) -> Iterator[Pass]:
    """Like `grouped` for chunks of any length. A long one's parts go in order, never two in one pass."""
    while chunks:
        yield from grouped([replace(chunk, count=min(chunk.count, budget)) for chunk in chunks], budget)
        chunks = [_after(chunk, budget) for chunk in chunks if chunk.count > budget]


def bucketed(chunks: Sequence[Chunk], buckets: Sequence[int]) -> Iterator[Pass]:
    """Graph passes: one chunk each, cut in two where the next bucket is too far off."""
    for chunk in chunks:
        while chunk.count:
            fitting = [width for width in buckets if 0 <= width - chunk.count <= MAX_CHUNK_PADDING]
            width = min(fitting) if fitting else max(width for width in buckets if width < chunk.count)
            count = min(width, chunk.count)
            yield [replace(chunk, count=count)], width
            chunk = _after(chunk, count)


def _after(chunk: Chunk, count: int) -> Chunk:
    return replace(chunk, start=chunk.start + count, count=chunk.count - count)
