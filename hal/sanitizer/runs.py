"""One traced run of a function: the capture, which lists its steps, or a replay, which is held to that list."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.multiprocessing.reductions import StorageWeakRef

from hal.graphs.buffers import fill_with_poison
from hal.graphs.cuts import cutting, uncut
from hal.graphs.forms import Form
from hal.ops.reference import Ops
from hal.sanitizer.operands import difference, flatten
from hal.tracing.lines import Line, user_line
from hal.tracing.memory import Layout, address, outputs, revive
from hal.tracing.tracer import Tracer

T = TypeVar("T")
aten = torch.ops.aten

_UNINITIALISED = {aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.new_empty_strided}
_BAD_INDEX = re.compile(r"out of (bounds|range)", re.IGNORECASE)
_RETURN = "return"


@dataclass(frozen=True)
class Step:
    op: object
    operands: list[Any]
    line: Line


@dataclass(frozen=True)
class Input:
    """Memory from outside the function. It is held weakly, as a device graph holds only its address."""

    weak: StorageWeakRef
    pointer: int
    line: Line


@dataclass
class Trace:
    steps: list[Step] = field(default_factory=list)
    inputs: dict[int, Input] = field(default_factory=dict)  # by address
    kept: dict[int, Tensor] = field(default_factory=dict)  # blocks made in the capture that outlived it, by number


class _Run(ABC):
    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self._tracer = Tracer(self._aten)
        self._numbers: dict[int, int] = {}  # of the blocks made in this run, by address
        self._blocks: list[tuple[StorageWeakRef, torch.dtype]] = []

    def run(self, fn: Callable[[], T], ops: Ops, eager_ops: frozenset[str]) -> T:
        try:
            self._tracer.start()
            with cutting(ops, eager_ops, self._eager):
                result = fn()
        finally:
            self._tracer.stop()
        self._tracer.check()
        with torch._C.DisableTorchFunction():
            self._step(_RETURN, flatten([result], self._memory, []), _definition(fn))
        return result

    def survivors(self) -> dict[int, Tensor]:
        """The blocks made in this run that something still holds, each as a flat tensor, by number."""
        return {
            number: torch.empty(0, dtype=dtype, device=storage.device).set_(storage)
            for number, (weak, dtype) in enumerate(self._blocks, 1)
            if (storage := revive(weak)) is not None
        }

    @abstractmethod
    def _step(self, op: object, operands: list[Any], line: Line | None = None) -> None:
        """Called before each op runs."""

    def _memory(self, x: Tensor) -> int:
        at = address(x)
        return -self._numbers[at] if at in self._numbers else at

    def _aten(self, op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if op is aten.lift_fresh.default:  # torch.tensor(...): its values come from Python
            self._step(op, [repr(args[0].tolist()), args[0].dtype])
            return self._place(args[0].clone())
        self._step(op, flatten((*args, kwargs) if kwargs else args, self._memory, []))
        result = self._call(op.op, args, kwargs)
        if op.overloadpacket in _UNINITIALISED:
            fill_with_poison(result)
        return self._place(result)

    def _eager(self, op: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """An op between graph pieces: free to do anything, but called with the arguments seen at capture."""
        with self._tracer.paused() as nested:
            if nested:
                return op(*args, **kwargs)
            self._step(getattr(op, "__name__", "an eager op"), flatten((*args, kwargs), self._memory, []))
            with uncut():
                result = self._call(op, args, kwargs)
            if isinstance(result, tuple) and isinstance(result[0], Form):  # from a `hal.eager` function
                self._step(_RETURN, [result[0]])
            return self._place(result)

    def _call(self, op: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        try:
            return op(*args, **kwargs)
        except (IndexError, RuntimeError) as error:
            if not _BAD_INDEX.search(str(error)):
                raise
            raise user_line().error(
                f"An index is out of range ({error}), which a device would not notice. A huge one is poison: it comes "
                "from a padded row's output, a buffer past its padded size, or freed or unwritten memory."
            ) from error

    def _place(self, result: Any) -> Any:
        """Number the new blocks in `result`, and move each to where the capture's still lives, if it does."""
        moved = {}
        numbers: dict[int, int] = {}  # Two outputs may share a block.
        for at, x in outputs(result):
            block = address(x)
            if block not in numbers and (block in self._numbers or block in self._trace.inputs):
                continue
            number = numbers.setdefault(block, len(self._blocks) + 1)
            if number in self._trace.kept:
                x = moved[at] = Layout.of(x).over(self._trace.kept[number].untyped_storage()).copy_(x)
            if number > len(self._blocks):
                self._numbers[address(x)] = number
                self._blocks.append((StorageWeakRef(x.untyped_storage()), x.dtype))
        if not moved or None in moved:
            return moved.get(None, result)
        return type(result)([moved.get(at, item) for at, item in enumerate(result)])


class Capture(_Run):
    def _step(self, op: object, operands: list[Any], line: Line | None = None) -> None:
        self._trace.steps.append(Step(op, operands, line or user_line()))

    def _memory(self, x: Tensor) -> int:
        memory = super()._memory(x)
        if memory > 0 and memory not in self._trace.inputs:
            storage = x.untyped_storage()
            self._trace.inputs[memory] = Input(StorageWeakRef(storage), storage.data_ptr(), user_line())
        return memory


class Replay(_Run):
    def __init__(self, trace: Trace) -> None:
        super().__init__(trace)
        self._expected = iter(trace.steps)

    def _step(self, op: object, operands: list[Any], line: Line | None = None) -> None:
        step = next(self._expected)
        if op != step.op:
            self._tracer.fail(
                (line or user_line()).error(
                    f"Control flow has changed since capture: the function now reaches {op} here, where the graph "
                    f"holds {step.op} from {step.line}. A Python value that chooses the path is baked in: "
                    "choose with torch.where, or capture a graph for each path."
                )
            )
        if operands != step.operands:
            self._tracer.fail((line or user_line()).error(difference(step.operands, operands)))


def _definition(fn: Callable[..., Any]) -> Line:
    code = getattr(fn, "__code__", None)
    return Line(code.co_filename, code.co_firstlineno) if code else user_line()
