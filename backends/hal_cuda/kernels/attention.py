"""Paged attention for a rectangle, and in exact mode for a ragged call too.

A program's rows are (token, query head) pairs of one request and KV head, so keys are read once for all of them.
When that makes too few programs to fill the card, each also takes only a split of the keys, and a second kernel
merges the splits. The grid is fixed; the splits' bounds follow the lengths on the device.

In exact mode every pass has the same tile and the same splits, which take tiles of keys in turn from position 0.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from hal import Batch, KVCache
from hal_cuda.kernels.card import Card, take_turn
from hal_cuda.kernels.rope import as_operand, page_offsets
from hal_cuda.kernels.softmax import Softmax, capped, with_sinks
from hal_cuda.kernels.tree_mask import all_seen, count_marked, hide_unseen, mask_arguments, seen_bits

MAX_HEAD_SIZE = 512
WIDE_HEAD = 256  # Past this, four warps lack the registers for a tile's sums.
MAX_SPLITS = 32
_EXACT_SPLITS = 8
_PROGRAMS_PER_PROCESSOR = 2


class Tile(NamedTuple):
    rows: int
    keys: int
    stages: int
    warps: int = 4
    splits: int = MAX_SPLITS  # at most
    merging_warps: int = 4


def choose_tile(card: Card, rows: int, channels: int, dtype: torch.dtype, groups: int | None = None) -> Tile:
    """`groups` is how many times there are that many rows: once for each request and KV head."""
    if channels > WIDE_HEAD:
        if dtype == torch.float32 or card.shared_bytes < 200 * 1024:
            return Tile(16, 16, 1 if dtype == torch.float32 else 3, 8, merging_warps=8)
        return Tile(16 if rows <= 16 else 32, 32, 5, 8, merging_warps=8)
    if dtype == torch.float32:
        return Tile(16, 32 if channels <= 128 else 16, 2)
    # The block table is read ahead of the keys, so five stages hold only two or three tiles of them.
    keys, stages = 64 if channels <= 128 else 32, 5 if card.shared_bytes > 160 * 1024 else 3
    if groups and rows > 16 and channels <= 128 and 8 <= triton.cdiv(rows, 64) * groups <= card.processors // 2:
        # A few requests verify many drafts. Short programs start sooner, and fewer splits are merged sooner.
        return Tile(64, 32, stages, splits=16, merging_warps=1)
    if rows <= 32:
        return Tile(16 if rows <= 16 else 32, keys, stages)
    return Tile(128, keys, stages, 8) if rows > 256 and stages == 5 and channels <= 128 else Tile(64, keys, 3)


def exact_workspace_bytes(rows: int, size: int) -> int:
    """Each token's head has a float32 part and its mass for each split."""
    return rows * _EXACT_SPLITS * (size + 1) * 4


def attention(
    card: Card,
    queries: Tensor,
    cache: KVCache,
    batch: Batch,
    softmax: Softmax,
    window: int | None,
    *,
    exact: bool = False,
    bidirectional: bool = False,
    tree: Tensor | None = None,
) -> Tensor:
    tokens, heads, size = queries.shape
    _, block_size, kv_heads, _ = cache.keys.shape
    requests, blocks = batch.block_table.shape
    group, capacity, channels = heads // kv_heads, blocks * block_size, max(16, triton.next_power_of_2(size))
    groups = None if exact or batch.spans else requests * kv_heads
    tile = choose_tile(card, 64 if exact else batch.width * group, channels, queries.dtype, groups)
    if cache.scales and tile.rows == 16 and size <= WIDE_HEAD:
        tile = tile._replace(warps=2)  # A tile has half the bytes, so more programs must share a processor.
    tiles, layers, offsets = triton.cdiv(batch.width * group, tile.rows), requests, None
    if batch.spans:  # All requests' tiles are on one axis: see `_find_request`.
        tiles, layers, offsets = tokens * group // tile.rows + requests, 1, batch.spans.offsets.contiguous()
    window = capacity if window is None else min(window, capacity)
    spare = _PROGRAMS_PER_PROCESSOR * card.processors // (tiles * kv_heads * layers)
    splits = _EXACT_SPLITS if exact else max(1, min(spare, tile.splits, window // tile.keys))

    out = (queries.new_zeros if batch.spans else queries.new_empty)(tokens, heads * size)
    parts, masses = out, None
    if splits > 1:
        parts = queries.new_empty(tokens * heads, splits, size, dtype=torch.float32)
        masses = parts.new_empty(tokens * heads, splits)
    card.launch(
        _attend,
        (tiles * splits, kv_heads, layers),
        queries.contiguous(),
        cache.keys,
        cache.values,
        cache.keys.stride(),
        cache.values.stride(),
        batch.block_table.contiguous(),
        batch.lengths.contiguous(),
        parts,
        masses,
        *softmax.arguments(cache),
        batch.width,
        group,
        blocks,
        window,
        splits,
        offsets,
        requests if batch.spans else None,
        *mask_arguments(tree),
        BLOCK_SIZE=block_size,
        SIZE=size,
        CHANNELS=channels,
        ROWS=tile.rows,
        KEYS=tile.keys,
        IN_TURN=exact,
        BIDIRECTIONAL=bidirectional,
        WINDOWED_TREE=tree is not None and window < capacity,
        enable_fp_fusion=not exact,
        num_stages=tile.stages,
        num_warps=tile.warps,
    )
    if masses is not None:
        merge(card, parts, masses, out, *((_EXACT_SPLITS, 1) if exact else (tile.splits, tile.merging_warps)), offsets)
    return out


def merge(
    card: Card, parts: Tensor, masses: Tensor, out: Tensor, most: int, warps: int, offsets: Tensor | None = None
) -> None:
    """Average `parts`, (rows, splits, size), into `out`. `masses` are their weights' logarithms to base 2.

    Given a ragged call's `offsets`, the tokens outside them are left as they are.
    """
    rows, splits, size = parts.shape
    channels = max(16, triton.next_power_of_2(size))
    shape = {"SIZE": size, "CHANNELS": channels, "SPLITS": triton.next_power_of_2(most)}
    owned = (None,) * 3 if offsets is None else (offsets, len(offsets) - 1, rows // len(out))
    card.launch(_merge, (rows,), parts, masses, out, splits, *owned, **shape, num_warps=warps)


@triton.jit
def _find_request(offsets, requests, tile, group, ROWS: tl.constexpr):
    """The request of a ragged call's `tile`, and its first row there, which is negative or too late for a spare tile.

    Request b's tiles start at `offsets[b] * group // ROWS + b`, which leaves each enough of them.
    """
    request = tl.zeros((), tl.int32)
    for some in range(1, requests, 128):
        later = some + tl.arange(0, 128)
        starts = tl.load(offsets + later, later < requests, 0) * group // ROWS + later
        request += tl.sum(((later < requests) & (starts <= tile)).to(tl.int32))
    return request.to(tl.int64), (tile - request - tl.load(offsets + request) * group // ROWS) * ROWS


@triton.jit(
    do_not_specialize=[
        "table", "lengths", "width", "group", "blocks", "window", "splits", "offsets", "requests", "tree", "span",
    ]
)  # fmt: skip
def _attend(
    queries, keys, values, key_strides, value_strides, table, lengths, out, masses,
    scale, value_scale, slope, sinks, width, group, blocks, window, splits, offsets, requests, tree, span,
    BLOCK_SIZE: tl.constexpr, SIZE: tl.constexpr, CHANNELS: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr,
    IN_TURN: tl.constexpr, BIDIRECTIONAL: tl.constexpr, WINDOWED_TREE: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    program = tl.num_programs(0) - 1 - tl.program_id(0)  # Late tokens see the most keys, so they start first.
    first_row, split = program // splits * ROWS, program % splits
    kv_head, request = tl.program_id(1), tl.program_id(2).to(tl.int64)
    begin = request * width
    if offsets is not None:
        take_turn(CHAINED)
        request, first_row = _find_request(offsets, requests, program // splits, group, ROWS)
        begin = tl.load(offsets + request).to(tl.int64)
        width = tl.load(offsets + request + 1) - begin.to(tl.int32)
        if (first_row < 0) | (first_row >= width * group):
            return
    row, channel = first_row + tl.arange(0, ROWS), tl.arange(0, CHANNELS)[None, :]
    token = row // group
    head = ((begin + token) * tl.num_programs(1) + kv_head) * group + row % group
    live = (token < width)[:, None] & (channel < SIZE)

    if offsets is None:
        take_turn(CHAINED)
    past = tl.load(lengths + request) - width
    query = as_operand(tl.load(queries + head[:, None] * SIZE + channel, live, 0.0), keys)
    first, last = past + first_row // group, past + tl.minimum((first_row + ROWS - 1) // group, width - 1)
    oldest, high = tl.maximum(first - window + 1, 0), last + 1
    if BIDIRECTIONAL:
        high = tl.minimum(last + window, past + width)
    if tree is not None:
        root, marks = past + width - span, tree + (begin + tl.minimum(token, width - 1)) * span
        oldest = tl.maximum(root - window + 1, 0)
        horizon = count_marked(marks, span) - window if WINDOWED_TREE else None  # from where a row's path would end
    if IN_TURN:
        low = (oldest // (splits * KEYS) * splits + split) * KEYS
    else:
        share = tl.cdiv(high - oldest, splits * KEYS) * KEYS
        low = oldest + split * share
        high = tl.minimum(high, low + share)
    part = head * splits + split
    if masses is not None:  # noqa: SIM102 (Triton settles this test when it compiles, and the next when it runs)
        if low >= high if sinks is None else (low >= high) & (split > 0):
            tl.store(masses + part, -float("inf"), token < width)
            return

    # A finite start keeps rows that see no key of this split free of NaN.
    top = tl.full((ROWS,), -1e30, tl.float32)
    mass = tl.zeros((ROWS,), tl.float32)
    top, mass = with_sinks(top, mass, sinks, kv_head * group + row % group, split == 0)
    mixed = tl.zeros((ROWS, CHANNELS), tl.float32)
    for start in range(low, high, splits * KEYS if IN_TURN else KEYS):
        at = start + tl.arange(0, KEYS)
        block = tl.load(table + request * blocks + at // BLOCK_SIZE, at < high, 0)[:, None]
        offset, stored = (at % BLOCK_SIZE)[:, None], (at < high)[:, None] & (channel < SIZE)
        if IN_TURN:  # These tiles may begin before the window, where entries may be NaN.
            stored &= (at >= oldest)[:, None]
        key = tl.load(keys + page_offsets(key_strides, block, offset, kv_head, channel), stored, 0.0)
        value = tl.load(values + page_offsets(value_strides, block, offset, kv_head, channel), stored, 0.0)
        key, value = key.to(query.dtype), value.to(query.dtype)
        if tree is not None:
            seen = all_seen(marks, KEYS)
            if (start + KEYS > root) | (start < past + width - window):
                seen = seen_bits(marks, span, start - root, horizon, KEYS)
        scores = capped(tl.dot(query, tl.trans(key), input_precision="ieee"), slope) * scale
        if tree is not None:
            scores = hide_unseen(scores, seen)
        elif BIDIRECTIONAL:
            near = tl.abs((past + token)[:, None] - at[None, :]) < window
            scores = tl.where(near & (at < high)[None, :], scores, -float("inf"))
        elif (start + KEYS - 1 > first) | (start <= last - window):  # Some row cannot see some key.
            distance = (past + token)[:, None] - at[None, :]
            scores = tl.where((distance >= 0) & (distance < window), scores, -float("inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        weights, fade = tl.exp2(scores - new_top[:, None]), tl.exp2(top - new_top)
        mixed = tl.dot(weights.to(value.dtype), value, mixed * fade[:, None], input_precision="ieee")
        mass, top = mass * fade + tl.sum(weights, 1), new_top

    mass = tl.maximum(mass, 1e-30)
    if value_scale is not None:
        mixed *= value_scale
    tl.store(out + part[:, None] * SIZE + channel, mixed / mass[:, None], live)
    if masses is not None:
        tl.store(masses + part, top + tl.log2(mass), token < width)


@triton.jit(do_not_specialize=["splits", "offsets", "requests", "heads"])
def _merge(
    parts, masses, out, splits, offsets, requests, heads,
    SIZE: tl.constexpr, CHANNELS: tl.constexpr, SPLITS: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    take_turn(CHAINED)
    if offsets is not None:
        token = tl.program_id(0) // heads
        if (token < tl.load(offsets)) | (token >= tl.load(offsets + requests)):
            return
    head, split, channel = tl.program_id(0).to(tl.int64), tl.arange(0, SPLITS)[:, None], tl.arange(0, CHANNELS)
    log_mass = tl.load(masses + head * splits + split, split < splits, -float("inf"))
    part = tl.load(parts + (head * splits + split) * SIZE + channel[None, :], (split < splits) & (channel < SIZE))
    weight = tl.exp2(log_mass - tl.max(log_mass))
    mixed = tl.sum(tl.where(weight == 0, 0.0, part) * weight, 0)  # An empty split has no weight, and wrote no part.
    tl.store(out + head * SIZE + channel, mixed / tl.sum(weight), channel < SIZE)
