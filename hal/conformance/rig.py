"""What a case works with: seeded inputs, the way to the device and back, and the comparisons."""

import dataclasses
import math
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, TypeVar

import torch
from torch import Tensor

from hal.backend import Backend, Workload
from hal.errors import HalError
from hal.ops.reference import Ops
from hal.ops.types import Batch, KVCache

T = TypeVar("T")

REFERENCE = Ops()
# An element may be off by this share of its own size plus the tensor's root mean square.
TOLERANCE = {torch.float64: 1e-9, torch.float32: 5e-5, torch.float16: 2**-7, torch.bfloat16: 2**-4}
_PREFERRED = (torch.float32, torch.float16, torch.bfloat16, torch.float64)
_MOST_IN_FLOAT64 = 2**21  # More random values than this are drawn in float32, which is several times faster.


class Mismatch(Exception):
    """The backend breaks the contract."""


class Unsupported(Exception):
    """The backend declares that it cannot do what the case needs."""


def require(condition: object, complaint: str) -> None:
    if not condition:
        raise Mismatch(complaint)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def mapped(convert: Callable[[Tensor], Tensor], value: Any) -> Any:
    """`value` with `convert` applied to each tensor in it, except a batch's host mirror."""
    if isinstance(value, Tensor):
        return convert(value)
    if isinstance(value, tuple):
        return tuple(mapped(convert, item) for item in value)
    if isinstance(value, dict):
        return {name: mapped(convert, item) for name, item in value.items()}
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        names = [field.name for field in dataclasses.fields(value) if field.init]
        names = [name for name in names if not (isinstance(value, Batch) and name == "mirror")]
        return dataclasses.replace(value, **{name: mapped(convert, getattr(value, name)) for name in names})
    return value


def widened(value: T) -> T:
    """A float64 copy of the floats in `value`, for the reference."""
    return mapped(lambda x: x.to(torch.float64, copy=True) if x.is_floating_point() else x, value)


def differing(first: Tensor, second: Tensor) -> Tensor:
    return (first != second) & ~(first.isnan() & second.isnan())


class Rig:
    """One case's backend. `cleanup` closes it, after whatever the case adds."""

    def __init__(self, create: Callable[[], Backend], dtype: torch.dtype | None, cleanup: ExitStack) -> None:
        self.create = create
        self.cleanup = cleanup
        self.backend = create()
        cleanup.callback(self.backend.close)
        self.ops = self.backend.ops
        declared = self.backend.capabilities.dtypes
        self.dtype = dtype or next((each for each in _PREFERRED if each in declared), torch.float32)
        if self.dtype not in declared:
            raise Unsupported(f"{dtype_name(self.dtype)} is not among the backend's dtypes")
        self.generator = torch.Generator().manual_seed(0)
        self._inputs: list[tuple[Tensor, Tensor]] = []

    def settle(
        self,
        shape: tuple[int, int, int] | None,
        block_size: int,
        requests: int,
        length: int,
        graphs: int = 0,
        features: tuple[str, ...] = (),
    ) -> int:
        """Put a workload to the backend, with this `attention` shape if any, and return the block size it wants."""
        asked = Workload(
            dtype=self.dtype,
            block_size=block_size,
            draft_tokens=0,
            max_model_len=length,
            max_num_seqs=requests,
            graph_sizes=graphs,
            attention_shapes=(shape,) if shape else (),
            graphs_per_size=1,
            attention_calls_per_size=3,
            features=frozenset(features),
        )
        try:
            settled = self.backend.settle(asked)
        except HalError as refusal:
            raise Unsupported(str(refusal)) from refusal
        if settled.dtype != self.dtype:
            raise Unsupported(f"the backend settles {dtype_name(self.dtype)} to {dtype_name(settled.dtype)}")
        for limit in ("max_model_len", "max_num_seqs", "graph_sizes"):
            if getattr(settled, limit) < getattr(asked, limit):
                raise Unsupported(f"the backend limits {limit} to {getattr(settled, limit)}")
        return settled.block_size

    def ordinary_shape(self) -> tuple[int, int, int]:
        """The (heads, KV heads, head size) of the kit's models. A backend that serves neither cannot be checked."""
        refusals = []
        for shape in ((4, 2, 64), (4, 2, 128)):
            try:
                self.settle(shape, block_size=16, requests=1, length=128)
                return shape
            except Unsupported as refusal:
                refusals.append(f"{shape}: {refusal}")
        raise Mismatch(f"The backend serves no model of the kit in {dtype_name(self.dtype)}. {' '.join(refusals)}")

    def randn(self, *shape: int, scale: float = 1, mean: float = 0) -> Tensor:
        """Seeded normal values on the host, in the case's dtype."""
        drawn = torch.float64 if math.prod(shape) <= _MOST_IN_FLOAT64 else torch.float32
        return torch.randn(shape, generator=self.generator, dtype=drawn).mul_(scale).add_(mean).to(self.dtype)

    def randint(self, high: int, *shape: int) -> Tensor:
        return torch.randint(high, shape, generator=self.generator)

    def shuffled(self, count: int) -> Tensor:
        return torch.randperm(count, generator=self.generator)

    def put(self, value: T) -> T:
        """A device copy of the tensors in `value`."""
        return mapped(lambda x: x.to(self.backend.device, copy=True), value)

    def input(self, value: T) -> T:
        """Like `put`, for tensors that no op may change or return."""

        def watched(host: Tensor) -> Tensor:
            self._inputs.append((host.clone(), self.put(host)))
            return self._inputs[-1][1]

        return mapped(watched, value)

    def cache(self, contents: KVCache) -> KVCache:
        """A cache in the backend's own layout that holds `contents`."""
        blocks, block_size, kv_heads, size = contents.keys.shape
        cache = self.ops.new_cache((blocks, block_size, kv_heads, size), self.dtype, self.backend.device)
        for pages, values in ((cache.keys, contents.keys), (cache.values, contents.values)):
            self.same("A new cache", pages, torch.zeros_like(values))
            pages.copy_(self.put(values))
        return cache

    def get(self, value: T) -> T:
        """A host copy of the tensors in `value`, once queued work is done."""
        self.backend.fence()()
        return mapped(lambda x: x.to("cpu", copy=True), value)

    def result(self, value: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        """An op's result on the host, after the checks that hold for every op."""
        dtype, host = dtype or self.dtype, self.get(value)
        require(value.dtype == dtype, f"The result is {value.dtype}, not {dtype}.")
        require(value.is_contiguous(), "The result is not contiguous.")
        require(value.device.type == self.backend.device.type, f"The result is on {value.device}.")
        memory = value.untyped_storage().data_ptr()
        for before, given in self._inputs:
            self.same(f"The op changed its input of shape {tuple(given.shape)}, which", given, before)
            require(given.untyped_storage().data_ptr() != memory, "The result shares memory with an input.")
        return host

    def close_to(self, what: str, actual: Tensor, expected: Tensor) -> None:
        """Require `actual` to be within the dtype's tolerance of `expected`."""
        actual, expected = widened(self._comparable(what, actual, expected))
        allowed = TOLERANCE[self.dtype] * (expected.abs() + expected.square().mean().sqrt())
        _require_none(what, ~((actual - expected).abs() <= allowed), actual, expected)

    def same(self, what: str, actual: Tensor, expected: Tensor) -> None:
        """Require `actual` to equal `expected` exactly, NaN included."""
        actual, expected = self._comparable(what, actual, expected)
        if not torch.equal(actual, expected):
            _require_none(what, differing(actual, expected), actual, expected)

    def _comparable(self, what: str, actual: Tensor, expected: Tensor) -> tuple[Tensor, Tensor]:
        require(actual.shape == expected.shape, f"{what} has shape {tuple(actual.shape)}, not {tuple(expected.shape)}.")
        self.backend.fence()()
        return actual.to("cpu"), expected.to("cpu")


def _require_none(what: str, wrong: Tensor, actual: Tensor, expected: Tensor) -> None:
    if wrong.any():
        first = tuple(wrong.nonzero()[0].tolist())
        raise Mismatch(
            f"{what} differs in {int(wrong.sum())} of {wrong.numel()} elements; "
            f"at {list(first)} it is {actual[first].item():.10g}, not {expected[first].item():.10g}."
        )
