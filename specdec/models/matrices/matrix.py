"""A weight matrix that has been checked but not read, so that a backend can first say in which form it wants it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

import hal
from specdec.models.checkpoint.codes import Codes, Scheme


@dataclass(frozen=True)
class Matrix:
    """One rank's share. It is read once, by `values` or by `codes`, onto the device."""

    shape: tuple[int, ...]  # (..., outputs, inputs)
    values: Callable[[], Tensor]  # in the model's dtype
    scheme: Scheme | None = None  # None if it can be had only as values
    codes: Callable[[], Codes] | None = None
    saving: int = 0  # about how many bytes its quantized parts take less than their values

    def blank(self, device: torch.device) -> Codes:
        """Unwritten tensors of the shapes that `codes` gives."""
        assert self.scheme
        *rows, inputs = self.shape
        scales = torch.empty(*rows, -(-inputs // (self.scheme.group or inputs)), dtype=torch.float32, device=device)
        offsets = scales.new_empty(scales.shape) if self.scheme.offsets else None
        return Codes(scales.new_empty(self.shape, dtype=torch.int8), scales, offsets)

    def read_codes(self) -> Codes:
        assert self.codes
        return self.codes()

    def reordered(self, reorder: Callable[[Tensor], Tensor]) -> "Matrix":
        """`reorder` moves the rows of a tensor of any width and type."""
        return replace(self, values=lambda: reorder(self.values()), codes=lambda: mapped(reorder, self.read_codes()))


def fused(parts: Sequence[Matrix]) -> Matrix:
    """Their rows, one part after another."""
    shape = sum(part.shape[0] for part in parts), parts[0].shape[1]
    return _combined(
        parts,
        shape,
        lambda: joined([part.values() for part in parts]),
        lambda: fused_codes([part.read_codes() for part in parts]),
    )


def stacked(parts: Sequence[Matrix]) -> Matrix:
    """Experts of one shape. They are read one at a time, so that the stack is never held twice."""

    def values() -> Tensor:
        first = parts[0].values()
        stack = first.new_empty(whole.shape)
        for at, part in enumerate(parts):
            own = part.values() if at else first
            if not stack.is_meta:
                stack[at].copy_(own)
        return stack

    def codes() -> Codes:
        first = parts[0].read_codes()
        stacks = whole.blank(first.codes.device)
        for at, part in enumerate(parts):
            for stack, own in zip(stacks, part.read_codes() if at else first, strict=True):
                if stack is not None and own is not None:
                    stack[at].copy_(own)
        return stacks

    whole = _combined(parts, (len(parts), *parts[0].shape), values, codes)
    return whole


def saving(shape: tuple[int, ...], scheme: Scheme, dtype: torch.dtype) -> int:
    """With scales and offsets in 16 bits."""
    bits = hal.Quantization.BITS[scheme.kind] + 16 * (1 + scheme.offsets) / (scheme.group or shape[-1])
    return max(0, int(math.prod(shape) * (dtype.itemsize - bits / 8)))


def mapped(change: Callable[[Tensor], Tensor], codes: Codes) -> Codes:
    return Codes(change(codes.codes), change(codes.scales), None if codes.offsets is None else change(codes.offsets))


def fused_codes(parts: Sequence[Codes]) -> Codes:
    codes, scales, offsets = map(list, zip(*parts, strict=True))
    return Codes(joined(codes), joined(scales), None if offsets[0] is None else joined(offsets))


def joined(parts: list[Tensor]) -> Tensor:
    if parts[0].is_meta:  # `cat` on this device imports torch's compiler, which takes seconds
        return parts[0].new_empty(sum(map(len, parts)), *parts[0].shape[1:])
    return parts[0] if len(parts) == 1 else torch.cat(parts)


def _combined(
    parts: Sequence[Matrix], shape: tuple[int, ...], values: Callable[[], Tensor], codes: Callable[[], Codes]
) -> Matrix:
    scheme = parts[0].scheme if all(part.scheme == parts[0].scheme for part in parts) else None
    return Matrix(shape, values, scheme, codes, sum(part.saving for part in parts))
