"""The kernel of `ragged` for Hopper, in Gluon, where each group of four warps has a job of its own.

One group copies tiles of keys and values from their pages into a ring of buffers. Two others each attend for half of
the piece's rows. They take turns at the tensor cores, and compute one tile's softmax while those add the tile before
it. Each buffer has a barrier that says it is full, and one that says it is free. Triton's interpreter cannot run this.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    async_copy,
    fence_async_shared,
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from hal import KVCache
from hal_cuda.kernels.attention import Tile
from hal_cuda.kernels.card import take_turn
from hal_cuda.kernels.pieces import own_piece, read_piece, weigh
from hal_cuda.kernels.softmax import capped, with_sinks

_COPIES = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))  # 16 bytes a thread
_SWIZZLED = gl.constexpr(gl.NVMMASharedLayout(128, 16))


def takes(cache: KVCache) -> bool:
    keys, values = cache.keys, cache.values
    return keys.itemsize == 2 and keys.shape[3] in (64, 128, 256) and keys.is_contiguous() and values.is_contiguous()


def choose_tile(size: int) -> Tile:
    return Tile(128, 64 if size == 256 else 128, 3 if size == 64 else 2)


@gluon.jit
def _new_barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr):
    barriers = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for at in gl.static_range(COUNT):
        mbarrier.init(barriers.index(at), count=ARRIVALS)
    return barriers


@gluon.jit
def _new_ring(dtype: gl.constexpr, STAGES: gl.constexpr, KEYS: gl.constexpr, SIZE: gl.constexpr):
    """The buffers, their barriers for the copying threads, and those for the two attending groups."""
    buffers = gl.allocate_shared_memory(dtype, [STAGES, KEYS, SIZE], _SWIZZLED)
    return buffers, _new_barriers(STAGES, 128), _new_barriers(STAGES, 2)


@gluon.jit
def _fill(ring, tile, source, stored):
    buffers, full, free = ring
    stage, lap = tile % buffers.shape[0], tile // buffers.shape[0]
    mbarrier.wait(free.index(stage), (lap & 1) ^ 1)  # A new barrier counts as having finished an odd lap.
    async_copy.async_copy_global_to_shared(buffers.index(stage), source, stored)  # zeros where not `stored`
    async_copy.mbarrier_arrive(full.index(stage), increment_count=False)


@gluon.jit
def _filled(ring, tile):
    buffers, full, _ = ring
    stage, lap = tile % buffers.shape[0], tile // buffers.shape[0]
    mbarrier.wait(full.index(stage), lap & 1)
    return buffers.index(stage)


@gluon.jit
def _release(ring, tile):
    """One thread arrives for its group, so the group's warps must have met since their last read."""
    buffers, _, free = ring
    mbarrier.arrive(free.index(tile % buffers.shape[0]))


@gluon.jit
def _copy(rings, keys, values, table, low, high, tiles, BLOCK_SIZE: gl.constexpr, STEP: gl.constexpr):
    key_ring, value_ring = rings
    lane = gl.arange(0, key_ring[0].shape[1], gl.SliceLayout(1, _COPIES))
    channel = gl.arange(0, key_ring[0].shape[2], gl.SliceLayout(0, _COPIES))[None, :]
    for tile in range(tiles):
        at = low + tile * key_ring[0].shape[1] + lane
        block = gl.load(table + at.to(gl.uint32) // BLOCK_SIZE, at < high, 0).to(gl.uint32)
        place = ((block * BLOCK_SIZE + at.to(gl.uint32) % BLOCK_SIZE).to(gl.int64) * STEP)[:, None] + channel
        _fill(key_ring, tile, keys + place, (at < high)[:, None])
        _fill(value_ring, tile, values + place, (at < high)[:, None])
    async_copy.commit_group()
    async_copy.wait_group(0)


@gluon.jit
def _masked(scores, start, first_row, past, window, GROUP: gl.constexpr):
    """A piece's keys end with a whole tile or with its last row's own, so the rows' indices alone decide."""
    ROWS: gl.constexpr = scores.shape[0]
    KEYS: gl.constexpr = scores.shape[1]
    if (start + KEYS - 1 > past + first_row // GROUP) | (start <= past + (first_row + ROWS - 1) // GROUP - window):
        row = first_row + gl.arange(0, ROWS, gl.SliceLayout(1, scores.type.layout))
        own = (past - start + row // GROUP)[:, None]
        at = gl.arange(0, KEYS, gl.SliceLayout(0, scores.type.layout))[None, :]
        scores = gl.where((at <= own) & (at > own - window), scores, -float("inf"))
    return scores


@gluon.jit
def _attend(
    rings, turns, staged, pointers, piece, scale, slope, sinks, window,
    HALF: gl.constexpr, HEADS: gl.constexpr, GROUP: gl.constexpr,
):  # fmt: skip
    """`staged` holds this half's queries, and at the end its results."""
    key_ring, value_ring = rings
    queries, out, parts, masses = pointers
    past, first_row, rows, low, tiles, splits, first_head = piece
    ROWS: gl.constexpr = staged.shape[0]
    SIZE: gl.constexpr = staged.shape[1]
    KEYS: gl.constexpr = key_ring[0].shape[1]
    SCORES: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, KEYS, 16])
    SUMS: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, SIZE, 16])
    WEIGHTS: gl.constexpr = gl.DotOperandLayout(0, SUMS, 2)
    BY_ROW: gl.constexpr = gl.SliceLayout(1, SUMS)

    first_row += HALF * ROWS
    row = (first_row + gl.arange(0, ROWS, gl.SliceLayout(1, _COPIES)))[:, None]
    channel = gl.arange(0, SIZE, gl.SliceLayout(0, _COPIES))[None, :]
    place = (row // GROUP * HEADS + row % GROUP).to(gl.int64) * SIZE + channel
    staged.store(gl.load(queries + place, row < rows, 0.0))
    fence_async_shared()
    gl.thread_barrier()

    # A finite start keeps rows that see no key of this piece free of NaN.
    top = gl.full([ROWS], -1e30, gl.float32, gl.SliceLayout(1, SCORES))
    mass = gl.zeros([ROWS], gl.float32, gl.SliceLayout(1, SCORES))
    head = (first_row + gl.arange(0, ROWS, gl.SliceLayout(1, SCORES))) % GROUP
    top, mass = with_sinks(top, mass, sinks, first_head + head, splits > 0)
    mixed, blank = gl.zeros([ROWS, SIZE], gl.float32, SUMS), gl.zeros([ROWS, KEYS], gl.float32, SCORES)
    key = _filled(key_ring, 0)
    fence_async_shared()
    scores = warpgroup_mma(staged, key.permute((1, 0)), blank, use_acc=False, is_async=True)
    scores = warpgroup_mma_wait(0, deps=[scores])
    gl.thread_barrier()
    _release(key_ring, 0)
    scores = _masked(capped(scores, slope), low, first_row, past, window, GROUP)
    exponents, _, top, mass = weigh(scores, top, mass, scale)
    weights = gl.convert_layout(exponents.to(staged.dtype), WEIGHTS)

    for tile in range(1, tiles):
        key, value = _filled(key_ring, tile), _filled(value_ring, tile - 1)
        fence_async_shared()
        mbarrier.wait(turns.index(HALF), (tile & 1) ^ HALF)
        scoring = warpgroup_mma(staged, key.permute((1, 0)), blank, use_acc=False, is_async=True)
        mixing = warpgroup_mma(weights, value, mixed, is_async=True)
        gl.thread_barrier()  # No warp may still be waiting for the turn that this ends.
        mbarrier.arrive(turns.index(1 - HALF))
        scores = warpgroup_mma_wait(1, deps=[scoring])
        gl.thread_barrier()
        _release(key_ring, tile)
        scores = _masked(capped(scores, slope), low + tile * KEYS, first_row, past, window, GROUP)
        exponents, fade, top, mass = weigh(scores, top, mass, scale)
        mixed, weights = warpgroup_mma_wait(0, deps=[mixing, weights])
        gl.thread_barrier()
        _release(value_ring, tile - 1)
        mixed *= gl.convert_layout(fade, BY_ROW, assert_trivial=True)[:, None]
        weights = gl.convert_layout(exponents.to(staged.dtype), WEIGHTS)

    value = _filled(value_ring, tiles - 1)
    fence_async_shared()
    mixed, _ = warpgroup_mma_wait(0, deps=[warpgroup_mma(weights, value, mixed, is_async=True), weights])
    mass = gl.maximum(mass, 1e-30)
    mixed *= gl.convert_layout(1 / mass, BY_ROW, assert_trivial=True)[:, None]
    if splits == 1:
        gl.thread_barrier()
        staged.store(mixed.to(staged.dtype))
        gl.thread_barrier()
        gl.store(out + place, staged.load(_COPIES), row < rows)
    else:
        own = gl.arange(0, ROWS, BY_ROW)
        at = (HALF * ROWS + own)[:, None] * SIZE + gl.arange(0, SIZE, gl.SliceLayout(0, SUMS))[None, :]
        gl.store(parts + at, mixed, (first_row + own < rows)[:, None])
        gl.store(masses + HALF * ROWS + own, gl.convert_layout(top + gl.log2(mass), BY_ROW), first_row + own < rows)


@gluon.jit(do_not_specialize=["table", "blocks", "window", "count", "together"])
def attend_pieces(
    queries, keys, values, key_strides, value_strides, table, pieces, out, parts, masses,
    scale, value_scale, slope, sinks, blocks, window, count, together,
    KV_HEADS: gl.constexpr, GROUP: gl.constexpr, BLOCK_SIZE: gl.constexpr, SIZE: gl.constexpr, ROWS: gl.constexpr,
    KEYS: gl.constexpr, STAGES: gl.constexpr, CHAINED: gl.constexpr,
):  # fmt: skip
    dtype: gl.constexpr = queries.dtype.element_ty
    HEADS: gl.constexpr = KV_HEADS * GROUP
    rings = _new_ring(dtype, STAGES, KEYS, SIZE), _new_ring(dtype, STAGES, KEYS, SIZE)
    turns, staged = _new_barriers(2, 1), gl.allocate_shared_memory(dtype, [2, ROWS // 2, SIZE], _SWIZZLED)
    piece, kv_head = own_piece(count, together)
    take_turn(CHAINED)
    request, begin, past, first_row, rows, low, high, splits = read_piece(pieces, piece)
    if rows > 0:
        tiles = gl.maximum(gl.cdiv(high - low, KEYS), 1)
        past = gl.where(low < high, past, -(2**29))  # An empty split takes one tile, which no row sees.
        start, part = (begin.to(gl.int64) * HEADS + kv_head * GROUP) * SIZE, (piece * KV_HEADS + kv_head) * ROWS
        pointers = queries + start, out + start, parts + part * SIZE, masses + part
        own = past, first_row, rows, low, tiles, splits, kv_head * GROUP
        keys, values, table = keys + kv_head * SIZE, values + kv_head * SIZE, table + request.to(gl.int64) * blocks
        gl.warp_specialize(
            [
                (_attend, (rings, turns, staged.index(0), pointers, own, scale, slope, sinks, window, 0, HEADS, GROUP)),
                (_attend, (rings, turns, staged.index(1), pointers, own, scale, slope, sinks, window, 1, HEADS, GROUP)),
                (_copy, (rings, keys, values, table, low, high, tiles, BLOCK_SIZE, KV_HEADS * SIZE)),
            ],
            [4, 4],
            [224, 56],
        )
