"""Cases for graphs of a user's own program: `hal.eager` and `hal.graphed`."""

from contextlib import closing

import torch
from torch import Tensor

from hal.conformance.case import Case
from hal.conformance.graphs import require_graphs
from hal.conformance.rig import Rig
from hal.graphs.eager import eager
from hal.graphs.graphed import graphed


def eager_function(rig: Rig) -> None:
    """It reads what the piece before it wrote, and a tensor from that piece outlives it."""
    require_graphs(rig)
    x = rig.put(torch.zeros(6, dtype=torch.int64))
    plus_peak = eager(lambda y: y + max(y.tolist()))

    def fn() -> Tensor:
        doubled = x * 2
        return plus_peak(x + 1) + doubled

    graph = rig.cleanup.enter_context(closing(rig.backend.capture(fn)))
    for _ in range(2):
        values = rig.randint(100, 6)
        x.copy_(rig.put(values))
        rig.same("The replay around a hal.eager function", graph.replay(), 3 * values + values.max() + 2)


def graphed_function(rig: Rig) -> None:
    """Graphs are captured between replays, with no wait, and each call's result is read only at the end."""
    require_graphs(rig)

    def fn(x: Tensor) -> Tensor:
        return x * 2 + x[:, :1]

    fast = rig.cleanup.enter_context(graphed(fn, rig.backend, sizes=(2, 4)))
    inputs = [rig.randint(100, rows, 3) for rows in (4, 1, 3, 4, 2, 3)]
    results = [fast(x) for x in rig.put(tuple(inputs))]
    for x, result in zip(inputs, results, strict=True):
        rig.same(f"A hal.graphed function's result for {len(x)} rows", result, fn(x))


CASES = [Case("graphs/programs/eager", eager_function), Case("graphs/programs/graphed", graphed_function)]
