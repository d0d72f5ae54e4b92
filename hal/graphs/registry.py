"""The one store of an engine's graphs, their parameters and their static buffers."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from hal.backend import Backend
from hal.errors import HalError
from hal.graphs.buffers import BufferSpec, StaticBuffer
from hal.graphs.capture import Graph
from hal.graphs.params import GraphParams, GraphType
from hal.ops.negotiation import FallbackOps
from hal.ops.reference import Ops

Key = tuple[Hashable, int, int]  # type, requests, tokens per request
Step = Callable[[int, int], None]


class GraphRegistry:
    """Finds a graph by (type, requests, tokens per request). A type is any hashable value.

    Recordings are also cut at `eager_ops`. `ops` are what the steps call, if they came from `Backend.negotiate_ops`.
    """

    def __init__(self, backend: Backend, eager_ops: Iterable[str] = (), *, ops: Ops | None = None) -> None:
        self._backend = backend
        self._kernels = ops.base if isinstance(ops, FallbackOps) else ops
        self._eager_ops = frozenset(eager_ops)
        self._steps: dict[Hashable, Step] = {}
        self._graphs: dict[Key, Graph[None] | None] = {}  # None until captured
        self.buffers: dict[str, StaticBuffer] = {}
        self.captures = self.replays = 0

    def buffer(self, name: str, shape: tuple[int, ...], dtype: torch.dtype, **traits: Any) -> StaticBuffer:
        """The one buffer called `name`, made on first use. `traits` are the optional fields of `BufferSpec`."""
        spec, backend = BufferSpec(name, tuple(shape), dtype, **traits), self._backend
        if name not in self.buffers:
            self.buffers[name] = StaticBuffer(spec, backend.device, backend.pin, backend.capabilities.poison)
        elif self.buffers[name].spec != spec:
            raise HalError(f"Buffer {name!r} already exists as {self.buffers[name].spec}, not {spec}.")
        return self.buffers[name]

    def register(self, graph_type: Hashable, step: Step, shapes: Iterable[tuple[int, int]]) -> None:
        """Give `step(requests, tokens_per_request)` a graph at each of `shapes`.

        A step returns nothing: graphs share a pool, so what it hands on goes through a static buffer.
        """
        if _label(graph_type) in map(_label, self._steps):
            raise HalError(f"Graph type {_label(graph_type)!r} is already registered.")
        self._steps[graph_type] = step
        self._graphs.update({(graph_type, *shape): None for shape in shapes})

    def uncaptured(self) -> list[Key]:
        """The graphs still to capture, largest first, so that smaller ones fit in the pool that it leaves."""
        keys = [key for key, graph in self._graphs.items() if graph is None]
        return sorted(keys, key=lambda key: -key[1] * key[2])

    def capture(self, graph_type: Hashable, requests: int, tokens_per_request: int) -> Graph[None]:
        """The graph of a registered shape, captured now if need be, on padding alone so that it leaves no trace."""
        key = graph_type, requests, tokens_per_request
        if key not in self._graphs:
            raise HalError(f"No {_label(graph_type)} graph is registered for {requests} x {tokens_per_request} tokens.")
        graph = self._graphs[key]
        if graph is None:
            step = partial(self._steps[graph_type], requests, tokens_per_request)
            with self._padding_only(), self._kernels_on_backend():
                graph = self._graphs[key] = self._backend.capture(step, GraphParams(*key), self._eager_ops)
            self.captures += 1
        return graph

    def run(self, graph_type: Hashable, requests: int, tokens_per_request: int, real: int | None = None) -> bool:
        """Replay the graph of this shape and return True, or run the step eagerly if it has none.

        `real` says how many of the requests are not padding.
        """
        if graph_type not in self._steps:
            raise HalError(f"Graph type {_label(graph_type)!r} is not registered.")
        graphed = (graph_type, requests, tokens_per_request) in self._graphs
        if graphed:
            self.capture(graph_type, requests, tokens_per_request).replay()
            self.replays += 1
        else:
            self._steps[graph_type](requests, tokens_per_request)
        real = requests if real is None else real
        for buffer in self.buffers.values():
            if buffer.spec.output:
                buffer.poison_from(real * tokens_per_request if buffer.spec.per_token else real)
        return graphed

    def params(self, graph_type: Hashable) -> list[GraphParams]:
        """The parameters of each captured graph of this type."""
        return [graph.params for key, graph in self._graphs.items() if graph and key[0] == graph_type]

    def counts(self) -> dict[Any, int]:
        """Captured graphs, by type. A `GraphType` appears as its value, such as "target"."""
        return {_label(graph_type): len(self.params(graph_type)) for graph_type in self._steps}

    @property
    def static_buffer_bytes(self) -> int:
        return sum(buffer.tensor.nbytes for buffer in self.buffers.values())

    def close(self) -> None:
        for graph in self._graphs.values():
            if graph:
                graph.close()
        self._graphs.clear()
        self._steps.clear()
        self.buffers.clear()

    @contextmanager
    def _kernels_on_backend(self) -> Iterator[None]:
        """A capture intercepts `backend.ops`, so meanwhile those are the kernels that the steps call."""
        own = self._backend.ops
        if self._kernels is None or self._kernels is own:
            yield
            return
        self._backend.ops = self._kernels
        try:
            yield
        finally:
            self._backend.ops = own

    @contextmanager
    def _padding_only(self) -> Iterator[None]:
        saved = [(buffer, buffer.tensor.clone()) for buffer in self.buffers.values() if not buffer.spec.output]
        try:
            for buffer, _ in saved:
                buffer.tensor.fill_(buffer.spec.pad)
            yield
        finally:
            for buffer, contents in saved:
                buffer.tensor.copy_(contents)


def _label(graph_type: Hashable) -> Hashable:
    """What a type is called in counts and messages."""
    return graph_type.value if isinstance(graph_type, GraphType) else graph_type
