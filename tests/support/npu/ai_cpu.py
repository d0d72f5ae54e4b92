"""Which plain torch ops A2 and A3 chips leave to their slow auxiliary processor, by the rules in CANN's op sources."""

from math import prod
from typing import Any

import torch

_ALWAYS = ("__lshift", "__rshift", "__ilshift", "__irshift", "bitwise_left_shift", "bitwise_right_shift", "cumprod")


def on_ai_cpu(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    family = op.overloadpacket.__name__
    if family.startswith(_ALWAYS):
        return True
    match family.removesuffix("_"):
        case "sort":
            return not args[0].is_floating_point()
        case "cumsum":
            return not args[0].is_floating_point() and kwargs.get("dtype") in (None, torch.int64)
        case "masked_fill" | "scatter" | "scatter_add":
            return args[0].dtype == torch.int64
        case "index":
            return _awkward(args[1])
        case "index_put":
            return _awkward(args[1]) or (args[0].dtype in (torch.int64, torch.uint8) and _large_write(*args[:2]))
    return False


def _awkward(indices: list[torch.Tensor | None]) -> bool:
    """Index tensors that broadcast against each other, or are not on adjacent dimensions."""
    given = [at for at, index in enumerate(indices) if index is not None]
    return len({indices[at].shape for at in given}) > 1 or given[-1] - given[0] >= len(given)


def _large_write(table: torch.Tensor, indices: list[torch.Tensor | None]) -> bool:
    count, row = indices[-1].numel(), prod(table.shape[len(indices) :])
    return count > 100 or 70 < row <= 100 or row > 128 or (row <= 100 and table.numel() > 5_400_000)
