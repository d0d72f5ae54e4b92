"""Moving cache entries, in one launch for all pages of one layout.

The pages are the kernel's arguments, so a graph holds their addresses and no table has to be copied to the device.
"""

import math
from collections import defaultdict
from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from hal_cuda.kernels.card import Card, take_turn

MAX_DIMENSIONS = 4
_MOST_PAGES = 256  # A kernel's arguments may take 4 KiB.
_ENTRIES, _CHANNELS = 16, 256  # at a time


def move_entries(card: Card, pages: Sequence[Tensor], sources: Tensor, destinations: Tensor) -> None:
    layouts = defaultdict(list)
    for each in pages:
        full = each[(..., *[None] * (MAX_DIMENSIONS - each.dim()))]
        layouts[full.dtype, full.shape[1:], full.stride()].append(full)
    slots, (requests, count) = (sources.contiguous(), destinations.contiguous()), sources.shape
    for (_, (block_size, *entry), strides), alike in layouts.items():
        for first in range(0, len(alike), _MOST_PAGES):
            some = tuple(alike[first : first + _MOST_PAGES])
            card.launch(
                _move_entries,
                (triton.cdiv(math.prod(entry), _CHANNELS), len(some), requests),
                *(some, strides, *slots, count, block_size),
                HEADS=entry[0],
                SIZE=entry[1],
                ENTRIES=_ENTRIES,
                CHANNELS=_CHANNELS,
            )


@triton.jit
def _entries(page, strides, slots, block_size):
    return page + (slots // block_size * strides[0] + slots % block_size * strides[1])[:, None]


@triton.jit(do_not_specialize=["sources", "destinations", "count"])
def _move_entries(
    pages, strides, sources, destinations, count, block_size,
    HEADS: tl.constexpr, SIZE: tl.constexpr, ENTRIES: tl.constexpr, CHANNELS: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    page = pages[0]
    for at in tl.static_range(1, len(pages)):
        page = tl.where(tl.program_id(1) == at, pages[at], page)
    channel = tl.program_id(0) * CHANNELS + tl.arange(0, CHANNELS)[None, :]
    within = (channel // SIZE).to(tl.int64) * strides[2] + channel % SIZE * strides[3]
    take_turn(CHAINED)
    for start in range(0, count, ENTRIES):
        entry = start + tl.arange(0, ENTRIES)
        source = tl.load(sources + tl.program_id(2) * count + entry, entry < count, 0)
        destination = tl.load(destinations + tl.program_id(2) * count + entry, entry < count, 0)
        moves = (source != destination)[:, None] & (channel < HEADS * SIZE)
        held = tl.load(_entries(page, strides, source, block_size) + within, moves)
        tl.debug_barrier()  # One entry's source may be a later one's destination.
        tl.store(_entries(page, strides, destination, block_size) + within, held, moves)
