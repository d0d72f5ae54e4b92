"""Counting a step's launches, and estimating the bytes that they move, for a model of any size."""

from collections import defaultdict
from contextlib import contextmanager
from dataclasses import dataclass
from unittest import mock

import torch

import hal
from hal.ops.reference import intercept
from specdec import LLM
from specdec.models.layers.layer import Layer
from specdec.worker.packing import Layout
from tests.support.engine import step_of
from tests.support.npu import emulated
from tests.support.npu.kernels import attention, delta
from tests.support.npu.memory import span

WORKSPACE = 170 * 10**6  # of the attention kernel, on the 24 cores of an A2
CONTEXT = 1024  # keys that each request is taken to have


@dataclass
class Cost:
    calls: int = 0
    launches: int = 0
    bytes: int = 0


@contextmanager
def dry_engine(model, memory=64 * 2**30, drops_nan=False, **options):
    """An engine with dummy weights on a device that computes nothing but the backend's trials."""
    with emulated(memory=memory, workspace=WORKSPACE, drops_nan=drops_nan) as npu:
        backend = hal.load_backend("ascend")
        once = backend.ops._trials._once

        def computed(*arguments):
            with mock.patch.object(npu, "dry", False):
                return once(*arguments)

        backend.ops._trials._once, npu.dry = computed, True
        with LLM(model, backend=backend, load_format="dummy", **options) as llm:
            yield npu, llm


def step_costs(npu, llm, requests, depth, promise):
    """For the whole "step", each kind of layer, and the ops that are no layer's. A layer is named by its two halves."""
    step, costs, parts = step_of(llm), defaultdict(Cost), []

    def counted(name, run, *args, **kwargs):
        costs[name].calls += 1
        parts.append(name)
        try:
            return run(*args, **kwargs)
        finally:
            parts.pop()

    def count(launch):
        for name in parts:
            costs[name].launches += 1
            costs[name].bytes += _bytes(launch)

    def layer(self, *args):
        counted(f"{type(self.mixer).__name__} + {type(self.mlp).__name__}", call, self, *args)

    def run():
        if depth:
            step.draft(requests, 1 + depth, promise)
        step.run(Layout(requests, 1 + depth), promise)

    call, sampler = Layer.__call__, lambda *args, **kwargs: counted("sample", *args, **kwargs)
    with (
        mock.patch.object(npu, "on_launch", count),
        mock.patch.object(Layer, "__call__", layer),
        intercept(step._ops, ["sample"], sampler),
    ):
        counted("step", run)
    return dict(costs)


def _bytes(launch):
    """Each operand counts once, except that a table counts only for the part that is looked up."""
    tensors, name = launch.tensors, launch.name
    sizes = [min(x.numel(), span(x.shape, x.stride())) * x.dtype.itemsize for x in tensors]
    if name.startswith(("aten.index", "aten.gather")):
        sizes[0] = min(sizes[0], max(sizes[1:]))
    elif name == "npu_scatter_pa_kv_cache":
        sizes[2:4] = sizes[:2]
    elif name == "npu_grouped_matmul":
        for at in (1, 4) if len(sizes) > 4 else (1,):  # the weights, and their scales or biases
            sizes[at] = sizes[at] * min(len(tensors[0]), len(tensors[1])) // len(tensors[1])
    elif name == delta.RECURRENT:
        sizes[-2] = 2 * len(tensors[0]) * tensors[-2][0].nbytes
    elif name in attention.CHECKS:
        pages = {x.data_ptr(): x for x in tensors if x.shape[:2] == tensors[1].shape[:2]}
        table = next(x for x in tensors if x.dtype == torch.int32)
        return 2 * sizes[0] + sum(len(table) * CONTEXT * x[0, 0].nbytes for x in pages.values())
    return sum(sizes)
