"""`hal.graphed`: any function of batched tensors, replayed from device graphs."""

import logging
import threading
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Generic, ParamSpec, Self, TypeVar
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn

from hal.backend import Backend
from hal.errors import CaptureError, HalError
from hal.graphs.bucket import RESULT, Bucket
from hal.graphs.cuts import current_cutter, uncut
from hal.graphs.forms import Form, split
from hal.graphs.padding import PaddingCheck
from hal.graphs.plan import CapturePlan
from hal.plugins import load_backend
from hal.tracing.memory import address

P = ParamSpec("P")
T = TypeVar("T")

MAX_VARIANTS = 32
log = logging.getLogger(__name__)

# By the backend's id. Its graphs share a memory pool, so calls take turns even across functions.
_locks: WeakValueDictionary[int, threading.RLock] = WeakValueDictionary()
_making_a_lock = threading.Lock()


def graphed(
    fn: Callable[P, T], backend: Backend | str = "auto", sizes: Iterable[int] = (1, 2, 4, 8)
) -> "Graphed[P, T]":
    """`fn` for inference, with a graph for each of `sizes`, captured on first use.

    A call pads dimension 0 of each tensor to the next size, replays, and returns its own copy of the real rows. It
    runs eagerly past the largest size, and where padding would change the result. `fn` runs several times in a
    capture, so it should write to nothing but its arguments.
    """
    return Graphed(fn, backend, sizes)


@dataclass
class _Variant:
    """The graphs for calls that differ only in their tensors' contents and number of rows."""

    form: Form
    autocast: torch.dtype | None
    buckets: dict[int, tuple[Bucket, PaddingCheck]] = field(default_factory=dict)  # by size


class Graphed(Generic[P, T]):
    """What `hal.graphed` returns. Close it, or use it in a `with` statement, to free its graphs."""

    def __init__(self, fn: Callable[P, T], backend: Backend | str, sizes: Iterable[int]) -> None:
        if not callable(fn):
            raise HalError(f"hal.graphed takes a function or a module, not {fn!r}.")
        if not isinstance(backend, Backend | str):
            raise HalError(f"backend must be a hal.Backend or the name of one, not {backend!r}.")
        self._fn: Callable[..., T] = fn
        self._plan = CapturePlan(sizes)
        self._owns_backend = isinstance(backend, str)
        self._backend = load_backend(backend) if isinstance(backend, str) else backend
        self._device = torch.empty(0, device=self._backend.device).device  # with its index filled in
        with _making_a_lock:
            self._lock = _locks.setdefault(id(self._backend), threading.RLock())
        self._variants: list[_Variant] = []
        self._module_state: _ModuleState | None = None  # as the graphs were captured
        self._warned = self._closed = False

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> T:
        if current_cutter():  # Inside another graph, which records this function with the rest.
            return self._fn(*args, **kwargs)
        form, tensors = split((args, kwargs), "the arguments of a hal.graphed function", any_rows=True)
        rows = self._rows(tensors)
        with self._lock, uncut(), torch.no_grad():
            if self._closed:
                raise HalError("This hal.graphed function is closed; make another.")
            size = self._plan.padded(rows) if rows and self._backend.has_graphs else None
            bucket = self._bucket(form, tensors, rows, size) if size else None
            if bucket is None:
                return self._fn(*args, **kwargs)
            result_form, results = bucket.replay(tensors, rows)
            return result_form.fill(results)

    def close(self) -> None:
        with self._lock:
            self._drop_graphs()
            if self._owns_backend and not self._closed:
                self._backend.close()
            self._closed = True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _rows(self, tensors: Sequence[Tensor]) -> int:
        for x in tensors:
            if x.device != self._device:
                raise HalError(
                    f"An argument is on device {x.device}, and backend {self._backend.name!r} runs on {self._device}. "
                    "Move it with .to(backend.device)."
                )
        shapes = [tuple(x.shape) for x in tensors if x.ndim]
        if len({shape[0] for shape in shapes}) != 1:
            raise HalError(
                "A hal.graphed function takes tensors whose dimension 0 is the batch, the same in each, and this "
                f"call has shapes {shapes}. Give it any other tensor through a closure or functools.partial."
            )
        return shapes[0][0]

    def _bucket(self, form: Form, tensors: Sequence[Tensor], rows: int, size: int) -> Bucket | None:
        """The graph for this call, captured now if need be, or None if it would not give the function's result."""
        if self._module_state and self._module_state.changed():
            self._drop_graphs()
        variant = self._variant(form)
        if size not in variant.buckets:
            self._capture(variant, tensors, size)
        bucket, padding = variant.buckets[size]
        if bucket.writes_inputs and len(set(map(address, tensors))) < len(tensors):
            return None  # In the graph each argument has its own memory, so one would not see a write to another.
        if rows == size:
            return bucket
        if not padding.settled:
            padding.update(tensors)
        if padding.fault and not self._warned:
            self._warned = True
            log.warning("hal.graphed runs a function eagerly on batches that need padding: %s.", padding.fault)
        return None if padding.fault else bucket

    def _variant(self, form: Form) -> _Variant:
        kind = self._device.type
        autocasting = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
        autocast = torch.get_autocast_dtype(kind) if autocasting else None
        for variant in self._variants:
            if variant.form == form and variant.autocast == autocast:
                return variant
        if len(self._variants) == MAX_VARIANTS:
            last = self._variants[-1].form
            raise CaptureError(
                f"This function already has graphs for {MAX_VARIANTS} kinds of call, and this is another: "
                f"{'autocast changed' if last == form else last.change_to(form)}. Pass a number that varies as a "
                "tensor, and pad the dimensions after the first to a few lengths."
            )
        return _Variant(form, autocast)

    def _capture(self, variant: _Variant, tensors: Sequence[Tensor], size: int) -> None:
        call = partial(_call, self._fn, variant.form, self._device.type, variant.autocast)
        bucket = Bucket(self._backend, call, tensors, size)
        padding = PaddingCheck(bucket.replay, lambda given: split(call(given), RESULT, any_rows=True), size)
        if not variant.buckets:
            self._variants.append(variant)
        variant.buckets[size] = bucket, padding
        self._module_state = _ModuleState(self._fn)
        # A full batch is checked now, on some of its rows, to spare a later call. Integers could index the other rows.
        fewest = 1 + max((each for each in self._plan.sizes if each < size), default=0)
        if fewest < self._rows(tensors) == size and all(x.is_floating_point() for x in tensors):
            padding.update([x[:fewest] if x.ndim else x for x in tensors])

    def _drop_graphs(self) -> None:
        if self._variants:
            self._backend.fence()()  # A graph must outlive its replays.
        while self._variants:
            for bucket, _ in self._variants.pop().buckets.values():
                bucket.close()
        self._module_state = None


def _call(fn: Callable[..., T], form: Form, device: str, autocast: torch.dtype | None, tensors: Sequence[Tensor]) -> T:
    args, kwargs = form.fill(tensors)
    # Autocast's cache of converted weights goes stale, and is freed while a graph would still read it.
    with torch.autocast(device, autocast, cache_enabled=False) if autocast else nullcontext():
        return fn(*args, **kwargs)


class _ModuleState:
    """What a graph fixes about a module, or a module's method: modes, children, and where the weights are."""

    def __init__(self, fn: Callable[..., Any]) -> None:
        owner = getattr(fn, "__self__", fn)
        self._modules = list(owner.modules()) if isinstance(owner, nn.Module) else []
        self._held = [x.detach() for x in self._weights()]  # so that no new tensor gets an old one's address
        self._captured = self._now()

    def changed(self) -> bool:
        return self._now() != self._captured

    # These run in every call, where `parameters()` and `children()` would cost more than a small graph does.
    def _weights(self) -> list[Tensor]:
        tables = [table for module in self._modules for table in (module._parameters, module._buffers) if table]
        return [x for table in tables for x in table.values() if x is not None]

    def _now(self) -> list[object]:
        modes = [(module.training, *module._modules.values()) for module in self._modules]
        return [*modes, *map(Tensor.data_ptr, self._weights())]
