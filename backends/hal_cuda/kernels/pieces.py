"""Dividing a ragged call among programs, on the device, and merging what they give.

A request's rows are its (token, query head) pairs for one KV head. A *piece* is a tile of those rows and a range of
keys. A request with few tiles and many keys has its keys split, so that it still fills the card. Such pieces come first
in the list, and each leaves a float32 part to be merged. The list's size and the parts' depend on shapes alone.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from hal import Batch, Spans
from hal_cuda.kernels.card import Card, take_turn

UNLIMITED = 2**30
ALL_KEYS, PAST_KEYS, OWN_KEYS = range(3)  # a token's keys: all that it sees, those before this pass, or the others
_WAVES = 4  # Split pieces make at most this many programs for each processor.
_FEWEST_KEYS = 512  # of a split
_FIELDS = tl.constexpr(8)
_PAST_KEYS, _OWN_KEYS = tl.constexpr(PAST_KEYS), tl.constexpr(OWN_KEYS)


class Share(NamedTuple):
    """The part of a call that a list covers."""

    first: int  # token
    tokens: int
    longest: int = UNLIMITED  # Requests with more tokens are left out, and their rows are not written.
    keys: int = ALL_KEYS


class Pieces:
    """Queues the making of a list. `shape` is (KV heads, query heads for each), and `tile` is (rows, keys)."""

    def __init__(
        self,
        card: Card,
        batch: Batch,
        spans: Spans,
        share: Share,
        shape: tuple[int, int],
        tile: tuple[int, int],
        window: int = UNLIMITED,
    ) -> None:
        self._card, self._offsets, self._share = card, spans.offsets.contiguous(), share
        (self._kv_heads, self._group), self._rows, requests = shape, tile[0], len(batch.lengths)
        self._spare = 0 if share.keys == OWN_KEYS else max(1, _WAVES * card.processors // self._kv_heads)
        self.count = share.tokens * self._group // self._rows + requests + self._spare
        self.table = self._offsets.new_empty(self.count, _FIELDS.value)
        card.launch(
            _divide,
            (triton.cdiv(self.count, 16),),
            *(self._offsets, batch.lengths.contiguous(), self.table, requests, self.count, *share, self._group, window),
            *(self._spare, max(1, card.processors // self._kv_heads), _FEWEST_KEYS, *tile),
            PIECES=16,
            REQUESTS=32,
        )

    def new_parts(self, size: int) -> tuple[Tensor, Tensor]:
        """Room for the split pieces' results, and for the logarithms to base 2 of their weights."""
        parts = self.table.new_empty(self._spare, self._kv_heads, self._rows, size, dtype=torch.float32)
        return parts, parts.new_empty(parts.shape[:3])

    def finish(self, parts: Tensor, part_masses: Tensor, out: Tensor, masses: Tensor | None = None) -> None:
        """Merge the parts into `out`, (tokens, heads, size), and `masses`, and zero the rows that no request owns."""
        size = parts.shape[3]
        channels = max(16, triton.next_power_of_2(size))
        at_once = min(self._rows, 4096 // channels)
        self._card.launch(
            _finish,
            (self._spare * (self._rows // at_once), self._kv_heads),
            *(self.table, parts, part_masses, out, masses, out.stride(0) // size, out.stride(1) // size),
            *(self._offsets, len(self._offsets) - 1, self._share.first, self._share.tokens, self._group),
            SIZE=size,
            CHANNELS=channels,
            ROWS=self._rows,
            AT_ONCE=at_once,
        )


def parts_bytes(card: Card, kv_heads: int, rows: int, size: int) -> int:
    return max(kv_heads, _WAVES * card.processors) * rows * (size + 1) * 4


@triton.jit
def own_piece(count, together):
    """This program's piece and KV head. `together` heads go through the list side by side."""
    program = tl.program_id(0)
    return program // together % count, program // (together * count) * together + program % together


@triton.jit
def read_piece(table, piece):
    """Its request; the token where that begins in the share, and that token's index in the sequence; the tile's first
    row and the request's count of rows, which is 0 for an unused piece; the range of keys; and the count of splits.
    """
    at = table + piece * _FIELDS
    return (
        tl.load(at), tl.load(at + 1), tl.load(at + 2), tl.load(at + 3),
        tl.load(at + 4), tl.load(at + 5), tl.load(at + 6), tl.load(at + 7),
    )  # fmt: skip


@triton.jit
def weigh(scores, top, mass, scale):
    """A step of the running softmax -> the tile's weights, what earlier sums fade by, and the new `top` and `mass`."""
    new_top = tl.maximum(top, tl.max(scores, 1) * scale)
    weights, fade = tl.exp2(scores * scale - new_top[:, None]), tl.exp2(top - new_top)
    return weights, fade, new_top, mass * fade + tl.sum(weights, 1)


@triton.jit
def _measure(offsets, lengths, request, requests, first, tokens, longest, keys, group, window, rows):
    """Each request's first token, its count and its first index within the share, its length before the pass, its
    count of tiles, and how many keys an average one sees.
    """
    start = tl.load(offsets + request, request < requests, 0) - first
    stop = tl.load(offsets + request + 1, request < requests, 0) - first
    before = tl.load(lengths + request, request < requests, 0) - (stop - start)
    begin = tl.maximum(start, 0)
    count = tl.maximum(tl.minimum(stop, tokens) - begin, 0)
    count = tl.where((stop - start > longest) | ((keys == _PAST_KEYS) & (before == 0)), 0, count)
    past = before + begin - start
    seen = tl.minimum(tl.where(keys == _PAST_KEYS, before, past + count // 2), window)
    return begin, count, past, before, tl.cdiv(count * group, rows), seen


@triton.jit
def _splits(seen, span, most):
    return tl.maximum(tl.minimum(seen // span, most), 1)


@triton.jit(
    do_not_specialize=[
        *("offsets", "lengths", "requests", "pieces", "first", "tokens", "longest", "keys", "group", "window"),
        *("spare", "most_splits", "fewest_keys", "rows", "step"),
    ]
)
def _divide(
    offsets, lengths, table, requests, pieces, first, tokens, longest, keys, group, window,
    spare, most_splits, fewest_keys, rows, step,
    PIECES: tl.constexpr, REQUESTS: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    take_turn(CHAINED)
    piece, lane = tl.program_id(0) * PIECES + tl.arange(0, PIECES), tl.arange(0, REQUESTS)
    call = requests, first, tokens, longest, keys, group, window, rows

    # No split has under 1 / `spare` of all the work, so at most `spare` pieces are splits.
    work = tl.zeros((), tl.int64)
    for some in range(0, requests, REQUESTS):
        _, _, _, _, tiles, seen = _measure(offsets, lengths, some + lane, *call)
        work += tl.sum(tiles.to(tl.int64) * seen)
    span = tl.minimum(tl.maximum(work // tl.maximum(spare, 1) + 1, fewest_keys), 2**30).to(tl.int32)
    most_splits = tl.minimum(most_splits, spare)

    # Go through the split requests and then the others, to find each piece's request and its place there.
    request, place, listed = tl.full((PIECES,), 0, tl.int32), tl.full((PIECES,), -1, tl.int32), 0
    for whole in tl.static_range(2):
        for some in range(0, requests, REQUESTS):
            _, _, _, _, tiles, seen = _measure(offsets, lengths, some + lane, *call)
            shares = _splits(seen, span, most_splits)
            own = tl.where((shares == 1) if whole else (shares > 1), tiles * shares, 0)
            within = piece[:, None] - (listed + tl.cumsum(own, 0) - own)[None, :]
            found = (within >= 0) & (within < own[None, :])
            request += tl.sum(tl.where(found, some + lane[None, :], 0), 1)
            place += tl.sum(tl.where(found, within + 1, 0), 1)
            listed += tl.sum(own)

    begin, count, past, before, tile_count, keys_seen = _measure(offsets, lengths, request, *call)
    splits, used = _splits(keys_seen, span, most_splits), place >= 0
    first_row = (tile_count - 1 - place // splits) * rows  # Late tokens see the most keys, so they start first.
    low = tl.where(keys == _OWN_KEYS, before, tl.maximum(past + first_row // group - window + 1, 0))
    high = tl.where(keys == _PAST_KEYS, before, past + tl.minimum((first_row + rows - 1) // group + 1, count))
    each = tl.cdiv(high - low, splits * step) * step
    low += place % splits * each
    # A tile's first split has the count of them, and the others have its negative.
    marked = tl.where(used, tl.where(place % splits == 0, splits, -splits), 1)
    fields = (
        request,
        begin,
        past,
        first_row,
        tl.where(used, count * group, 0),
        low,
        tl.minimum(high, low + each),
        marked,
    )
    for field in tl.static_range(_FIELDS):
        tl.store(table + piece * _FIELDS + field, fields[field], piece < pieces)


@triton.jit(do_not_specialize=["token_step", "head_step", "offsets", "requests", "first", "tokens", "group"])
def _finish(
    table, parts, part_masses, out, masses, token_step, head_step, offsets, requests, first, tokens, group,
    SIZE: tl.constexpr, CHANNELS: tl.constexpr, ROWS: tl.constexpr, AT_ONCE: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    take_turn(CHAINED)
    piece, kv_head, kv_heads = tl.program_id(0) // (ROWS // AT_ONCE), tl.program_id(1), tl.num_programs(1)
    lane, channel = tl.arange(0, AT_ONCE), tl.arange(0, CHANNELS)[None, :]
    _, begin, _, first_row, rows, _, _, splits = read_piece(table, piece)
    low = tl.minimum(tl.maximum(tl.load(offsets) - first, 0), tokens)
    high = tl.minimum(tl.maximum(tl.load(offsets + requests) - first, 0), tokens)

    if splits > 1:
        own = tl.program_id(0) % (ROWS // AT_ONCE) * AT_ONCE + lane
        row = first_row + own
        live = (row < rows)[:, None] & (channel < SIZE)
        top, mass = tl.full((AT_ONCE,), -1e30, tl.float32), tl.zeros((AT_ONCE,), tl.float32)
        mixed = tl.zeros((AT_ONCE, CHANNELS), tl.float32)
        for split in tl.range(piece, piece + splits, num_stages=3):
            part = (split * kv_heads + kv_head) * ROWS + own
            log_mass = tl.load(part_masses + part, row < rows, 0.0)
            new_top = tl.maximum(top, log_mass)
            weight, fade = tl.exp2(log_mass - new_top), tl.exp2(top - new_top)
            mixed = mixed * fade[:, None] + tl.load(parts + part[:, None] * SIZE + channel, live, 0.0) * weight[:, None]
            mass, top = mass * fade + weight, new_top
        token, head = (begin + row // group).to(tl.int64), (kv_head * group + row % group).to(tl.int64)
        tl.store(out + (token * token_step + head * head_step)[:, None] * SIZE + channel, mixed / mass[:, None], live)
        if masses is not None:
            tl.store(masses + token * kv_heads * group + head, top + tl.log2(mass), row < rows)

    unowned = (tokens - (high - low)) * group
    for start in range(tl.program_id(0) * AT_ONCE, unowned, tl.num_programs(0) * AT_ONCE):
        nth = (start + lane) // group
        place = tl.where(nth < low, nth, nth + high - low).to(tl.int64) * token_step
        place += (kv_head * group + (start + lane) % group).to(tl.int64) * head_step
        tl.store(out + place[:, None] * SIZE + channel, 0.0, (start + lane < unowned)[:, None] & (channel < SIZE))
