"""An op's arguments in a form that can be kept and compared, and words for how two of them differ."""

import dataclasses
import enum
from collections.abc import Callable, Iterable
from itertools import zip_longest
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hal.graphs.eager import changed_result
from hal.graphs.forms import Form
from hal.tracing.memory import Layout, is_dense

_EXACT = {int, str, type(None), torch.dtype, torch.device, torch.layout, torch.memory_format}
_REMEDY = "Write new values into the captured tensor with copy_, or capture again."


class Operand(NamedTuple):
    memory: int  # the address of outside memory, or -n for the nth block that the function made
    layout: Layout


def flatten(values: Iterable[Any], memory_of: Callable[[Tensor], int], into: list[Any]) -> list[Any]:
    """Append an `Operand` for each tensor, and for all else something that is equal only for the same value."""
    for value in values:
        if type(value) in _EXACT:
            into.append(value)
        elif is_dense(value):
            into.append(Operand(memory_of(value), Layout.of(value)))
        elif isinstance(value, list | tuple):
            flatten(value, memory_of, into).append(f"a length of {len(value)}")
        elif isinstance(value, int | float | complex | enum.Enum):
            into.append(repr(value))  # As text, NaN equals NaN, and 1, 1.0 and True differ.
        elif isinstance(value, dict):
            flatten(value.items(), memory_of, into)
        elif isinstance(value, torch.Generator):
            into.append(f"generator {value._cdata:#x}")  # type: ignore[attr-defined]
        elif dataclasses.is_dataclass(value) and not isinstance(value, type):
            flatten((getattr(value, field.name) for field in dataclasses.fields(value)), memory_of, into)
        else:
            into.append(type(value))
    return into


def difference(captured: list[Any], current: list[Any]) -> str:
    """What changed first between two unequal results of `flatten`."""
    pairs = zip_longest(captured, current, fillvalue="nothing")
    then, now = next((then, now) for then, now in pairs if then != now)
    if isinstance(then, Form) and isinstance(now, Form):
        return changed_result(then, now)
    if not (isinstance(then, Operand) and isinstance(now, Operand)):
        return (
            f"A Python value baked in at capture has changed from {_words(then)} to {_words(now)}, and a graph keeps "
            "the old one. Pass it in a tensor, or capture a graph for each value."
        )
    if then.memory != now.memory:
        return f"A captured tensor has been replaced by another, and a graph keeps using the old one. {_REMEDY}"
    return (
        f"A captured tensor has been resized, or is sliced by a Python value that has changed: it was {_words(then)}, "
        f"and is now {_words(now)}. {_REMEDY}"
    )


def _words(item: Any) -> str:
    if not isinstance(item, Operand):
        return f"{item!s:.80}"
    layout = item.layout
    return f"a {layout.dtype} tensor of shape {tuple(layout.shape)}, strides {layout.stride} and offset {layout.offset}"
