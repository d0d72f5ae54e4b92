"""Reading a GGUF tensor. A quantized row is a run of blocks, each with the codes and scales of 32 or 256 weights."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType
from torch import Tensor

from specdec.errors import SpecdecError
from specdec.models.checkpoint.codes import Codes, Scheme

FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}

_CHUNK_BYTES = 2**19  # unpacked at a time, so that the steps between stay in the processor's cache

Array = np.ndarray
Unpacked = tuple[Array, Array, Array | None]  # codes, scales and offsets, each with a row for each block


@dataclass(frozen=True)
class Entry:
    """Where a tensor is. It is read and not mapped, so that no page of the file stays in the process."""

    path: Path
    start: int
    type: str
    shape: tuple[int, ...]  # in torch's order, which is the reverse of the file's
    row_bytes: int

    def __getitem__(self, at: int | range) -> "Entry":
        """One matrix of a stack, or a run of a matrix's rows."""
        first, kept = (at, ()) if isinstance(at, int) else (at.start, (len(at),))
        start = self.start + first * math.prod(self.shape[1:-1]) * self.row_bytes
        return replace(self, start=start, shape=(*kept, *self.shape[1:]))

    @property
    def end(self) -> int:
        return self.start + math.prod(self.shape[:-1]) * self.row_bytes

    def rows(self) -> Array:
        """(rows, bytes)"""
        shape = math.prod(self.shape[:-1]), self.row_bytes
        try:
            return np.fromfile(self.path, np.uint8, math.prod(shape), offset=self.start).reshape(shape)
        except (OSError, ValueError) as error:
            raise SpecdecError(f"{self.path} changed while it was being read ({error}).") from error

    def floats(self, order: Array | None = None) -> Tensor:
        """`order` says where each row is stored."""
        values = torch.from_numpy(self.rows()).view(FLOATS[self.type]).view(self.shape)
        return values if order is None else values[order]

    def codes(self, order: Array | None = None) -> Codes:
        (scheme, unpack), (weights, size) = QUANTIZED[self.type], GGML_QUANT_SIZES[GGMLQuantizationType[self.type]]
        blocks, step = (self.rows() if order is None else self.rows()[order]).reshape(-1, size), _CHUNK_BYTES // size
        groups = len(blocks), weights // (scheme.group or weights)
        outputs = [np.empty((len(blocks), weights), np.int8)]
        outputs += [np.empty(groups, np.float32) for _ in range(1 + scheme.offsets)]
        with np.errstate(invalid="ignore"):  # a scale that is not finite shows in the logits
            for at in range(0, len(blocks), step):
                parts = (part for part in unpack(blocks[at : at + step]) if part is not None)
                for output, part in zip(outputs, parts, strict=True):
                    output[at : at + step] = part
        return Codes(*(torch.from_numpy(output).view(*self.shape[:-1], -1) for output in outputs))


def _cut(blocks: Array, *sizes: int) -> list[Array]:
    """The fields of each block, by their sizes in bytes."""
    return np.split(blocks, np.cumsum(sizes[:-1]), axis=1)


def _half(field: Array) -> Array:
    return field.view(np.float16).astype(np.float32)


def _bits(field: Array, bits: int, run: int) -> Array:
    """Numbers of this many bits. Each `run` bytes hold as many in their lowest bits, the next ones above, and so on."""
    runs = np.ascontiguousarray(field).view(np.uint32).reshape(-1, run // 4)  # four bytes to an operation
    numbers, mask = np.empty((len(runs), 8 // bits), f"V{run}"), np.uint32(0x01010101 * (2**bits - 1))
    for at in range(8 // bits):
        numbers[:, at : at + 1] = (runs >> at * bits & mask).view(numbers.dtype)
    return numbers.view(np.uint8).reshape(len(field), -1)


def _five_bits(low: Array, high: Array) -> Array:
    return _bits(low, 4, 16) + 16 * np.unpackbits(high, bitorder="little").reshape(len(high), -1)


def _centred(codes: Array, zero: int, scales: Array, minimums: Array | None = None) -> Unpacked:
    """Signed codes. Where a type counts up from a minimum, the shift goes into the offset."""
    return codes.view(np.int8) - np.int8(zero), scales, None if minimums is None else minimums + zero * scales


def _q8_0(blocks: Array) -> Unpacked:
    scale, codes = _cut(blocks, 2, 32)
    return codes.view(np.int8), _half(scale), None


def _q4_0(blocks: Array) -> Unpacked:
    scale, codes = _cut(blocks, 2, 16)
    return _centred(_bits(codes, 4, 16), 8, _half(scale))


def _q4_1(blocks: Array) -> Unpacked:
    scale, minimum, codes = _cut(blocks, 2, 2, 16)
    return _centred(_bits(codes, 4, 16), 8, _half(scale), _half(minimum))


def _q5_0(blocks: Array) -> Unpacked:
    scale, high, low = _cut(blocks, 2, 4, 16)
    return _centred(_five_bits(low, high), 16, _half(scale))


def _q5_1(blocks: Array) -> Unpacked:
    scale, minimum, high, low = _cut(blocks, 2, 2, 4, 16)
    return _centred(_five_bits(low, high), 16, _half(scale), _half(minimum))


def _q2_k(blocks: Array) -> Unpacked:
    groups, codes, scale, minimum = _cut(blocks, 16, 64, 2, 2)
    return _centred(_bits(codes, 2, 32), 2, _half(scale) * (groups & 15), -_half(minimum) * (groups >> 4))


def _q3_k(blocks: Array) -> Unpacked:
    high, low, groups_low, groups_high, scale = _cut(blocks, 32, 64, 8, 4, 2)
    groups = (_bits(groups_low, 4, 8) + 16 * _bits(groups_high, 2, 4)).view(np.int8) - np.int8(32)
    return _centred(_bits(low, 2, 32) + 4 * _bits(high, 1, 32), 4, _half(scale) * groups)


def _k_groups(field: Array) -> tuple[Array, Array]:
    """Q4_K's and Q5_K's scale and minimum for each of 8 groups: 6-bit multiples of the block's own.

    Those of the last 4 groups have their low bits in the last 4 bytes, and their top 2 above the first groups' 6.
    """
    scale, minimum, scales, minimums, last = _cut(field, 2, 2, 4, 4, 4)
    scales = np.hstack([scales & 63, (last & 15) + 16 * (scales >> 6)])
    minimums = np.hstack([minimums & 63, (last >> 4) + 16 * (minimums >> 6)])
    return _half(scale) * scales, -_half(minimum) * minimums


def _q4_k(blocks: Array) -> Unpacked:
    groups, codes = _cut(blocks, 16, 128)
    return _centred(_bits(codes, 4, 32), 8, *_k_groups(groups))


def _q5_k(blocks: Array) -> Unpacked:
    groups, high, low = _cut(blocks, 16, 32, 128)
    return _centred(_bits(low, 4, 32) + 16 * _bits(high, 1, 32), 16, *_k_groups(groups))


def _q6_k(blocks: Array) -> Unpacked:
    low, high, groups, scale = _cut(blocks, 128, 64, 16, 2)
    return _centred(_bits(low, 4, 64) + 16 * _bits(high, 2, 32), 32, _half(scale) * groups.view(np.int8))


class BlockType(NamedTuple):
    scheme: Scheme
    unpack: Callable[[Array], Unpacked]


QUANTIZED = {
    "Q8_0": BlockType(Scheme("int8", 32), _q8_0),
    "Q4_0": BlockType(Scheme("int4", 32), _q4_0),
    "Q4_1": BlockType(Scheme("int4", 32, offsets=True), _q4_1),
    "Q5_0": BlockType(Scheme("int5", 32), _q5_0),
    "Q5_1": BlockType(Scheme("int5", 32, offsets=True), _q5_1),
    "Q2_K": BlockType(Scheme("int4", 16, offsets=True), _q2_k),
    "Q3_K": BlockType(Scheme("int4", 16), _q3_k),
    "Q4_K": BlockType(Scheme("int4", 32, offsets=True), _q4_k),
    "Q5_K": BlockType(Scheme("int5", 32, offsets=True), _q5_k),
    "Q6_K": BlockType(Scheme("int6", 16), _q6_k),
}
