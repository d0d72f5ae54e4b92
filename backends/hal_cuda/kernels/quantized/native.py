"""Launching the two kernels in CUDA C++: the product for few tokens, and expanding rows to 16 bits."""

from pathlib import Path
from typing import NamedTuple

import triton
from torch import Tensor

from hal import Activation, Norm
from hal_cuda.kernels.card import Card
from hal_cuda.kernels.nvrtc import Source, aligned
from hal_cuda.kernels.quantized.layout import Layout, Matrix

_HERE = Path(__file__).parent
PRODUCT, EXPAND = (Source.of(_HERE / "codes.cuh", _HERE / own) for own in ("product.cu", "expand.cu"))
MOST_TOKENS = 32  # of a block, as a rule
_EXPANDING_WARPS = 4
_FUNCTIONS = {"silu": 1, "gelu_tanh": 2, "relu2": 3}  # 0 is a layer with no activation of its own


class Tile(NamedTuple):
    tokens: int
    warps: int
    ahead: int  # steps that a warp has in flight
    resident: int = 1  # blocks that a processor must have registers for
    rows: int = 32
    early: bool = False  # whether a warp loads its inputs a step ahead


class Routes(NamedTuple):
    chosen: Tensor  # (tokens, experts a token)
    order: Tensor | None  # (blocks, tile's tokens): pairs of one expert, then -1s. With none, a block takes one pair.
    first: bool  # The first product reads a row for each token, and the second one for each pair.


def choose_tile(card: Card, layout: Layout, tokens: int, blocks: int | None = None) -> Tile:
    """For experts, `blocks` is how many take the same rows, of this matrix or of the others'."""
    load = (blocks or 1) * layout.padded * (1 + layout.gated) / (32 * card.processors)  # blocks for each processor
    lean = layout.groups <= 1 and not layout.offsets and layout.bits != 6  # else its scales take many registers
    if blocks is None:
        tuned = _tile_for_drafts(tokens, load, layout.bits) if _has_draft_tiles(card, layout) else None
    else:
        tuned = _tile_for_e2m1_experts(tokens, load) if layout.kind == "e2m1" else None
    tile = tuned or _general_tile(min(max(8, triton.next_power_of_2(tokens)), MOST_TOKENS), load, lean, layout.bits)
    return tile._replace(warps=min(tile.warps, max(2, triton.next_power_of_2(layout.steps))))


def _general_tile(tokens: int, load: float, lean: bool, bits: int) -> Tile:
    """Tuned on Hopper. A block with a processor to itself needs more loads in flight, and tall ones share inputs."""
    if tokens == MOST_TOKENS:
        return Tile(tokens, 8, 1 + lean) if load <= 1 else Tile(tokens, 4, 1, rows=64 if lean and load > 4 else 32)
    if load <= 1:
        return Tile(tokens, 16, 1 + lean) if lean or tokens == 8 else Tile(tokens, 8, 2)
    if load <= 2 and (lean or tokens == 8):
        return Tile(tokens, 8, 1, 2)
    if lean and tokens == 8 and bits == 4 and load > 4:
        return Tile(tokens, 4, 1, 3, 64)
    return Tile(tokens, 4, 1, 4 if lean or tokens == 8 else 3)


def _tile_for_drafts(tokens: int, load: float, bits: int) -> Tile | None:
    """Time follows a block's tokens, so 17 and 33 are not rounded up to a power of two.

    Warming up at one past each power of two still meets every tile: 65 tokens take that of 25 to 32.
    """
    if 16 < tokens <= 24:
        return Tile(24, 8, 2) if load <= 1 else Tile(24, 8, 1, 2) if load <= 2 else Tile(24, 4, 1, 3)
    if bits == 4 and 32 < tokens <= 40:
        return Tile(40, 8, 2, early=True) if load <= 1 else Tile(40, 4, 2, 2) if load <= 2 else Tile(40, 4, 1, 3)
    if bits == 4 and tokens <= 16 and load > 4:
        return Tile(8 if tokens <= 8 else 16, 4, 1, 3, 64, early=tokens <= 8)
    return None


def _tile_for_e2m1_experts(tokens: int, load: float) -> Tile | None:
    """These codes take few registers to read, so one token's experts can all be on the card at once."""
    if tokens > 16 or load <= 2:
        return None
    if tokens > 8:
        return Tile(16, 4, 1, 3, 64) if load > 4 else None
    return Tile(8, 8, 1, 3) if load <= 4 else Tile(8, 4, 1, 6)


def most_tokens(card: Card, layout: Layout) -> int:
    """Of a layer whose inputs are rounded. Past them, the 8-bit tensor cores are faster."""
    return 24 if _has_draft_tiles(card, layout) else MOST_TOKENS


def _has_draft_tiles(card: Card, layout: Layout) -> bool:
    """The two kinds of weight that they were tuned for: plain 4-bit groups, and FP8 rows on Hopper."""
    if layout.bits == 4:
        return layout.groups <= 1 and not layout.offsets
    return card.hopper and layout.rounds and layout.kind == "e4m3" and not layout.groups


def product(
    card: Card,
    tile: Tile,
    x: Tensor,
    matrix: Matrix,
    bias: Tensor | None,
    activation: Activation | None,
    *,
    norm: Norm | None = None,
    residual: Tensor | None = None,
    routes: Routes | None = None,
) -> Tensor:
    """With `routes` the result has a row for each pair, and `bias` one for each expert."""
    layout, (chosen, order, first) = matrix.layout, routes or (None, None, False)
    form = activation or Activation("silu")
    y = x.new_empty(len(x) if chosen is None else chosen.numel(), layout.outputs)
    blocks = triton.cdiv(len(x), tile.tokens) if chosen is None else len(y if order is None else order)
    card.launch_native(
        PRODUCT,
        (blocks, layout.padded * (1 + layout.gated) // tile.rows),
        *(
            *matrix.tensors,
            aligned(x),
            aligned(norm.weight) if norm else None,
            None if bias is None else bias.contiguous(),
        ),
        *(None if residual is None else residual.contiguous(), chosen, order, y),
        *(len(x), float(norm.eps) if norm else 0.0, float(form.slope), float(form.limit), float(form.shift)),
        **layout.constants,
        TILES=tile.tokens // 8,
        WARPS=tile.warps,
        AHEAD=tile.ahead,
        RESIDENT=tile.resident,
        TALL=tile.rows // 16,
        EARLY=tile.early,
        NORMED=norm is not None,
        ROUNDS=layout.rounds and layout.kind == "e4m3",
        CHOICES=0 if chosen is None else chosen.shape[1],
        FIRST=first,
        FUNCTION=_FUNCTIONS[activation.kind] if activation else 0,
    )
    return y


def expanded(card: Card, matrix: Matrix, rows: range | Tensor) -> Tensor:
    """(rows, inputs). Rows are numbered through both halves and all experts."""
    layout = matrix.layout
    out = matrix.factors.new_empty(len(rows), layout.inputs, dtype=layout.dtype)
    index, first = (None, rows.start) if isinstance(rows, range) else (rows.contiguous(), 0)
    grid = triton.cdiv(len(rows), 8), triton.cdiv(layout.steps, _EXPANDING_WARPS)
    arguments = *matrix.tensors, index, out, first, len(rows)
    card.launch_native(EXPAND, grid, *arguments, **layout.constants, WARPS=_EXPANDING_WARPS)
    return out
