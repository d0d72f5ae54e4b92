"""Record and replay with a device graph's semantics: the same calls over the same memory, and no Python between."""

import dataclasses
from collections.abc import Callable, Sequence
from contextlib import ExitStack, nullcontext
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.multiprocessing.reductions import StorageWeakRef

import hal
from hal.graphs.cuts import uncut
from hal.ops.features import present
from hal.ops.reference import KERNELS, intercept
from hal.tracing.memory import Layout, address, is_dense, outputs
from hal.tracing.tracer import Tracer
from hal_cpu.chains import EMPTY, chain_launches
from hal_cpu.kernels.columns import can_join, join
from hal_cpu.kernels.launch import Launch, launching_through
from hal_cpu.program import Block, Call, Record, View, compile_calls

Op = TypeVar("Op", bound=Callable[..., Any])


def recordable(op: Op) -> Op:
    """Marks an op that reads no tensor on the host, so that a recording may list its launches in its place."""
    vars(op)["recordable"] = True
    return op


class CpuRecording(hal.Recording):
    """Lists aten calls and launches. An op that `ops` overrides is one node, unless it is `recordable` or a cut."""

    def __init__(self, ops: hal.Ops, cuts: frozenset[str]) -> None:
        self._ops = ops
        self._cuts = cuts
        self._tracer = Tracer(self._aten)
        self._tracing = ExitStack()
        self._blocks: dict[int, Block] = {}
        self._calls: list[Call] = []
        self._program: Callable[[], None] | None = None

    def begin(self) -> None:
        for name in present(self._ops, frozenset(KERNELS) - self._cuts):
            op = getattr(type(self._ops), name)
            if op is not getattr(hal.Ops, name) and not hasattr(op, "recordable"):
                self._tracing.enter_context(intercept(self._ops, [name], partial(self._kernel, name)))
        self._tracing.enter_context(launching_through(self._launch))
        self._tracing.callback(self._tracer.stop)
        self._tracer.start()

    def end(self) -> None:
        self._tracing.close()
        self._tracer.check()
        for block in self._blocks.values():
            block.keep_if_alive()
        self._program = compile_calls(chain_launches(self._calls))
        self._blocks, self._calls = {}, []

    def replay(self) -> None:
        if self._program is None:
            raise hal.CaptureError("This recording is unfinished or closed; capture it again.")
        # The recorded calls already hold autocast's conversions.
        no_autocast = torch.autocast("cpu", enabled=False) if torch.is_autocast_enabled("cpu") else nullcontext()
        with torch.inference_mode(), no_autocast:
            self._program()

    def close(self) -> None:
        self._tracing.close()
        self._blocks, self._calls, self._program = {}, [], None

    def _aten(self, op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if op is torch.ops.aten.lift_fresh.default:  # torch.tensor(...): each replay starts from the same values
            return self._add(Tensor.clone, args, {}, required=True)
        if torch.Tag.inplace_view in op.tags:  # Layouts are taken at each use, so only growth needs replaying.
            before, size = self._describe(args[0]), args[0].untyped_storage().nbytes()
            result = op(*args, **kwargs)
            if op.overloadpacket is not torch.ops.aten.set_ and result.untyped_storage().nbytes() > size:
                self._calls.append(Call(_grow, (before, result.untyped_storage().nbytes()), {}))
            return result
        if op is torch.ops.aten.cat.default and self._joins_results(*args, **kwargs):
            parts = args[0]
            shape = len(parts[0]), sum(x.shape[1] for x in parts)
            join(out := self._add(EMPTY, (shape,), {"dtype": parts[0].dtype}, required=True), parts)
            return out
        return self._add(op.op, args, kwargs, required=not op.is_view)

    def _joins_results(self, parts: Sequence[Tensor], dim: int = 0) -> bool:
        """Whether a `cat` sets matrices side by side straight after a launch, whose chain it can then go on with."""
        return dim in (1, -1) and bool(self._calls) and self._calls[-1].function is Launch.run and can_join(parts)

    def _kernel(self, op: str, kernel: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._program is not None:  # In ops.linear(ops.attention(...)), a cut comes after `linear` is looked up.
            return getattr(self._ops, op)(*args, **kwargs)
        with self._tracer.paused() as nested:
            if nested:
                return kernel(*args, **kwargs)
            # A kernel is one node, so an op that it calls must not cut the graph.
            cutters = {name: vars(self._ops).pop(name) for name in self._cuts}
            try:
                with uncut():
                    return self._add(kernel, args, kwargs, required=True)
            finally:
                vars(self._ops).update(cutters)

    def _launch(self, launch: Launch, tensors: Sequence[Tensor]) -> bool:
        with self._tracer.paused() as nested:
            if not nested:
                self._calls.append(Call(Launch.run, (launch, self._describe(tensors)), {}))
            return launch.run(tensors)

    def _add(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], required: bool) -> Any:
        """Run a call, and list it if it is `required` or makes new memory."""
        call = Call(function, self._describe(args), {name: self._describe(value) for name, value in kwargs.items()})
        result = function(*args, **kwargs)
        fresh = [(at, x) for at, x in outputs(result) if address(x) not in self._blocks]
        for at, x in fresh:
            block = self._blocks.setdefault(address(x), Block(StorageWeakRef(x.untyped_storage())))
            call.results.append((at, View(block, Layout.of(x))))
        if required or fresh:
            self._calls.append(call)
        return result

    def _describe(self, value: Any) -> Any:
        """`value` with a `View` for each tensor, so that no intermediate is kept alive."""
        if is_dense(value):
            if address(value) not in self._blocks:
                storage = value.untyped_storage()
                self._blocks[address(value)] = Block(StorageWeakRef(storage), storage)
            return View(self._blocks[address(value)], Layout.of(value))
        if type(value) in (list, tuple):
            return type(value)(map(self._describe, value))
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            names = [*(field.name for field in dataclasses.fields(value)), *getattr(value, "__dict__", ())]
            return Record(type(value), {name: self._describe(getattr(value, name)) for name in names})
        return value


def _grow(x: Tensor, size: int) -> None:
    if x.untyped_storage().nbytes() < size:
        x.untyped_storage().resize_(size)
