"""Joining a recording's consecutive kernel launches, so that a model's layers replay as one native call.

The weights sweep Python out of the caches, so each line of it between two kernels would cost several times its usual.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hal import HalError
from hal_cpu.kernels import jobs
from hal_cpu.kernels.launch import Launch
from hal_cpu.kernels.scalars import LINE
from hal_cpu.program import Block, Call, Record, View

EMPTY = torch.ops.aten.empty.memory_format.op


def chain_launches(calls: Sequence[Call]) -> list[Call]:
    """`calls`, with a `Chain` for each run of `Launch.run` calls and the allocations among them."""
    last_use = {view.block: call for call in calls for view in _views([call.args, list(call.kwargs.values())])}
    joined: list[Call] = []
    for chained, group in groupby(calls, lambda call: call.function in (Launch.run, EMPTY)):
        run = list(group)
        joined += _joined(run, last_use) if chained else run
    return joined


class Chain:
    """Launches in order. What only they use lives in one arena, reused along the chain and freed after each replay."""

    def __init__(self, calls: Sequence[Call], private: dict[Block, int]) -> None:
        """`private` has the size of each block for the arena."""
        self._launches: list[Launch] = [call.args[0] for call in calls]
        self._work = max(launch.work for launch in self._launches)
        self._scratch = max(launch.scratch for launch in self._launches)
        self._table = jobs.table([launch.job for launch in self._launches])
        offsets, self._arena = _arrange([call.args[1] for call in calls], private)

        # The table holds offsets. A replay adds the address of the arena, of an input, or of fixed memory.
        shared = {view.block: view for call in calls for view in call.args[1] if view.block not in private}
        self.inputs = [view for block, view in shared.items() if block.fixed is None]
        fixed = {block: block.fixed for block in shared if block.fixed is not None}
        self._fixed = list(fixed.values())
        base = {block: at for at, block in enumerate([*(view.block for view in self.inputs), *fixed], 1)}
        places, bases, start = [], [], jobs.HEADER
        for launch, views in (call.args for call in calls):
            for at, view in zip(launch.places, views, strict=True):
                self._table[start + at] = offsets.get(view.block, 0) + view.layout.offset * view.layout.dtype.itemsize
                places.append(start + at)
                bases.append(base.get(view.block, 0))
            start += len(launch.job)
        self._places, self._bases = np.array(places, np.intp), np.array(bases, np.intp)

    def __call__(self, *inputs: Tensor) -> None:
        storages = [torch.UntypedStorage(self._arena), *map(Tensor.untyped_storage, inputs), *self._fixed]
        addresses = np.fromiter(map(torch.UntypedStorage.data_ptr, storages), np.int64, len(storages))
        table = self._table.copy()
        table[self._places] += addresses[self._bases]
        if (failed := jobs.run(table, jobs.threads_for(self._work), self._scratch)) is not None:
            raise HalError(f"{self._launches[failed].fault}.")


def _joined(calls: list[Call], last_use: dict[Block, Call]) -> list[Call]:
    launches, allocations, private = [call for call in calls if call.function is Launch.run], [], {}
    within = set(launches)
    for call in calls:
        for _, view in call.results:
            if view.block.fixed is not None:
                continue
            if last_use.get(view.block) in within:
                private[view.block] = math.prod(view.layout.shape) * view.layout.dtype.itemsize
            else:
                allocations.append(call)
    if not launches:
        return allocations
    chain = Chain(launches, private)
    return [*allocations, Call(chain, tuple(chain.inputs), {})]


def _arrange(uses: Sequence[Sequence[View]], sizes: dict[Block, int]) -> tuple[dict[Block, int], int]:
    """Each block's offset in the arena, and the arena's size. Layers repeat, so a space is reused by its own size."""
    last = {view.block: at for at, views in enumerate(uses) for view in views}
    offsets: dict[Block, int] = {}
    free, total = defaultdict[int, list[int]](list), 0
    for at, views in enumerate(uses):
        blocks = list(dict.fromkeys(view.block for view in views if view.block in sizes))
        for block in blocks:
            if block in offsets:
                continue
            if free[sizes[block]]:
                offsets[block] = free[sizes[block]].pop()
            else:
                offsets[block], total = total, total + -(-sizes[block] // LINE) * LINE
        for block in blocks:
            if last[block] == at:
                free[sizes[block]].append(offsets[block])
    return offsets, total


def _views(value: Any) -> Iterator[View]:
    if isinstance(value, View):
        yield value
    elif isinstance(value, Record):
        yield from _views(list(value.fields.values()))
    elif type(value) in (list, tuple):
        for item in value:
            yield from _views(item)
