"""Copying cache entries out of their pages, and finding the chunks for which that pays."""

from itertools import pairwise

import triton
import triton.language as tl
from torch import Tensor

from hal import Batch
from hal_cuda.kernels.card import Card, take_turn
from hal_cuda.kernels.dense import Chunk

_ELEMENTS_AT_ONCE = 4096


def long_chunks(batch: Batch, offsets: tuple[int, ...], most: int) -> dict[int, Chunk]:
    """By request, the chunks of more than `most` tokens."""
    ends = zip(pairwise(offsets), batch.host_lengths(), strict=True)
    chunks = (Chunk(begin, end - begin, length - (end - begin)) for (begin, end), length in ends)
    return {request: chunk for request, chunk in enumerate(chunks) if chunk.tokens > most}


def by_index(card: Card, pages: Tensor, table: Tensor, low: int, high: int) -> Tensor:
    """A request's entries from `low` up to `high`, by its row of the block table. See `by_slot`."""
    return _gathered(card, pages, table, None, low, high - low)


def by_slot(card: Card, pages: Tensor, slots: Tensor) -> Tensor:
    """(blocks, block size, heads, size) -> contiguous (slots, heads, size)."""
    return _gathered(card, pages, None, slots, 0, len(slots))


def _gathered(card: Card, pages: Tensor, table: Tensor | None, slots: Tensor | None, low: int, count: int) -> Tensor:
    _, block_size, heads, size = pages.shape
    out, channels = pages.new_empty(count, heads, size), triton.next_power_of_2(size)
    rows = max(1, _ELEMENTS_AT_ONCE // channels)
    shape = {"BLOCK_SIZE": block_size, "SIZE": size, "CHANNELS": channels, "ROWS": rows}
    card.launch(
        _gather, (triton.cdiv(count, rows), heads), pages, pages.stride(), table, slots, out, low, count, **shape
    )
    return out


@triton.jit(do_not_specialize=["table", "slots", "low", "count"])
def _gather(
    pages, strides, table, slots, out, low, count,
    BLOCK_SIZE: tl.constexpr, SIZE: tl.constexpr, CHANNELS: tl.constexpr, ROWS: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    take_turn(CHAINED)
    row, channel = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None], tl.arange(0, CHANNELS)[None, :]
    head, live = tl.program_id(1).to(tl.int64), (row < count) & (channel < SIZE)
    if slots is None:
        block, offset = tl.load(table + (low + row) // BLOCK_SIZE, row < count, 0), (low + row) % BLOCK_SIZE
    else:
        slot = tl.load(slots + row, row < count, 0)
        block, offset = slot // BLOCK_SIZE, slot % BLOCK_SIZE
    source = pages + block.to(tl.int64) * strides[0] + offset * strides[1] + head * strides[2] + channel * strides[3]
    tl.store(out + (row * tl.num_programs(1) + head) * SIZE + channel, tl.load(source, live), live)
