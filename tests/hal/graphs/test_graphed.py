"""`hal.graphed` gives what the function gives, or says why it cannot."""

import dataclasses
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_map_only

import hal
from examples import graphed_keyword_spotter
from tests.support.npu import emulated


class Bench:
    """Makes graphed functions on one backend, and compares them with the plain ones."""

    def __init__(self, backend, cleanup):
        self.backend, self._cleanup = backend, cleanup

    def graphed(self, fn, sizes=(1, 2, 4, 8)):
        return self._cleanup.enter_context(hal.graphed(fn, backend=self.backend, sizes=sizes))

    def put(self, x):
        return x.to(self.backend.device)

    def randn(self, *shape):
        return self.put(torch.randn(shape))

    def check(self, fast, fn, *args, **kwargs):
        with torch.no_grad():
            expected = fn(*args, **kwargs)
        assert_close(fast(*args, **kwargs), expected)


def assert_close(actual, expected):
    torch.testing.assert_close(*tree_map_only(torch.Tensor, lambda x: x.cpu(), (actual, expected)))


@pytest.fixture
def bench(any_backend):
    torch.manual_seed(0)
    with ExitStack() as cleanup:
        yield Bench(any_backend, cleanup)


@pytest.fixture
def chosen(backend_name):
    """For what does not depend on the way of recording, or needs more of PyTorch than the emulator has."""
    torch.manual_seed(0)
    with ExitStack() as cleanup:
        yield Bench(hal.load_backend(backend_name), cleanup)


def mlp(bench):
    return nn.Sequential(nn.Linear(3, 8), nn.GELU(), nn.Dropout(), nn.Linear(8, 2)).eval().to(bench.backend.device)


def test_every_batch_size_in_every_gradient_mode(bench, caplog):
    module = mlp(bench)
    fast, modes = bench.graphed(module), [torch.inference_mode, torch.enable_grad, torch.no_grad]
    inputs, results = [bench.randn(rows, 3) for rows in (3, 8, 1, 5, 4, 0, 2, 9, 3, 7, 1)], []
    for at, x in enumerate(inputs):
        with modes[at % 3]():
            results.append(fast(x))
    with torch.no_grad():
        assert_close(results, [module(x) for x in inputs])  # only now, after every later replay
    assert not any(result.requires_grad for result in results)
    assert caplog.messages == []


def test_python_runs_only_to_capture_and_past_the_largest_size(bench):
    calls = []
    fast = bench.graphed(lambda x: (calls.append(len(x)), x + 1)[1])
    fast(bench.randn(8, 2))
    calls.clear()
    for rows in (5, 8, 6, 9):
        fast(bench.randn(rows, 2))
    assert calls == ([8, 8, 8, 9] if bench.backend.capabilities.poison else [9])  # A sanitizer reruns it.


def test_nested_arguments_keywords_and_results(bench):
    def fn(pair, *, scale, ids, table=None):
        return {"sum": (pair[0] + pair[1] * scale, None), "rest": [ids * 2, pair[0].max(1), 7]}

    fast = bench.graphed(fn)
    for rows in (3, 4, 3):
        pair, ids = (bench.randn(rows, 2), bench.randn(2, rows).T), bench.put(torch.randint(9, (rows,)))
        bench.check(fast, fn, pair, scale=bench.randn(), ids=ids)


def test_dataclasses_in_and_out(bench):
    @dataclasses.dataclass(frozen=True)
    class Point:
        x: torch.Tensor
        name: str

    fast = bench.graphed(lambda point: Point(point.x * 2, point.name.upper()))
    points = [Point(bench.randn(3), name) for name in "aab"]
    for point, result in zip(points, list(map(fast, points)), strict=True):
        assert_close(result.x, point.x * 2)
        assert result.name == point.name.upper()


def test_another_shape_dtype_or_python_value_gets_another_graph(bench):
    def fn(x, step):
        return x + step

    fast, whole = bench.graphed(fn), bench.put(torch.arange(3))
    calls = [(bench.randn(3, 2), 1), (bench.randn(3, 1), 1), (bench.randn(3, 2).half(), 1), (bench.randn(3, 2), 2)]
    for x, step in [*calls, (whole, 1), (whole, 1.0), *calls]:
        bench.check(fast, fn, x, step)


def test_a_value_that_keeps_changing_is_named(chosen, monkeypatch):
    monkeypatch.setattr("hal.graphs.graphed.MAX_VARIANTS", 2)
    fast, x = chosen.graphed(lambda x, step: x + step), chosen.randn(1, 2)
    fast(x, 1), fast(x, 2)
    with pytest.raises(hal.CaptureError, match="2 kinds of call, and this is another: 2 became 3"):
        fast(x, 3)


def test_a_write_to_an_argument_reaches_the_caller_once(bench):
    fast = bench.graphed(lambda x, y: x.add_(y))
    for rows in (3, 4, 3):
        x, y = bench.randn(rows, 2), bench.randn(rows, 2)
        expected = x + y
        assert_close((fast(x, y), x), (expected, expected))


def test_arguments_that_share_memory_see_each_others_writes(bench):
    fast, x = bench.graphed(lambda x, y: x.add_(1) + y), bench.randn(3)
    expected = 2 * (x + 1)
    assert_close(fast(x, x), expected)


def test_a_result_that_is_the_argument_is_not_overwritten(bench):
    fast, x = bench.graphed(lambda x: (x, x[:, :1])), bench.randn(4, 2)
    kept = fast(x)
    fast(bench.randn(4, 2))
    assert_close(kept, (x, x[:, :1]))


MIXING = {
    "sum": lambda x: x.sum(0),  # 4 columns, so at size 4 it looks like a batch
    "scalar": lambda x: x.mean(),
    "centred": lambda x: x - x.mean(0),
    "slightly": lambda x: x + 1e-4 * x.mean(0),
    "softmax": lambda x: x.softmax(0),
    "flipped": lambda x: x.flip(0),
    "pairs": lambda x: x @ x.T,
    "transposed": lambda x: x.T,
    "divided": lambda x: x / len(x),
    "counted": lambda x: (x, len(x)),
}


@pytest.mark.parametrize("name", MIXING)
def test_padding_never_reaches_a_result(bench, name, caplog):
    fast = bench.graphed(MIXING[name])
    bench.check(fast, MIXING[name], bench.put(torch.zeros(4, 4)))  # A warm-up like this shows no mixing.
    assert caplog.messages == []
    for rows in (3, 4, 6):
        bench.check(fast, MIXING[name], bench.randn(rows, 4))
    assert len(caplog.messages) == 1
    assert "eagerly on batches that need padding" in caplog.text


def test_a_mean_over_groups_of_rows(chosen):
    def fn(x, group):
        member = (group[:, None] == group).to(x.dtype)
        return member @ x / member.sum(1, keepdim=True)

    fast = chosen.graphed(fn)
    for groups in ([0, 0, 1, 1, 1], [0, 1, 1, 2, 2, 2]):
        chosen.check(fast, fn, chosen.randn(len(groups), 2), chosen.put(torch.tensor(groups)))


def test_single_rows_are_checked_against_each_other(chosen):
    fast = chosen.graphed(MIXING["centred"], sizes=[4])
    for x in (chosen.randn(1, 2), chosen.randn(1, 2), chosen.randn(3, 2)):
        chosen.check(fast, MIXING["centred"], x)


def test_rows_that_index_each_other_are_never_cut_short(chosen):
    lengths = []

    def fn(x, parents):
        lengths.append(len(x))
        return x.index_select(0, parents)

    chosen.check(chosen.graphed(fn), fn, chosen.randn(4, 2), chosen.put(torch.tensor([3, 3, 0, 1])))
    assert set(lengths) == {4}


def test_padding_is_valid_for_the_function(bench, caplog):
    def fn(ids):
        return table.index_select(0, ids - 5)

    table = bench.randn(3, 2)
    bench.check(bench.graphed(fn, sizes=[8]), fn, bench.put(torch.tensor([7, 5, 6])))
    assert caplog.messages == []


@pytest.mark.parametrize(
    ("fn", "cause"),
    [
        (lambda x: x * x.sum().item(), r"\.item\(\) is a host read"),
        (lambda x: x * x.tolist()[0], r"\.tolist\(\) is a host read"),
        (lambda x: x if x.sum() > 0 else -x, r"bool\(\) of a tensor is a host read"),
        (lambda x: x[x > 0], "data-dependent shape"),
    ],
    ids=["item", "tolist", "branch", "mask"],
)
def test_a_host_read_is_named_and_harms_nothing(bench, fn, cause):
    x = bench.randn(2)
    with pytest.raises(hal.CaptureError, match=cause) as caught:
        bench.graphed(fn)(x)
    if bench.backend.name != "ascend" or "shape" not in cause:  # The emulator's own line is the innermost there.
        assert str(caught.value).startswith(f"{__file__}:{fn.__code__.co_firstlineno}: ")
    assert_close(bench.graphed(torch.neg)(x), -x)


def test_eager_functions_and_other_graphed_ones_inside(bench, caplog):
    inner = bench.graphed(lambda x: x * 2)
    rounded = hal.eager(lambda x: inner(bench.put(torch.tensor([round(value) for value in x.tolist()]))))
    fast = bench.graphed(lambda x: inner(x) + rounded(x * 10))
    for rows in (3, 4, 3):
        bench.check(fast, lambda x: x * 2 + (x * 10).round() * 2, bench.randn(rows))
    assert caplog.messages == []


def test_an_eager_function_must_return_device_tensors():
    with emulated(), hal.graphed(lambda x: x * hal.eager(lambda: x.cpu().sum())(), "ascend") as fast:
        x = torch.ones(2).to("npu")
        with pytest.raises(hal.CaptureError, match="returns a tensor on cpu"):
            fast(x)


def test_a_backends_own_ops(bench):
    ops, norm = bench.backend.ops, hal.Norm(bench.randn(16).half(), 1e-5)

    def fn(x):
        return ops.swiglu(ops.rms_norm(x, norm))

    fast = bench.graphed(fn)
    for rows in (3, 4):
        bench.check(fast, fn, bench.randn(rows, 16).half())


def test_a_module_that_changes_is_followed(chosen):
    module, x = mlp(chosen), chosen.randn(4, 3)
    module[2].p = 1  # so that training mode is not random
    fast = chosen.graphed(module)
    changes = [
        lambda: None,
        lambda: module[0].weight.data.mul_(2),
        lambda: module.load_state_dict(mlp(chosen).state_dict(), assign=True),
        lambda: module.__setitem__(1, nn.Tanh()),
        module.train,
    ]
    for change in changes:
        change()
        chosen.check(fast, module, x)


def test_autocast_has_graphs_of_its_own(chosen):
    module, x, device = mlp(chosen), chosen.randn(4, 3), chosen.backend.device.type

    def fn(x):
        with torch.autocast(device, enabled=False):
            precise = module(x)
        return module(x), precise

    fast = chosen.graphed(fn)
    for enabled in (True, False, True):
        module[0].weight.data.mul_(2)
        with torch.autocast(device, torch.bfloat16, enabled=enabled):
            chosen.check(fast, fn, x)


def test_threads_take_turns(chosen):
    inside, overlaps, ready = [], [], threading.Barrier(4)

    @hal.eager
    def pause(x):
        inside.append(None)
        overlaps.append(len(inside))
        threading.Event().wait(0.001)  # lets another thread run
        inside.pop()
        return x

    functions = [chosen.graphed(lambda x: pause(x + 1) * 2) for _ in range(2)]

    def work(number):
        ready.wait()
        for turn in range(5):
            x = chosen.put(torch.arange(3.0) + 10 * number + turn)
            assert_close(functions[number % 2](x), (x + 1) * 2)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    assert max(overlaps) == 1


def test_closing(backend_name, monkeypatch):
    backend, closed = hal.load_backend(backend_name), []
    monkeypatch.setattr(type(backend), "close", lambda self: closed.append(self is backend))
    x = torch.ones(3).to(backend.device)
    for given in (backend, backend_name):
        with hal.graphed(torch.neg, given) as fast:
            result = fast(x)
        fast.close()
        assert result.tolist() == [-1] * 3
        with pytest.raises(hal.HalError, match="closed"):
            fast(x)
    assert closed == [False]  # only the backend that it loaded itself


def test_a_backend_without_graphs_runs_the_function():
    assert hal.graphed(lambda x: x * x.sum().item(), hal.Backend())(torch.ones(3)).tolist() == [3] * 3


def test_bad_input(chosen):
    x, fast = chosen.randn(3, 2), chosen.graphed(lambda *args: args[0])
    for call, cause in [
        (lambda: fast(x.to("meta")), "on device meta"),
        (lambda: fast(x, x[:2]), r"has shapes \[\(3, 2\), \(2, 2\)\]"),
        (lambda: fast(1), r"has shapes \[\]"),
        (lambda: fast(x, {1}), "a set in the arguments"),
        (lambda: chosen.graphed(lambda x: iter([x]))(x), "a list_iterator in the result"),
        (lambda: chosen.graphed(3), "a function or a module"),
        (lambda: chosen.graphed(abs, sizes=[0]), "positive integer"),
        (lambda: hal.graphed(abs, "cdua"), "Did you mean 'cuda'"),
        (lambda: hal.graphed(abs, x.device), "hal.Backend or the name of one"),
    ]:
        with pytest.raises(hal.HalError, match=cause):
            call()


@pytest.mark.parametrize("emulate", [False, True], ids=["chosen", "ascend-emulator"])
def test_the_example(backend_name, emulate, capsys, caplog):
    name = "ascend" if emulate else backend_name
    with ExitStack() as stack:
        if emulate:
            stack.enter_context(emulated())
        graphed_keyword_spotter.main(name)
    assert f"32 clips on {name}" in capsys.readouterr().out
    assert caplog.messages == []
