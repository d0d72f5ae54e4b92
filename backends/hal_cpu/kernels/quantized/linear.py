"""Projections over quantized weights, with norm, bias, activation and residual fused."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from hal import Linear, Quantization
from hal_cpu.kernels.activation import curve_of
from hal_cpu.kernels.jobs import threads_for
from hal_cpu.kernels.launch import Float32s, Floats, Int32s, Int64s, Kernel, expect
from hal_cpu.kernels.linear import finish
from hal_cpu.kernels.native import invoke
from hal_cpu.kernels.quantized import layout
from hal_cpu.kernels.quantized.inputs import prepare
from hal_cpu.kernels.quantized.layout import BLOCK, Coded
from hal_cpu.kernels.quantized.tile import Scheme, inverse_group, tile_for
from hal_cpu.kernels.scalars import given, skip
from hal_cpu.kernels.tile import PANEL, ROWS

# The most that one task takes, so that its inputs and sums stay in the core's cache.
_TASK_ROWS, _TASK_PANELS = 16 * ROWS, 32
# How many words ahead a product of few rows prefetches in each strand.
_LEAD = 96


@dataclass(frozen=True)
class CodedLinear(Linear):
    """`weight` is `coded.codes`. For a stack of matrices, `bias` is a stack too."""

    coded: Coded = field(kw_only=True)


def pack(layer: Linear, quantization: Quantization) -> CodedLinear:
    expect("a bias", layer.bias, layer.weight.shape[:-1])
    coded = layout.pack(layer.weight, quantization, layer.gated)
    return CodedLinear(coded.codes, layer.bias, layer.norm, layer.gated, activation=layer.activation, coded=coded)


def linear(x: Tensor, layer: CodedLinear, residual: Tensor | None) -> Tensor:
    return _multiply(x, layer, None, residual)


def by_experts(x: Tensor, stacks: Sequence[CodedLinear], experts: Sequence[int], counts: Sequence[int]) -> Tensor:
    """Through each stack in turn. The rows come in runs of `counts`, each for one of `experts`, which must exist."""
    runs = [
        (expert, top, min(_TASK_ROWS, end - top))
        for expert, (start, end) in zip(experts, pairwise(accumulate(counts, initial=0)), strict=True)
        for top in range(start, end, _TASK_ROWS)
    ]
    table = torch.tensor(runs)
    for stack in stacks:
        x = _multiply(x, stack, table, None)
    return x


def _multiply(x: Tensor, layer: CodedLinear, runs: Tensor | None, residual: Tensor | None) -> Tensor:
    """For a stack, `runs` has each task's matrix, first row and number of rows."""
    weight, curve = layer.coded, curve_of(layer.activation, layer.gated)
    (*_, panels, halves, groups, pair, _), rows, dtype = weight.scales.shape, x.shape[0], weight.scales.dtype
    expect("a linear layer's input", x, (rows, weight.inputs))
    expect("a residual", residual, (rows, weight.outputs))
    scheme = Scheme(weight.kind, 2 if weight.group % BLOCK else 1, pair == 2, dtype.itemsize == 2)
    records = prepare(x, layer.norm, dtype, scheme.dot.width)

    work = (rows + ROWS) * weight.outputs * weight.inputs
    span = min(_TASK_PANELS, -(-panels // (2 * threads_for(work))))
    tasks = (-(-rows // _TASK_ROWS) if runs is None else len(runs)) * -(-panels // span)
    scratch = min(rows, _TASK_ROWS) * halves * span * PANEL
    out = torch.empty(rows, weight.outputs, dtype=dtype)
    tensors = out, records, residual, weight.codes, weight.scales, weight.factors, layer.bias, runs
    sizes = *records.shape, weight.outputs, halves, span, weight.codes.shape[-3], groups * pair * PANEL
    tile = tile_for(scheme).address, scheme.dot.rows, inverse_group(scheme, weight.group)
    _product(dtype, *tensors, *sizes, *tile, *curve, tasks=tasks, work=work, scratch=scratch)
    return out


@Kernel
def _product(
    task: int,
    sums: Float32s,
    out: Floats,
    records: Float32s,
    residual: Floats,
    codes: Int32s,
    scales: Floats,
    factors: Float32s,
    bias: Floats,
    runs: Int64s,
    rows: int,
    blocks: int,
    words: int,
    outputs: int,
    halves: int,
    span: int,
    bits: int,
    panel_scales: int,
    tile: int,
    tile_rows: int,
    inverse: int,
    kind: int,
    slope: float,
    cubic: float,
    limit: float,
    shift: float,
) -> bool:
    """A task is `span` panels of up to `_TASK_ROWS` rows. `sums` is (rows, halves, width)."""
    width, panels = span * PANEL, (outputs + PANEL - 1) // PANEL * halves
    (run, part), strand = divmod(task, (outputs + width - 1) // width), panels * blocks * PANEL
    matrix, top, rows = 0, run * _TASK_ROWS, min(rows - run * _TASK_ROWS, _TASK_ROWS)
    if given(runs):
        matrix, top, rows = runs[3 * run], runs[3 * run + 1], runs[3 * run + 2]
    codes, scales = skip(codes, matrix * bits * strand), skip(scales, matrix * panels * panel_scales)
    factors, left = skip(factors, matrix * panels * PANEL), part * width
    columns = min(outputs - left, width)
    tiles, panel = (rows + tile_rows - 1) // tile_rows, left // PANEL * halves
    # Several tiles read each panel, and between them they fetch the next.
    lead, pace = _LEAD if tiles == 1 else blocks * PANEL, (PANEL + tiles - 1) // tiles
    for column in range(0, columns, PANEL):
        for half in range(halves):
            weight = skip(codes, panel * blocks * PANEL), strand, skip(scales, panel * panel_scales), inverse
            into, row = skip(sums, half * width + column), 0
            for at in range(tiles):
                count = (rows - row + tiles - at - 1) // (tiles - at)
                own = skip(into, row * halves * width), halves * width, skip(records, (top + row) * blocks * words)
                invoke(tile, (count,) + own + (blocks,) + weight + (lead + at * blocks * pace, pace))  # noqa: RUF005
                row += count
            for row in range(rows):
                for at in range(PANEL):
                    into[row * halves * width + at] *= factors[panel * PANEL + at]
            panel += 1

    if given(bias):
        bias = skip(bias, matrix * halves * outputs)
    curve = kind, slope, cubic, limit, shift
    for row in range(rows):
        y = skip(sums, row * halves * width)
        finish(out, y, residual, bias, top + row, left, columns, outputs, halves, width, curve)
    return True
