"""The tensors that together make one quantized weight, and how its scales are laid over it."""

from collections.abc import Collection, Iterable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from specdec.errors import SpecdecError
from specdec.models.checkpoint.codes import Codes, Scheme
from specdec.models.checkpoint.formats.unpacking import unpacked
from specdec.models.checkpoint.tensors import Stored

Shape = tuple[int, ...]

FLOATS = ("F32", "BF16", "F16", "F64")


class Blocks(NamedTuple):
    """The rows and columns that share a scale. None is all of them. Blocks at the edges may be short."""

    rows: int | None
    columns: int | None

    def grid(self, weight: Shape) -> Shape:
        counts = (-(-size // (step or size)) for size, step in zip(weight[-2:], self, strict=True))
        return *weight[:-2], *counts

    def shapes(self, weight: Shape) -> list[Shape]:
        """Those that the scales may have: writers leave out dimensions of 1 at the end."""
        shapes = [self.grid(weight)]
        while len(shapes) < 3 and shapes[-1][-1] == 1:
            shapes.append(shapes[-1][:-1])
        return shapes

    def by_row(self, values: Tensor, weight: Shape) -> Tensor:
        """One value for each block, as float32 with a row for each of the weight's."""
        values, rows = values.float().reshape(self.grid(weight)), weight[-2]
        if values.shape[-2] == rows:
            return values.contiguous()
        return values.index_select(-2, torch.arange(rows, device=values.device) // (self.rows or rows))


TENSOR, CHANNEL = Blocks(None, None), Blocks(1, None)


class Parts:
    """Takes the tensors whose names start with `stem` out of `stored`, checking each. `model` is for messages."""

    def __init__(self, model: str, stored: dict[str, Stored], stem: str) -> None:
        self._model, self._stored, self.stem = model, stored, stem

    def peek(self, suffix: str) -> Stored | None:
        return self._stored.get(self.stem + suffix)

    def drop(self, *suffixes: str) -> None:
        for suffix in suffixes:
            self._stored.pop(self.stem + suffix, None)

    def take(self, suffix: str, dtypes: Collection[str], shapes: Iterable[Shape] | None = None) -> Stored:
        """With no `shapes`, it is a matrix or a stack of them."""
        if (stored := self._stored.pop(self.stem + suffix, None)) is None:
            raise SpecdecError(f"{self._model} is missing the tensor {_shown(self.stem + suffix)}.")
        shapes = None if shapes is None else list(dict.fromkeys(shapes))
        fits = len(stored.shape) in (2, 3) and all(stored.shape) if shapes is None else stored.shape in shapes
        if stored.dtype not in dtypes or not fits:
            kind = "floats" if "F32" in dtypes else " or ".join(dtypes)
            shape = "in a matrix" if shapes is None else f"of shape {' or '.join(map(str, shapes[:6]))}"
            found = f"is {stored.dtype} of shape {stored.shape!r:.80}"
            raise self.refuse(suffix, f"{found}, but the config and the weight call for {kind} {shape}")
        return stored

    def take_scales(
        self, suffix: str, dtypes: Collection[str], weight: Shape, choices: Collection[Blocks]
    ) -> tuple[Stored, Blocks]:
        """Their shape tells which of the config's `choices` is this weight's."""
        scales = self.take(suffix, dtypes, [shape for blocks in choices for shape in blocks.shapes(weight)])
        fitting = [blocks for blocks in choices if scales.shape in blocks.shapes(weight)]
        if len({_within(blocks, weight) for blocks in fitting}) > 1:
            raise self.refuse(suffix, f"fits several of the config's group sizes: {[*map(tuple, fitting)]!r:.80}")
        return scales, fitting[0]

    def check_order(self, suffix: str, inputs: int, group: int | None) -> None:
        """Takes the index that gives each input its group. It is small, and is read here."""
        index = self.take(suffix, ("I32", "I64"), [(inputs,)]).read().long()
        if not torch.equal(index, torch.arange(inputs, device=index.device) // (group or inputs)):
            raise self.refuse(
                suffix,
                "scatters each group over the inputs. Act-order (desc_act, or actorder: group) is not supported: "
                "use a checkpoint without it, or one made with static groups",
            )

    def refuse(self, suffix: str, fault: str) -> SpecdecError:
        return SpecdecError(f"{_shown(self.stem + suffix)} in {self._model} {fault}.")


def scaled_bytes(weight: Stored, scales: Stored, blocks: Blocks, activations: bool) -> Stored:
    """An int8 or FP8 weight that is its codes times its scales."""
    scheme = Scheme("int8" if weight.dtype == "I8" else "e4m3", blocks.columns, activations=activations)
    return Stored.quantized(weight.shape, scheme, partial(_read_bytes, weight, scales, blocks))


def _read_bytes(weight: Stored, scales: Stored, blocks: Blocks) -> Codes:
    return Codes(weight.read().view(torch.int8), blocks.by_row(read_scales(scales), weight.shape))


def read_scales(scales: Stored) -> Tensor:
    """Those stored as plain bytes are the exponents of the MX formats."""
    values = scales.read()
    return (values.view(torch.float8_e8m0fnu) if scales.dtype == "U8" else values).float()


def read_fp4(packed: Stored) -> Tensor:
    return unpacked(packed.read(), 4, centred=False)


def with_zeros(codes: Tensor, scales: Tensor, zeros: Tensor | None) -> Codes:
    """For weights that are (code - zero) * scale."""
    return Codes(codes, scales, None if zeros is None else -scales * zeros)


def _within(blocks: Blocks, weight: Shape) -> Shape:
    return tuple(min(step or size, size) for size, step in zip(weight[-2:], blocks, strict=True))


def _shown(name: str) -> str:
    return name if name.isprintable() and len(name) <= 200 else f"{name!r:.200}"
