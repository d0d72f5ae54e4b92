"""What the sanitizer finds at replay. What it shares with plain recordings is in graphs/test_semantics.py."""

import math
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch

import hal


@pytest.fixture
def backend():
    return hal.load_backend("cpu", sanitize=True)


@pytest.fixture(autouse=True, params=[torch.inference_mode, torch.enable_grad])
def grad_mode(request):
    with request.param():
        yield


@contextmanager
def refused(problem, fn, below=0):
    """Expects an error that names the line `below` the first of `fn`."""
    with pytest.raises(hal.CaptureError, match=problem) as caught:
        yield
    assert str(caught.value).startswith(f"{__file__}:{fn.__code__.co_firstlineno + below}: ")


@pytest.mark.parametrize(
    ("fault", "problem"),
    [
        (lambda state: delattr(state, "x"), "dropped"),
        (lambda state: setattr(state, "x", torch.ones(4)), "replaced"),
        (lambda state: vars(state).update(old=state.x, x=torch.ones(4)), "replaced by another"),
        (lambda state: setattr(state.x, "data", torch.ones(4)), "replaced"),
        (lambda state: state.x.resize_(2), r"resized.*\(4,\).*\(2,\)"),
        (lambda state: state.x.resize_(4096).resize_(4), "resized"),
        (lambda state: setattr(state, "x", state.x[1:]), "resized"),
    ],
)
def test_a_captured_tensor_must_stay(backend, fault, problem):
    state = SimpleNamespace(x=torch.ones(4))

    def fn():
        ones = torch.ones(1)
        return state.x + ones

    graph = backend.capture(fn)
    graph.replay()
    fault(state)
    with refused(problem, fn, 2):
        graph.replay()


def test_another_tensor_object_on_the_same_memory_is_fine(backend):
    state = SimpleNamespace(x=torch.ones(4))
    graph = backend.capture(lambda: state.x + 1)
    state.x = state.x.view(4)
    assert graph.replay().tolist() == [2] * 4


def test_state_rebound_by_the_function(backend):
    state = SimpleNamespace(x=torch.ones(4))

    def fn():
        state.x = state.x + 1

    graph = backend.capture(fn)
    with refused("replaced", fn, 1):
        graph.replay()


def test_a_module_with_a_replaced_weight_names_its_caller(backend):
    layer, x = torch.nn.Linear(2, 2), torch.ones(2)

    def fn():
        return layer(x)

    graph = backend.capture(fn)
    layer.weight = torch.nn.Parameter(torch.ones(2, 2))
    with refused("replaced", fn, 1):
        graph.replay()


@pytest.mark.parametrize(
    ("use", "then", "now"),
    [
        (lambda x, value: x * value, 2, 3),
        (lambda x, value: x * value, 0.0, -0.0),
        (lambda x, value: x * value, math.nan, 1.5),
        (lambda x, value: x.long() * value, 1, 1.0),
        (lambda x, value: x[:value], 2, 3),
        (lambda x, value: x.add(x, alpha=value), 2, 3),
        (lambda x, value: x.to(value), torch.float64, torch.int64),
        (lambda x, value: torch.tensor(value), [1, 2], [1, 3]),
        (lambda x, value: torch.cat([x] * value), 2, 3),
        (lambda x, value: x.__setitem__(0, value), 2, 3),
    ],
)
def test_a_baked_in_value_must_stay(backend, use, then, now):
    x, value = torch.ones(4), then
    graph = backend.capture(lambda: use(x, value))
    value = now
    with refused("Python value baked in", use):
        graph.replay()
    value = then
    graph.replay()


def test_a_returned_python_value_must_stay(backend):
    x, count = torch.ones(4), 1

    def fn():
        return x + 1, count

    graph = backend.capture(fn)
    count = 2
    with refused("from 1 to 2", fn):
        graph.replay()


@pytest.mark.parametrize(("then", "now", "below"), [(1, 2, 2), (2, 1, 0), (1, 0, 0)])
def test_control_flow_must_stay(backend, then, now, below):
    x, rounds = torch.ones(4), then

    def fn():
        for _ in range(rounds):
            x.add_(1)

    graph = backend.capture(fn)
    rounds = now
    with refused("Control flow has changed", fn, below):
        graph.replay()


def test_the_arguments_of_an_eager_op_are_baked_in_too(backend):
    x, norm = torch.ones(1, 4), hal.Norm(torch.ones(4), 0.5)

    def fn():
        return backend.ops.rms_norm(x, norm)

    graph = backend.capture(fn, eager_ops=["rms_norm"])
    norm = hal.Norm(norm.weight, 0.25)
    with refused(r"from 0\.5 to 0\.25", fn, 1):
        graph.replay()


@pytest.mark.parametrize(
    "read",
    [
        lambda y: y.tolist(),
        lambda y: y + 1,
        lambda y: torch.cat([torch.ones(1), y]),
        lambda y: torch.ones(4).add(other=y),
        lambda y: repr(y),
    ],
)
def test_a_result_is_valid_until_another_graph_replays(backend, read):
    x = torch.ones(4)
    first, second = backend.capture(lambda: x * 2), backend.capture(lambda: x * 3)
    y = first.replay()
    view, copy = y.view(2, 2).flatten(), y.clone()
    second.replay()
    for stale in (y, view):
        with refused("overwritten when another graph", read):
            read(stale)
    assert (copy.tolist(), y.shape) == ([2] * 4, (4,))
    first.replay()
    assert y.tolist() == view.tolist() == [2] * 4


def test_results_in_containers_are_guarded_and_static_buffers_are_not(backend):
    x, buffer = torch.ones(2), torch.zeros(2)
    graph = backend.capture(lambda: {"norm": [hal.Norm(x * 2, 1.0)], "buffer": buffer.copy_(x)})
    result = graph.replay()
    backend.capture(lambda: x * 3).replay()
    assert result["buffer"].tolist() == [1, 1]
    with pytest.raises(hal.CaptureError, match="overwritten"):
        result["norm"][0].weight.sum()


def test_backends_have_separate_pools(backend):
    x = torch.ones(2)
    y = backend.capture(lambda: x * 2).replay()
    hal.load_backend("cpu", sanitize=True).capture(lambda: x * 3).replay()
    assert y.tolist() == [2, 2]


def test_the_next_graph_may_read_a_result(backend):
    x = torch.ones(2)
    first = backend.capture(lambda: x * 2)
    y = first.replay()
    second = backend.capture(lambda: y[:1] + 1)
    x.fill_(4)
    first.replay()
    assert second.replay().tolist() == [9]


def test_a_stored_intermediate_is_poisoned_by_another_graph(backend):
    x, stored = torch.ones(2), {}
    graph = backend.capture(lambda: stored.update(real=x * 2, whole=x.long()))
    graph.replay()
    assert stored["real"].tolist() == [2, 2]
    backend.capture(lambda: x * 3).replay()
    assert stored["real"].isnan().all()
    assert stored["whole"].tolist() == [2**30] * 2


def test_an_intermediate_that_the_capture_freed_is_poisoned(backend):
    x, leaked, leaking = torch.ones(2), [], False

    def fn():
        hidden = x * 2
        if leaking:
            leaked.append(hidden)
        return hidden + 1

    graph = backend.capture(fn)
    leaking = True
    assert graph.replay().tolist() == [3, 3]
    assert leaked[0].isnan().all()


@pytest.mark.parametrize("allocate", [lambda x: torch.empty(4), torch.empty_like, lambda x: x.new_empty(4)])
def test_unwritten_memory_is_poisoned(backend, allocate):
    x = torch.ones(4)

    def fn():
        y = allocate(x)
        y[:3] = x[:3]
        return y

    assert backend.capture(fn).replay().isnan().tolist() == [False, False, False, True]


@pytest.mark.parametrize(
    "look_up",
    [
        lambda table, at: table[at],
        lambda table, at: table.gather(0, at[:, None]),
        lambda table, at: table.index_select(0, at),
        lambda table, at: table.index_fill_(0, at, 1),
        lambda table, at: torch.nn.functional.embedding(at, table),
    ],
)
def test_an_index_from_past_the_padded_size(backend, look_up):
    slots, table = hal.GraphRegistry(backend).buffer("slots", (4,), torch.int64), torch.ones(8, 1)
    graph = backend.capture(lambda: look_up(table, slots.view(4)))
    slots.write([5], 2)
    with refused("poison", look_up):
        graph.replay()


def test_a_fault_inside_a_reference_op_names_its_caller(backend):
    tokens, lengths, slots = torch.zeros(2, 8, dtype=torch.int64), torch.tensor([4, 4]), torch.tensor([0])

    def fn():
        return backend.ops.lookup(tokens, lengths, slots, 2, 1, 2)

    graph = backend.capture(fn)
    slots.fill_(2**30)
    with refused("out of range", fn, 1):
        graph.replay()
