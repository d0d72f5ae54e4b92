"""Counting the memory that a built model's weights take."""

from collections.abc import Iterator

from torch import Tensor

import hal
from specdec.models.architecture import Architecture
from specdec.models.context import BuildContext
from specdec.models.layers.rotary import Rotary
from specdec.models.sharding import Group

_NO_WEIGHTS = (Architecture, BuildContext, Group, Rotary, hal.Ops, type)


def held_bytes(*owners: object) -> int:
    """Of every tensor that they refer to, with shared storage counted once. Call it before caches are allocated."""
    storages = (tensor.untyped_storage() for tensor in _tensors(owners, set()))
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def _tensors(owner: object, seen: set[int]) -> Iterator[Tensor]:
    if isinstance(owner, Tensor):
        yield owner
    elif id(owner) not in seen and not isinstance(owner, _NO_WEIGHTS):
        seen.add(id(owner))
        named = owner if isinstance(owner, dict) else getattr(owner, "__dict__", {})
        for member in owner if isinstance(owner, list | tuple) else named.values():
            yield from _tensors(member, seen)
