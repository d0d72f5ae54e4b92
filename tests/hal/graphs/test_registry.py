import pytest
import torch

import hal
from hal import GraphType

BACKENDS = {
    "recorded": lambda: hal.load_backend("cpu"),
    "sanitized": lambda: hal.load_backend("cpu", sanitize=True),
    "no graphs": hal.Backend,
}


class Counter:
    """Two graph types over shared buffers. Each adds to its requests' slots; padding is slot 0."""

    def __init__(self, backend):
        self.registry = hal.GraphRegistry(backend)
        self.slots = self.registry.buffer("slots", (4,), torch.int64)
        self.out = self.registry.buffer("out", (4,), torch.float32, output=True)
        self.state = torch.zeros(5)
        self.registry.register(GraphType.TARGET, self.step, [(2, 3), (4, 3)])
        self.registry.register(GraphType.DRAFT, self.step, [(4, 1)])

    def step(self, requests, width):
        slots = self.slots.view(requests)
        self.state[slots] += width
        self.out.view(requests).copy_(self.state[slots])

    def run(self, graph_type, slots, requests, width):
        self.slots.write(slots, requests)
        graphed = self.registry.run(graph_type, requests, width, real=len(slots))
        return graphed, self.out.view(len(slots)).tolist()


@pytest.fixture(params=BACKENDS)
def counter(request):
    return Counter(BACKENDS[request.param]())


def test_types_and_sizes_interleave_and_late_capture_leaves_no_trace(counter):
    assert counter.run(GraphType.TARGET, [1, 2, 3], 4, 3) == (True, [3, 3, 3])
    assert counter.run(GraphType.DRAFT, [2], 4, 1) == (True, [4])
    assert counter.run(GraphType.TARGET, [4, 2], 2, 3) == (True, [3, 7])
    assert counter.run(GraphType.TARGET, [1], 4, 3) == (True, [6])
    assert counter.state[1:].tolist() == [6, 7, 3, 3]
    assert (counter.registry.counts(), counter.registry.replays) == ({"target": 2, "draft": 1}, 4)


def test_a_shape_without_a_graph_runs_eagerly(counter):
    assert counter.run(GraphType.TARGET, [1, 2, 3], 3, 3) == (False, [3, 3, 3])
    assert (counter.registry.counts(), counter.registry.replays) == ({"target": 0, "draft": 0}, 0)


def test_graphs_are_captured_largest_first_and_once(counter):
    registry = counter.registry
    keys = registry.uncaptured()
    assert keys == [(GraphType.TARGET, 4, 3), (GraphType.TARGET, 2, 3), (GraphType.DRAFT, 4, 1)]
    graphs = [registry.capture(*key) for key in keys]
    assert registry.uncaptured() == []
    assert [registry.capture(*key) for key in keys] == graphs


def test_each_graph_has_its_own_params_until_closed(counter):
    registry = counter.registry
    graphs = [registry.capture(*key) for key in registry.uncaptured()]
    (draft,) = registry.params(GraphType.DRAFT)
    assert (draft.graph_type, draft.requests, draft.tokens_per_request) == (GraphType.DRAFT, 4, 1)
    draft.record(list).append("handle")
    assert [graph.params.record(list) for graph in graphs] == [[], [], ["handle"]]
    registry.close()
    assert (draft.record(list), registry.counts(), registry.static_buffer_bytes) == ([], {}, 0)
    with pytest.raises(hal.CaptureError, match="closed"):
        graphs[0].replay()


def test_misuse(counter):
    with pytest.raises(hal.HalError, match="'draft' is already registered"):
        counter.registry.register(GraphType.DRAFT, counter.step, [])
    with pytest.raises(hal.HalError, match="'prefill' is not registered"):
        counter.registry.run(GraphType.PREFILL, 1, 1)
    with pytest.raises(hal.HalError, match="No target graph is registered for 3 x 3"):
        counter.registry.capture(GraphType.TARGET, 3, 3)


def test_a_failed_capture_restores_the_inputs():
    counter = Counter(hal.load_backend("cpu"))
    counter.registry.register(GraphType.PREFILL, lambda *shape: counter.slots.tensor.tolist(), [(1, 1)])
    with pytest.raises(hal.CaptureError, match="host read"):
        counter.run(GraphType.PREFILL, [3], 1, 1)
    assert counter.slots.view(1).tolist() == [3]
    assert counter.registry.counts()["prefill"] == 0


def test_padded_rows_of_outputs_are_poisoned():
    counter = Counter(hal.load_backend("cpu", sanitize=True))
    tokens = counter.registry.buffer("tokens", (12,), torch.float32, output=True, per_token=True)
    counter.run(GraphType.TARGET, [1], 2, 3)
    assert counter.out.tensor.isnan().tolist() == [False, True, True, True]
    assert tokens.tensor.isnan().tolist() == [False] * 3 + [True] * 9


@pytest.mark.parametrize("make", [lambda: "encoder", lambda: ("decoder", frozenset({3})), lambda: 0, lambda: None])
def test_any_hashable_value_is_a_graph_type(counter, make):
    registry = counter.registry
    registry.register(make(), counter.step, [(2, 5)])
    assert counter.run(make(), [1], 2, 5) == (True, [5])
    assert registry.counts() == {"target": 0, "draft": 0, make(): 1}
    assert [params.graph_type for params in registry.params(make())] == [make()]
    with pytest.raises(hal.HalError, match="already registered"):
        registry.register(make(), counter.step, [])
    with pytest.raises(hal.HalError, match="graph is registered for 3 x 3"):
        registry.capture(make(), 3, 3)


def test_two_types_cannot_share_a_count(counter):
    with pytest.raises(hal.HalError, match="'target' is already registered"):
        counter.registry.register("target", counter.step, [])
