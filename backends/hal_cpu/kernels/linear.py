"""Projections over weights repacked into panels, with norm, bias, activation and residual fused."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from hal import Linear
from hal_cpu.kernels.activation import activate, curve_of
from hal_cpu.kernels.jobs import threads_for
from hal_cpu.kernels.launch import Float32s, Floats, Kernel, expect
from hal_cpu.kernels.native import jit
from hal_cpu.kernels.norm import norm_arguments, widen
from hal_cpu.kernels.scalars import given, read, skip, write
from hal_cpu.kernels.tile import PANEL, ROWS, STRANDS, TURN, by_strands, multiply

# The most that one task takes, so that its inputs and sums stay in the core's cache.
_TASK_ROWS, _TASK_PANELS = 16 * ROWS, 32
# How many elements ahead a product of few rows prefetches in each strand.
_LEAD = 192
_ROUND = STRANDS * TURN


@dataclass(frozen=True)
class Panels(Linear):
    """`weight` is (STRANDS, panels, halves, rounds, TURN, PANEL), padded with zeros. Halves are gate and up."""

    outputs: int = 0
    inputs: int = 0


def pack(layer: Linear) -> Panels:
    halves = layer.weight.detach().unflatten(0, (2 if layer.gated else 1, -1))
    _, outputs, inputs = halves.shape
    expect("a bias", layer.bias, layer.weight.shape[:1])
    if outputs % PANEL or inputs % _ROUND:
        halves = functional.pad(halves, (0, -inputs % _ROUND, 0, -outputs % PANEL))
    parts = halves.unflatten(2, (-1, STRANDS, TURN)).unflatten(1, (-1, PANEL))
    weight = parts.permute(4, 1, 0, 3, 5, 2).contiguous()
    return Panels(weight, layer.bias, layer.norm, layer.gated, outputs, inputs, activation=layer.activation)


def panel_rows(index: Tensor, layer: Panels) -> Tensor:
    """Those rows of the weight that was packed. It has no gate."""
    by_row = layer.weight[:, :, 0].permute(1, 4, 2, 0, 3)
    return by_row[index // PANEL, index % PANEL].flatten(1)[:, : layer.inputs].contiguous()


def linear(x: Tensor, layer: Panels, residual: Tensor | None) -> Tensor:
    weight, outputs, inputs, rows = layer.weight, layer.outputs, layer.inputs, x.shape[0]
    _, panels, halves, rounds, _, _ = weight.shape
    expect("a linear layer's input", x, (rows, inputs))
    expect("a residual", residual, (rows, outputs))
    work = (rows + ROWS) * outputs * inputs
    span = min(_TASK_PANELS, -(-panels // (2 * threads_for(work))))
    tasks = -(-rows // _TASK_ROWS) * -(-panels // span)
    scratch = min(rows, _TASK_ROWS) * (halves * span * PANEL + rounds * _ROUND)
    out = torch.empty(rows, outputs, dtype=weight.dtype)
    operands = out, x, residual, *norm_arguments(layer.norm, inputs), weight, layer.bias
    sizes, curve = (rows, inputs, outputs, halves, span), curve_of(layer.activation, layer.gated)
    _product(weight.dtype, *operands, *sizes, *curve, tasks=tasks, work=work, scratch=scratch)
    return out


@Kernel
def _product(
    task: int,
    sums: Float32s,
    out: Floats,
    source: Floats,
    residual: Floats,
    norm: Floats,
    eps: float,
    weight: Floats,
    bias: Floats,
    rows: int,
    inputs: int,
    outputs: int,
    halves: int,
    span: int,
    kind: int,
    slope: float,
    cubic: float,
    limit: float,
    shift: float,
) -> bool:
    """A task is `span` panels of up to `_TASK_ROWS` rows. `sums` is (rows, halves, width)."""
    width, rounds = span * PANEL, (inputs + _ROUND - 1) // _ROUND
    depth, size = rounds * _ROUND, rounds * TURN * PANEL
    strand = (outputs + PANEL - 1) // PANEL * halves * size
    across = (outputs + width - 1) // width
    top, left = task // across * _TASK_ROWS, task % across * width
    rows, columns = min(rows - top, _TASK_ROWS), min(outputs - left, width)
    x, panel = skip(sums, rows * halves * width), skip(weight, left // PANEL * halves * size)
    for row in range(rows):
        widen(skip(x, row * depth), skip(source, (top + row) * inputs), inputs, norm, eps)
        for at in range(inputs, depth):
            x[row * depth + at] = 0

    # Several tiles read each panel, and between them they fetch the next.
    lead = _LEAD if rows <= ROWS else size
    for column in range(0, columns, PANEL):
        for half in range(halves):
            into = skip(sums, half * width + column)
            multiply(by_strands, into, halves * width, x, depth, rows, panel, strand, rounds, skip(panel, lead), False)
            panel = skip(panel, size)

    curve = kind, slope, cubic, limit, shift
    for row in range(rows):
        y = skip(sums, row * halves * width)
        finish(out, y, residual, bias, top + row, left, columns, outputs, halves, width, curve)
    return True


@jit
def finish(
    out: Floats,
    y: Float32s,
    residual: Floats,
    bias: Floats,
    row: int,
    left: int,
    columns: int,
    outputs: int,
    halves: int,
    width: int,
    curve: tuple[int, float, float, float, float],
) -> None:
    """Turn a row's sums, (halves, width), into `columns` of its outputs from `left` on."""
    start = row * outputs + left
    if given(bias):
        for half in range(halves):
            for at in range(columns):
                y[half * width + at] += read(bias, half * outputs + left + at)
    activate(y, columns, (halves - 1) * width, curve)
    if given(residual):
        for at in range(columns):
            y[at] += read(residual, start + at)
    for at in range(columns):
        write(out, start + at, y[at])
