"""A tensor as a graph sees it: a block of memory, and a layout within it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef


class Layout(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int
    conjugated: bool
    negated: bool

    @classmethod
    def of(cls, x: Tensor) -> "Layout":
        # Every operand of every traced op comes through here, and this skips a call to `cls.__new__`.
        return tuple.__new__(cls, (x.dtype, x.shape, x.stride(), x.storage_offset(), x.is_conj(), x.is_neg()))

    def over(self, storage: torch.UntypedStorage) -> Tensor:
        """A new tensor object on `storage`, which nothing done to other tensor objects can move."""
        x = torch.empty(0, dtype=self.dtype, device=storage.device).set_(storage, self.offset, self.shape, self.stride)
        torch._C._set_conj(x, self.conjugated)
        torch._C._set_neg(x, self.negated)
        return x


# Identifies a tensor's storage. No other storage gets the number while a `StorageWeakRef` to that one lives.
address: Callable[[Tensor], int] = torch._C._storage_address  # type: ignore[attr-defined]


def revive(weak: StorageWeakRef) -> torch.UntypedStorage | None:
    """The storage, if anything still holds it."""
    return torch.UntypedStorage._new_with_weak_ptr(weak.cdata)


def is_dense(value: Any) -> bool:
    """Sparse and prepacked tensors have no storage, and count as opaque objects."""
    return isinstance(value, Tensor) and value.layout is torch.strided


def outputs(result: Any) -> list[tuple[int | None, Tensor]]:
    """The tensors that an op returned, each with its place in the tuple or list, if it is in one."""
    if is_dense(result):
        return [(None, result)]
    return [(at, item) for at, item in enumerate(result) if is_dense(item)] if isinstance(result, tuple | list) else []
