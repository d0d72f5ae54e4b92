"""Splitting nested arguments or results into tensors, whose contents may change, and a form, which a graph fixes."""

import dataclasses
import enum
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import TreeSpec, tree_flatten, tree_unflatten

from hal.errors import CaptureError

_CONSTANTS = (type(None), int, float, complex, str, bytes, enum.Enum, torch.dtype, torch.device, torch.Size)


class _Slot(NamedTuple):
    """A tensor's place in a form."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    def __str__(self) -> str:
        return f"a {self.dtype} tensor of shape {self.shape} on {self.device}"


@dataclass(frozen=True)
class _Constant:
    key: object  # a number's is its text, so that NaN equals NaN, and 1, 1.0 and True differ
    value: object = field(compare=False)

    def __str__(self) -> str:
        return f"{self.value!r:.80}"


class _Record(NamedTuple):
    """A dataclass instance."""

    kind: type
    fields: "Form"

    def __str__(self) -> str:
        return f"a {self.kind.__name__} of ({', '.join(map(str, self.fields.leaves))})"


@dataclass(frozen=True)
class Form:
    """All of a value but its tensors' contents: the nesting, the Python values and each shape, dtype and device."""

    nesting: TreeSpec
    leaves: tuple[_Slot | _Constant | _Record, ...]

    def fill(self, tensors: Iterable[Tensor]) -> Any:
        """The value again, around `tensors`."""
        remaining = iter(tensors)
        return tree_unflatten([_filled(leaf, remaining) for leaf in self.leaves], self.nesting)

    def change_to(self, other: "Form") -> str:
        """Words for the first difference from an unequal form."""
        if self.nesting != other.nesting:
            return "the number, keys or nesting of the values changed"
        then, now = next(pair for pair in zip(self.leaves, other.leaves, strict=True) if pair[0] != pair[1])
        return f"{then} became {now}"


def split(value: Any, what: str, any_rows: bool = False) -> tuple[Form, list[Tensor]]:
    """`value`'s form and tensors. With `any_rows`, the form has -1 for each dimension 0. Errors call it `what`."""
    items, nesting = tree_flatten(value, is_leaf=lambda item: isinstance(item, torch.Size))
    leaves: list[_Slot | _Constant | _Record] = []
    tensors = []
    for item in items:
        if isinstance(item, Tensor):
            shape = tuple(item.shape)
            leaves.append(_Slot((-1, *shape[1:]) if any_rows and shape else shape, item.dtype, item.device))
            tensors.append(item)
        elif dataclasses.is_dataclass(item) and not isinstance(item, type):
            fields = {each.name: getattr(item, each.name) for each in dataclasses.fields(item)}
            form, inner = split(fields, what, any_rows)
            leaves.append(_Record(type(item), form))
            tensors += inner
        elif isinstance(item, _CONSTANTS) or callable(item):
            leaves.append(_Constant(repr(item) if isinstance(item, int | float | complex) else item, item))
        else:
            raise CaptureError(
                f"There is a {type(item).__name__} in {what}, and a graph cannot tell when its contents change. "
                "Use tensors, numbers and strings, in tuples, lists, dicts or dataclasses."
            )
    return Form(nesting, tuple(leaves)), tensors


def _filled(leaf: _Slot | _Constant | _Record, tensors: Iterator[Tensor]) -> Any:
    if isinstance(leaf, _Slot):
        return next(tensors)
    if isinstance(leaf, _Constant):
        return leaf.value
    record: Any = object.__new__(leaf.kind)  # The fields are already as __init__ left them.
    for name, value in leaf.fields.fill(tensors).items():
        object.__setattr__(record, name, value)
    return record
