"""A one-layer decoder run two ways: through a registry's graphs with padding, and eagerly without."""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from hal.conformance.dense import random_norm
from hal.conformance.paged import LONGEST, random_rotary
from hal.conformance.rig import Rig, require
from hal.graphs.params import GraphType
from hal.graphs.registry import GraphRegistry
from hal.ops.types import Batch, KVCache, Linear

HIDDEN = 64
REQUESTS, TOKENS = 4, 24  # a decoder has room for at least this many in one step
PASSES = {GraphType.TARGET: 1, GraphType.DRAFT: 3, GraphType.PREFILL: 1}

Shapes = Mapping[GraphType, Sequence[tuple[int, int]]]


class Step(NamedTuple):
    graph_type: GraphType
    width: int
    lengths: Mapping[int, int]  # by request, counting the tokens of the first pass


class _Inputs(NamedTuple):
    x: Tensor
    rotary: Tensor
    table: Tensor
    starts: Tensor  # tokens before this step
    mirror: Tensor


class Decoder:
    """Live requests whose blocks are all in use, so that a stray write or a wrong length shows."""

    def __init__(
        self, rig: Rig, shapes: Shapes, eager_ops: Iterable[str] = (), mirrored: bool = True, longest: int = LONGEST
    ) -> None:
        self._rig, self._shapes, self._mirrored = rig, shapes, mirrored
        heads, kv_heads, size = shape = rig.ordinary_shape()
        self._head_size = size
        sizes = max(len(each) for each in shapes.values())
        rectangles = [rectangle for each in shapes.values() for rectangle in each]
        requests = max(REQUESTS, *(rows for rows, _ in rectangles))
        tokens = max(TOKENS, *(rows * width for rows, width in rectangles))
        self._block_size = rig.settle(shape, 16, requests, longest, sizes)
        columns = -(-longest // self._block_size)
        self._tables = (rig.shuffled(requests * columns) + 1).view(requests, columns).to(torch.int32)
        pages = (1 + requests * columns, self._block_size, kv_heads, size)
        self._initial = KVCache(rig.randn(*pages), rig.randn(*pages))
        self._cache, self._eager_cache = rig.cache(self._initial), rig.cache(self._initial)
        self._written = torch.zeros(pages[:2], dtype=torch.bool)

        fused = (heads + 2 * kv_heads) * size
        qkv = Linear(rig.randn(fused, HIDDEN, scale=HIDDEN**-0.5), norm=random_norm(rig, HIDDEN))
        self._qkv = rig.ops.pack(rig.put(qkv))
        self._out = rig.ops.pack(rig.put(Linear(rig.randn(HIDDEN, heads * size, scale=1 / 8))))

        self.registry = registry = GraphRegistry(rig.backend, eager_ops)
        rig.cleanup.callback(registry.close)
        self._buffers = [
            registry.buffer("x", (tokens, HIDDEN), rig.dtype, per_token=True),
            registry.buffer("rotary", (tokens, size), torch.float32, per_token=True),
            registry.buffer("table", (requests, columns), torch.int32),
            registry.buffer("starts", (requests,), torch.int32),
            registry.buffer("mirror", (requests,), torch.int32, host=True),
        ]
        self._results = {
            graph_type: registry.buffer(graph_type.value, (tokens, HIDDEN), rig.dtype, per_token=True, output=True)
            for graph_type in shapes
        }
        for graph_type, graph_shapes in shapes.items():
            registry.register(graph_type, partial(self._graph_step, graph_type), graph_shapes)

    def capture_all(self) -> None:
        for key in self.registry.uncaptured():
            self.registry.capture(*key)

    def check(self, *steps: Step) -> None:
        """Replay `steps` with no wait between them, then compare results and cache with eager runs."""
        rig = self._rig
        inputs = [self._inputs(step) for step in steps]
        replayed = [self._replay(step, given) for step, given in zip(steps, inputs, strict=True)]
        for step, given, actual in zip(steps, inputs, replayed, strict=True):
            eager = _Inputs(*rig.put(given[:-1]), given.mirror)
            expected = self._forward(step.graph_type, step.width, eager, graphed=False)
            what = f"The {step.graph_type.value} graph's replay at lengths {list(step.lengths.values())}"
            rig.close_to(what, actual, expected)
        self.check_cache("Replay")
        self._restore_caches()

    def check_cache(self, culprit: str) -> None:
        """Outside scratch, the cache must hold the real rows' writes and nothing else new."""
        rig = self._rig
        cache, eager = rig.get((self._cache, self._eager_cache))
        spared = ~self._written
        spared[0] = False
        for name, pages in (("keys", cache.keys), ("values", cache.values)):
            what = f"{culprit} reached live state: the cache of {name}"
            rig.same(what, pages[spared], getattr(self._initial, name)[spared])
            what = f"The cache of {name} that replays wrote"
            rig.close_to(what, pages[self._written], getattr(eager, name)[self._written])

    def _restore_caches(self) -> None:
        """Otherwise a stale row would write again what is already there, and go unseen."""
        initial = self._rig.put(self._initial)
        for cache in (self._cache, self._eager_cache):
            cache.keys.copy_(initial.keys)
            cache.values.copy_(initial.values)
        self._written.zero_()

    def _inputs(self, step: Step) -> _Inputs:
        rig, tokens = self._rig, len(step.lengths) * step.width
        table = self._tables[list(step.lengths)]
        starts = torch.tensor(list(step.lengths.values()), dtype=torch.int32) - step.width
        self._written.view(-1)[self._slots(table, starts, PASSES[step.graph_type] * step.width)] = True
        x = rig.randn(tokens, HIDDEN, scale=0.1)  # small, so that the residual does not hide the attention
        return _Inputs(x, random_rotary(rig, tokens, self._head_size), table, starts, starts.clone())

    def _replay(self, step: Step, inputs: _Inputs) -> Tensor:
        real, shapes = len(step.lengths), self._shapes[step.graph_type]
        padded = min(requests for requests, width in shapes if requests >= real and width == step.width)
        for buffer, values in zip(self._buffers, inputs, strict=True):
            buffer.write(values, padded * step.width if buffer.spec.per_token else padded)
        require(self.registry.run(step.graph_type, padded, step.width, real), "The step ran without a graph.")
        return self._results[step.graph_type].view(real * step.width).clone()

    def _graph_step(self, graph_type: GraphType, requests: int, width: int) -> None:
        views = (buffer.view(requests * width if buffer.spec.per_token else requests) for buffer in self._buffers)
        result = self._forward(graph_type, width, _Inputs(*views), graphed=True)
        self._results[graph_type].view(requests * width).copy_(result)

    def _forward(self, graph_type: GraphType, width: int, inputs: _Inputs, graphed: bool) -> Tensor:
        ops, x = self._rig.ops, inputs.x
        cache = self._cache if graphed else self._eager_cache
        for done in range(0, PASSES[graph_type] * width, width):
            slots = self._slots(inputs.table, inputs.starts + done, width)
            seen = done + width
            # Eager runs need no offset, so a backend that mishandles it is not wrong both ways alike.
            mirror, offset = (inputs.mirror, seen) if graphed else (inputs.mirror + seen, 0)
            batch = Batch(width, inputs.table, inputs.starts + seen, slots, mirror if self._mirrored else None, offset)
            queries = ops.rope_cache(ops.linear(x, self._qkv), inputs.rotary, cache, batch)
            x = ops.linear(ops.attention(queries, cache, batch, self._head_size**-0.5), self._out, x)
        return x

    def _slots(self, table: Tensor, starts: Tensor, width: int) -> Tensor:
        index = starts[:, None] + torch.arange(width, device=starts.device)
        return (table.gather(1, index // self._block_size) * self._block_size + index % self._block_size).flatten()
