"""Seeing every op that a function runs, and refusing those that no device graph can hold."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from hal.errors import CaptureError
from hal.tracing.lines import user_line

aten = torch.ops.aten
Handler = Callable[[OpOverload, tuple[Any, ...], dict[str, Any]], Any]

_HOST_READ = (
    "{} is a host read: a graph cannot wait for a tensor's value, and would keep the one seen at capture. "
    "Keep the value in a tensor, or read it outside the function."
)
_DYNAMIC_SHAPE = (
    "{} has a data-dependent shape, and a graph's shapes are fixed at capture. "
    "Keep the full shape and mask it, as torch.where does."
)

# Most of these reach the memory without dispatching any op.
_READING_METHODS: dict[Any, str] = {
    **{getattr(Tensor, name): f".{name}()" for name in ("item", "tolist", "numpy", "cpu")},
    **{getattr(Tensor, f"__{name}__"): f"{name}() of a tensor" for name in ("bool", "int", "float", "complex")},
    Tensor.__index__: "Using a tensor as a Python integer",
    Tensor.__array__: "Converting a tensor to an array",
    Tensor.__repr__: "Printing a tensor",
    Tensor.__format__: "Printing a tensor",
}
_CONSTRUCTORS = {torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor}
_READING_VIEWS = {aten.narrow.Tensor, aten.tensor_split.tensor_indices_or_sections}
_INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd


class Tracer:
    """Between `start` and `stop`, sends this thread's aten calls to `handler(op, args, kwargs)`, which runs them.

    Given `report`, it refuses nothing. It names each such call, and goes on.
    """

    def __init__(self, handler: Handler, report: Callable[[str], None] | None = None) -> None:
        self._handler, self._report = handler, report
        self._modes = ExitStack()
        self._paused = False
        self._validating = False
        self._failure: CaptureError | None = None

    def start(self) -> None:
        self._modes.enter_context(_Functions(self._function))
        self._modes.enter_context(_Dispatches(self._dispatch))

    def stop(self) -> None:
        self._modes.close()

    def check(self) -> None:
        """Raise the first refusal again: PyTorch's argument parser or the function may have swallowed it."""
        if self._failure:
            raise self._failure

    def fail(self, error: CaptureError) -> NoReturn:
        self._failure = self._failure or error
        raise self._failure

    @contextmanager
    def paused(self) -> Iterator[bool]:
        """Let everything through meanwhile. Gives whether that was already so."""
        before, self._paused = self._paused, True
        try:
            yield before
        finally:
            self._paused = before

    def _function(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._paused:
            return func(*args, **kwargs)
        if func in _READING_METHODS:
            self._refuse(_HOST_READ, _READING_METHODS[func])
        if func in _CONSTRUCTORS and any(map(_lists_tensors, (*args, *kwargs.values()))):
            self._refuse(_HOST_READ, "Building a tensor from a list of tensors")
        # Given its classes, one_hot reads only to validate its input, and only on the CPU.
        self._validating = func is torch.nn.functional.one_hot and kwargs.get("num_classes", (*args, -1, -1)[1]) > 0
        try:
            return func(*args, **kwargs)
        finally:
            self._validating = False
            self.check()

    def _dispatch(self, mode: TorchDispatchMode, op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._paused or op.namespace == "profiler":
            return op(*args, **kwargs)
        composite, problem = _classify(op)
        if composite:  # Inference mode hands these over whole, with any host read hidden inside.
            with mode:
                return op._op_dk(_COMPOSITE, *args, **kwargs)
        if problem:
            self._judge(op, problem, args, kwargs)
        with torch._C.DisableTorchFunction():
            return self._handler(op, args, kwargs)

    def _judge(self, op: OpOverload, problem: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if op.overloadpacket in _INDEXING:
            if any(index is not None and index.dtype in (torch.bool, torch.uint8) for index in args[1]):
                self._refuse(problem, "Indexing by a boolean mask")
        elif op is aten._local_scalar_dense.default:
            if not self._validating:
                self._refuse(problem, "Using a tensor as a Python number")
        elif kwargs.get("output_size") is None:
            self._refuse(problem, op.overloadpacket.__name__)

    def _refuse(self, problem: str, what: str) -> None:
        if not self._report:
            self.fail(user_line().error(problem.format(what)))
        self._report(what)


@cache
def _classify(op: OpOverload) -> tuple[bool, str | None]:
    """Whether `op` only calls other ops, and what may keep it out of a graph."""
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    registered = torch._C._dispatch_has_kernel(op.name())
    if registered and not op.is_view and has_kernel(op.name(), _COMPOSITE) and not has_kernel(op.name(), "CPU"):
        return True, None
    if torch.Tag.data_dependent_output in op.tags or op in _READING_VIEWS:
        return False, _HOST_READ
    if torch.Tag.dynamic_output_shape in op.tags or op.overloadpacket in _INDEXING:
        return False, _DYNAMIC_SHAPE
    return False, None


def _lists_tensors(value: Any) -> bool:
    return isinstance(value, list | tuple) and any(isinstance(item, Tensor) or _lists_tensors(item) for item in value)


class _Functions(TorchFunctionMode):
    def __init__(self, handler: Callable[..., Any]) -> None:
        super().__init__()
        self._handler = handler

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._handler(func, args, kwargs or {})


class _Dispatches(TorchDispatchMode):
    def __init__(self, handler: Callable[..., Any]) -> None:
        super().__init__()
        self._handler = handler

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # True would import the compiler, which takes seconds, and wrap every call

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._handler(self, func, args, kwargs or {})
