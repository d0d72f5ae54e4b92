"""Which plain torch ops A2 and A3 chips leave to their slow auxiliary processor, by the rules in CANN's op sources."""

from math import gcd, prod
from typing import Any

import torch

_ALWAYS = ("__lshift", "__rshift", "__ilshift", "__irshift", "bitwise_left_shift", "bitwise_right_shift", "cumprod")
_BUFFER = 192 * 1024


def on_ai_cpu(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    family = op.overloadpacket.__name__
    if family.startswith(_ALWAYS):
        return True
    match family.removesuffix("_"):
        case "sort" | "topk":
            return not args[0].is_floating_point()
        case "cumsum":
            return not args[0].is_floating_point() and kwargs.get("dtype") in (None, torch.int64)
        case "masked_fill" | "index_add":
            return args[0].dtype == torch.int64
        case "scatter" | "scatter_add":
            return args[0].dtype == torch.int64 or _long_axis(*args[:2])
        case "gather":
            return _large_gather(*args[:3])
        case "index":
            return _awkward(args[1])
        case "index_put":
            return _awkward(args[1]) or (args[0].dtype in (torch.int64, torch.uint8) and _large_write(*args[:2]))
    return False


def _awkward(indices: list[torch.Tensor | None]) -> bool:
    """Index tensors that broadcast against each other, or are not on adjacent dimensions."""
    given = [at for at, index in enumerate(indices) if index is not None]
    return len({indices[at].shape for at in given}) > 1 or given[-1] - given[0] >= len(given)


def _long_axis(table: torch.Tensor, dim: int) -> bool:
    """More than 50 loads of half the core's buffer. The AI CPU then writes a whole new table."""
    return table.shape[dim] * {1: 1, 2: 6}.get(table.dtype.itemsize, 4) > 50 * _BUFFER // 2


def _large_gather(table: torch.Tensor, dim: int, index: torch.Tensor) -> bool:
    """Unless the last axis is gathered, and the rows that fill a 32-byte block of the result fit the core's buffer."""
    item, per_block = table.dtype.itemsize, 32 // table.dtype.itemsize
    row = table.shape[-1] * item + index.shape[-1] * (item + index.dtype.itemsize)
    fits = dim in (-1, table.ndim - 1) and row * per_block // gcd(index.shape[-1], per_block) < _BUFFER - 2048
    return not fits and table.nbytes > 3000 * 1024 and index.numel() > 2000


def _large_write(table: torch.Tensor, indices: list[torch.Tensor | None]) -> bool:
    count, row = indices[-1].numel(), prod(table.shape[len(indices) :])
    return count > 100 or 70 < row <= 100 or row > 128 or (row <= 100 and table.numel() > 5_400_000)
