"""Expanding some rows of a packed weight, for an embedding that is also the output head."""

from typing import Any

import torch
from llvmlite import ir
from numba import float32, types
from numba.extending import intrinsic
from torch import Tensor

from hal import HalError, Quantization
from hal_cpu.kernels.launch import Float32s, Floats, Int8s, Int64s, Kernel, expect
from hal_cpu.kernels.native import jit
from hal_cpu.kernels.quantized.layout import BLOCK, UNITS, Coded, zero_of
from hal_cpu.kernels.quantized.vectors import advance, from_float16, load
from hal_cpu.kernels.scalars import I16, I32, skip, write
from hal_cpu.kernels.tile import PANEL


def _values(kind: str) -> Tensor:
    """What the product takes each stored code for."""
    codes = (torch.arange(256, device="cpu") - zero_of(kind)).to(torch.int8)[None]
    scales = torch.full((1, 1), 1 / UNITS.get(kind, 1), device="cpu")
    return Quantization(kind=kind, group=256, scales=scales, dtype=torch.float32).expand(codes)


_VALUES = {kind: _values(kind) for kind in Quantization.BITS}


def rows(index: Tensor, weight: Coded) -> Tensor:
    (bits, length, _), (panels, _, groups, pair, _) = weight.codes.shape, weight.scales.shape
    expect("row numbers", index, (index.numel(),))
    expect("the factors of a layer with no gate", weight.factors, (panels, 1, PANEL))
    out = torch.empty(len(index), weight.inputs, dtype=weight.scales.dtype)
    tensors = out, index, weight.codes.view(torch.int8), weight.scales, weight.factors, _VALUES[weight.kind]
    sizes = weight.outputs, weight.inputs, 4 * length * PANEL, bits, weight.group, groups, pair
    fault, e4m3 = f"Row numbers must be from 0 to {weight.outputs - 1}", int(weight.kind == "e4m3")
    if not _rows(out.dtype, *tensors, *sizes, e4m3, tasks=len(index), work=32 * out.numel(), fault=fault):
        raise HalError(f"{fault}: they run from {index.min()} to {index.max()}.")
    return out


@Kernel
def _rows(
    token: int,
    _: Float32s,
    out: Floats,
    index: Int64s,
    codes: Int8s,
    scales: Floats,
    factors: Float32s,
    values: Float32s,
    outputs: int,
    inputs: int,
    strand: int,
    bits: int,
    group: int,
    groups: int,
    pair: int,
    e4m3: int,
) -> bool:
    row = index[token]
    if not 0 <= row < outputs:
        return False
    (panel, lane), blocks = divmod(row, PANEL), (inputs + BLOCK - 1) // BLOCK
    for number in range(groups):
        own = skip(scales, (panel * groups + number) * pair * PANEL + lane)
        scale, offset = _read_scale(own, 0), _read_scale(own, PANEL) if pair == 2 else float32(0)
        for at in range(number * group, min(inputs, (number + 1) * group)):
            place = at % 4 * PANEL + lane if e4m3 else 4 * lane + at % 4
            first, step = skip(codes, (panel * blocks + at // BLOCK) * 4 * PANEL + place), at % BLOCK // 4
            code = _field(first, strand, step, 8 if bits == 8 else 4)
            if 4 < bits < 8:
                code |= _field(skip(first, 4 * strand), strand, step, bits - 4) << 4
            write(out, token * inputs + at, (values[code] * scale + offset) * factors[row])
    return True


@jit
def _field(first: Int8s, strand: int, step: int, width: int) -> int:
    return first[step * width // 8 * strand] >> (step * width % 8) & ((1 << width) - 1)


@intrinsic
def _read_scale(_: Any, pointer: Any, index: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        address = advance(builder, *values)
        if pointer.dtype == types.float32:
            return builder.load(address)
        return builder.extract_element(from_float16(builder, load(builder, ir.VectorType(I16, 1), address)), I32(0))

    return types.float32(pointer, types.int64), emit
