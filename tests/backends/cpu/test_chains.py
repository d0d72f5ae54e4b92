"""Kernel launches joined into one native call give what the same ops give eagerly, bit for bit."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import hal
from hal_cpu.kernels import jobs

SIZE = 256


@pytest.fixture
def backend():
    before = torch.get_num_threads()
    torch.manual_seed(0)
    torch.set_num_threads(3)  # more than the cores of a small machine, so that some threads fall behind
    yield hal.load_backend("cpu")
    torch.set_num_threads(before)


@pytest.fixture
def tables(monkeypatch):
    """The number of jobs in each table that is run."""
    seen, run = [], jobs.run
    monkeypatch.setattr(jobs, "run", lambda words, *rest: seen.append(words[jobs._JOBS]) or run(words, *rest))
    return seen


def layers(ops, count):
    return [ops.pack(hal.Linear(torch.randn(SIZE, SIZE) / SIZE**0.5)) for _ in range(count)]


def trunk(ops, x, stack):
    """Every layer's input is read again by the next but one, so its space must not be reused early."""
    before = None
    for layer in stack:
        before, x = x, ops.linear(x, layer, before)
    return x


@pytest.mark.parametrize("openmp", [True, False])
def test_a_stack_of_layers_is_one_call(backend, tables, monkeypatch, openmp):
    if not openmp:
        monkeypatch.setattr(jobs, "_fork", lambda: jobs._fork_in_python)
    x, stack = torch.zeros(3, SIZE), layers(backend.ops, 20)
    graph = backend.capture(lambda: trunk(backend.ops, x + 1, stack))
    for _ in range(20):
        expected = trunk(backend.ops, x.normal_() + 1, stack)
        tables.clear()
        assert torch.equal(graph.replay(), expected)
        assert tables == [20]


def test_results_reach_later_ops_later_chains_and_the_caller(backend, tables):
    ops, x = backend.ops, torch.zeros(6, SIZE)
    first, second, third = layers(ops, 3)

    def fn():
        tapped = ops.linear(x[2:], first)
        kept = ops.linear(tapped[1:3], second, tapped[2:])
        strided = ops.linear(ops.linear(kept, third), first)[:, None].expand(2, 2, SIZE)[:, 0]
        return kept, ops.linear(strided.sigmoid(), second, tapped[:2]), ops.linear(tapped[::2], third)

    graph = backend.capture(fn)
    x.normal_()
    expected = fn()
    tables.clear()
    assert all(map(torch.equal, graph.replay(), expected))
    assert tables == [4, 1, 1]


@pytest.mark.parametrize(
    ("join", "jobs_in_calls"),
    [
        (lambda y: torch.cat([y[:1], y[1:], y[:1]], -1), [4]),
        (lambda y: torch.cat([y, y]), [1]),
        (lambda y: torch.cat([y, y[:, ::2]], 1), [1]),
        (lambda y: torch.cat([y[None], y[None]], 1), [1]),
        (lambda y: torch.cat([y, y.view(torch.bfloat16)], 1), [1]),
    ],
    ids=["side by side", "stacked", "strided", "three dimensions", "two dtypes"],
)
def test_only_a_cat_of_plain_matrices_side_by_side_joins_the_call(backend, tables, join, jobs_in_calls):
    x, (layer,) = torch.zeros(2, SIZE), layers(backend.ops, 1)
    graph = backend.capture(lambda: join(backend.ops.linear(x, layer)))
    expected = join(backend.ops.linear(x.normal_(), layer))
    tables.clear()
    torch.testing.assert_close(graph.replay(), expected, rtol=0, atol=0, equal_nan=True)
    assert tables == jobs_in_calls


def test_the_arena_does_not_grow_with_depth(backend, monkeypatch):
    sizes, storage, x = [], torch.UntypedStorage, torch.zeros(2, SIZE)

    class Counted(storage):
        def __new__(cls, size):
            sizes.append(size)
            return storage(size)

    stack = layers(backend.ops, 30)
    graph = backend.capture(lambda: trunk(backend.ops, x, stack))
    monkeypatch.setattr(torch, "UntypedStorage", Counted)
    graph.replay()
    assert sizes == [3 * x.nbytes]


def test_memory_that_has_moved_is_followed(backend):
    x, (layer,) = torch.zeros(1, SIZE), layers(backend.ops, 1)
    graph = backend.capture(lambda: backend.ops.linear(x, layer))
    x.untyped_storage().resize_(2**24)
    expected = backend.ops.linear(x.normal_(), layer)
    assert torch.equal(graph.replay(), expected)


@pytest.mark.parametrize(
    ("field", "wrong", "message"),
    [("cache_slots", 8, "Cache slots must be"), ("lengths", 9, "Lengths must be"), ("block_table", -1, "block ids")],
)
def test_a_bad_index_stops_the_chain_and_the_graph_lives_on(backend, field, wrong, message):
    ops, qkv, rotary = backend.ops, torch.randn(1, 3 * SIZE), torch.randn(1, SIZE)
    caches = [ops.new_cache((2, 4, 1, SIZE), torch.float32, backend.device) for _ in range(2)]
    good, batch = (hal.Batch(1, torch.tensor([[1, 0]]).int(), torch.ones(1).int(), torch.tensor([4])) for _ in range(2))

    def fn():
        out = ops.attention(ops.rope_cache(qkv, rotary, caches[0], batch), caches[0], batch, 1.0)
        ops.rope_cache(qkv, rotary, caches[1], good)
        return out

    graph = backend.capture(fn)
    getattr(batch, field).fill_(wrong)
    caches[1].values.zero_()
    with pytest.raises(hal.HalError, match=message):
        graph.replay()
    assert not caches[1].values.any()
    getattr(batch, field).copy_(getattr(good, field))
    assert torch.equal(graph.replay(), qkv[:, -SIZE:])


def test_another_threads_launches_stay_out_of_a_recording(backend, tables):
    x, (layer,) = torch.zeros(1, SIZE), layers(backend.ops, 1)

    def fn():
        with ThreadPoolExecutor(1) as pool:
            pool.submit(backend.ops.linear, x, layer).result()
        return backend.ops.linear(x, layer)

    graph = backend.capture(fn)
    tables.clear()
    graph.replay()
    assert tables == [1]
