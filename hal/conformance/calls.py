"""Op calls in words, so that a failure can be told to someone who does not have the device."""

import dataclasses
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from hal.conformance.rig import dtype_name
from hal.ops.features import OPS, present
from hal.ops.reference import Ops

_PARAMETERS = {op: list(inspect.signature(getattr(Ops, op)).parameters)[1:] for op in OPS}


def call_text(op: str, args: Sequence[object], kwargs: Mapping[str, object]) -> str:
    """As in `swiglu(x=float32[19, 74])`. It reads no tensor's values, so it is safe inside a capture."""
    return _with_fields(op, {**dict(zip(_PARAMETERS[op], args, strict=False)), **kwargs})


def _with_fields(name: str, fields: Mapping[str, object]) -> str:
    return f"{name}({', '.join(f'{field}={_text(value)}' for field, value in fields.items())})"


def _text(value: object) -> str:
    if isinstance(value, Tensor):
        strided = value.layout == torch.strided and not value.is_contiguous()
        return f"{dtype_name(value.dtype)}{list(value.shape)}" + (f" strides {value.stride()}" if strided else "")
    if isinstance(value, tuple):
        return f"({', '.join(map(_text, value))})"
    if dataclasses.is_dataclass(value):
        fields = [(field, getattr(value, field.name, None)) for field in dataclasses.fields(value)]
        used = {field.name: each for field, each in fields if each is not field.default or not field.kw_only}
        return _with_fields(type(value).__name__, used)  # A feature's field is named only where it is set.
    return str(value) if isinstance(value, int | float | torch.dtype | torch.device | None) else type(value).__name__


class Watcher:
    """Tells `began` of each op call that no other op made, and `returned` if that call returns."""

    def __init__(self, began: Callable[[str], None], returned: Callable[[], None]) -> None:
        self._began, self._returned = began, returned
        self._inside = False

    @contextmanager
    def watching(self, ops: Ops) -> Iterator[None]:
        """Unlike `intercept`, it covers the ops of load time too, and leaves the ops' features as they are."""
        own = {name: op for name, op in vars(ops).items() if name in OPS}
        for name in present(ops, OPS):
            op = getattr(ops, name)
            watched = vars(ops)[name] = partial(self._call, name, op)
            # By these two, `hal.ops.features` tells whether an op is overridden and what it declares.
            vars(watched).update(__func__=getattr(op, "__func__", op), __self__=getattr(op, "__self__", None))
        try:
            yield
        finally:
            for name in OPS:
                vars(ops).pop(name, None)
            vars(ops).update(own)

    def _call(self, name: str, op: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._inside:
            return op(*args, **kwargs)
        self._began(call_text(name, args, kwargs))
        self._inside = True
        try:
            result = op(*args, **kwargs)
        finally:
            self._inside = False
        self._returned()
        return result
