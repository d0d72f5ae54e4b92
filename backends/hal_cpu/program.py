"""A recording's calls as one straight-line Python function, so that a replay costs little beyond the calls."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from hal.tracing.memory import Layout, revive


@dataclass(eq=False)
class Block:
    """One allocation. With `fixed` memory it outlasts the recording; without, each replay makes and frees it."""

    weak: StorageWeakRef
    fixed: torch.UntypedStorage | None = None

    def keep_if_alive(self) -> None:
        self.fixed = revive(self.weak)


@dataclass(frozen=True)
class View:
    block: Block
    layout: Layout


@dataclass(frozen=True)
class Record:
    """A dataclass argument."""

    kind: type
    fields: dict[str, Any]


@dataclass(eq=False)
class Call:
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    results: list[tuple[int | None, View]] = field(default_factory=list)  # new memory, by place in the result


def compile_calls(calls: list[Call]) -> Callable[[], None]:
    writer = _Writer()
    for call in calls:
        writer.add(call)
    return writer.finish()


class _Writer:
    """Every operand is a name: a global for what is the same in all replays, a local for the rest."""

    def __init__(self) -> None:
        self._constants: dict[str, Any] = {}
        self._lines: list[str] = []
        self._last_use: dict[str, int] = {}  # of each local, as a line number
        self._views: dict[View, str] = {}
        self._origins: dict[Block, View] = {}  # each intermediate block, as its call returned it
        self._derived: dict[tuple[Any, ...], str] = {}

    def add(self, call: Call) -> None:
        args = [self._operand(value) for value in call.args]
        result = self._emit(call.function, args, {name: self._operand(value) for name, value in call.kwargs.items()})
        for at, view in call.results:
            name = result if at is None else self._assign(f"{result}[{at}]", [result])
            if view.block.fixed is None:
                self._origins.setdefault(view.block, view)
                self._views[view] = name
            else:
                self._emit(Tensor.copy_, [self._constant(view.layout.over(view.block.fixed)), name], {})

    def finish(self) -> Callable[[], None]:
        for name, line in self._last_use.items():
            self._lines[line] += f"; del {name}"
        source = "\n    ".join(["def replay():", *self._lines, "return"])
        exec(compile(source, "<cpu graph>", "exec"), self._constants)
        return self._constants.pop("replay")  # Left in its own globals, it would take a collection to free.

    def _operand(self, value: Any) -> str:
        if isinstance(value, View):
            if value not in self._views:
                self._views[value] = self._view(value)
            return self._views[value]
        if isinstance(value, Record):
            return self._derive(_record, value.kind, tuple(value.fields), items=value.fields.values())
        if type(value) in (list, tuple):
            return self._derive(_sequence, type(value), items=value)
        return self._constant(value)

    def _view(self, view: View) -> str:
        layout = view.layout
        if view.block.fixed is not None:
            return self._constant(layout.over(view.block.fixed))
        origin = self._origins[view.block]
        if layout.dtype == origin.layout.dtype and not (layout.conjugated or layout.negated):
            geometry = map(self._constant, (layout.shape, layout.stride, layout.offset))
            return self._emit(Tensor.as_strided, [self._views[origin], *geometry], {})
        return self._emit(_reinterpret, [self._views[origin], self._constant(layout)], {})

    def _derive(self, build: Callable[..., Any], *how: Any, items: Any) -> str:
        """A container of `items`: built now if they are all constant, else once in each replay."""
        names = [self._operand(item) for item in items]
        key = (*how, *names)
        if key not in self._derived:
            if all(name in self._constants for name in names):
                self._derived[key] = self._constant(build(*how, *(self._constants[name] for name in names)))
            else:
                self._derived[key] = self._emit(build, [*map(self._constant, how), *names], {})
        return self._derived[key]

    def _constant(self, value: Any) -> str:
        name = f"c{id(value)}"
        self._constants[name] = value
        return name

    def _emit(self, function: Callable[..., Any], args: list[str], kwargs: dict[str, str]) -> str:
        listed = ", ".join([*args, *(f"{keyword}={name}" for keyword, name in kwargs.items())])
        return self._assign(f"{self._constant(function)}({listed})", [*args, *kwargs.values()])

    def _assign(self, expression: str, operands: list[str]) -> str:
        line = len(self._lines)
        self._lines.append(f"v{line} = {expression}")
        self._last_use.update({name: line for name in (*operands, f"v{line}") if name not in self._constants})
        return f"v{line}"


def _sequence(kind: type, *items: Any) -> Any:
    return kind(items)


def _record(kind: type, names: tuple[str, ...], *values: Any) -> Any:
    record: Any = object.__new__(kind)  # The fields are already as __init__ left them.
    for name, value in zip(names, values, strict=True):
        object.__setattr__(record, name, value)
    return record


def _reinterpret(x: Tensor, layout: Layout) -> Tensor:
    return layout.over(x.untyped_storage())
