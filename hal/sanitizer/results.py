"""A graph's results, which may be used only until another graph replays."""

import copy
import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from hal.graphs.buffers import fill_with_poison
from hal.tracing.lines import Line, user_line
from hal.tracing.memory import address, is_dense

_METADATA = {
    *(getattr(Tensor, name).__get__ for name in ("shape", "dtype", "device", "ndim", "layout", "nbytes", "is_cpu")),
    *(getattr(Tensor, name) for name in ("size", "dim", "numel", "stride", "data_ptr", "is_contiguous", "__len__")),
}


class Lease:
    """The pool memory that outlives one graph's capture."""

    def __init__(self, tensors: list[Tensor]) -> None:
        self._tensors = {address(x): x for x in tensors}
        self.ended_at: Line | None = None  # the other graph's replay

    def end(self, line: Line) -> None:
        self.ended_at = line
        with torch.inference_mode():
            for x in self._tensors.values():
                fill_with_poison(x)

    def guard(self, value: Any) -> Any:
        """`value`, with each tensor that lies in this memory refusing use once the lease has ended."""

        def wrap(x: Tensor) -> Tensor:
            if not is_dense(x) or isinstance(x, _Result) or address(x) not in self._tensors:
                return x
            result = x.as_subclass(_Result)
            result.plain, result.lease = x, self
            return result

        return _map_tensors(wrap, value)


class _Result(Tensor):
    plain: Tensor
    lease: Lease

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        leases = set()

        def unwrap(x: Any) -> Any:
            if not isinstance(x, _Result):
                return x
            if x.lease.ended_at and func not in _METADATA:
                raise user_line().error(
                    f"This result was overwritten when another graph was replayed, at {x.lease.ended_at}: all graphs "
                    "of a backend share one memory pool. Clone it, or copy it to a static buffer, before that replay."
                )
            leases.add(x.lease)
            return x.plain

        args, kwargs = tree_map(unwrap, (args, kwargs or {}))
        with torch._C.DisableTorchFunctionSubclass():
            result = func(*args, **kwargs)
        for lease in leases:
            result = lease.guard(result) if isinstance(result, Tensor | tuple) else result
        return result


def _map_tensors(change: Callable[[Tensor], Tensor], value: Any) -> Any:
    def leaf(item: Any) -> Any:
        if isinstance(item, Tensor):
            return change(item)
        if dataclasses.is_dataclass(item) and not isinstance(item, type):
            item = copy.copy(item)
            for field in dataclasses.fields(item):
                object.__setattr__(item, field.name, _map_tensors(change, getattr(item, field.name)))
        return item

    return tree_map(leaf, value, is_leaf=lambda item: isinstance(item, torch.Size))
