"""`hal.eager` functions run between the pieces of a graph."""

import copy
from contextlib import closing

import pytest
import torch
from torch import nn

import hal


def vector(backend, *values):
    return torch.tensor(values, dtype=torch.float32).to(backend.device)


@hal.eager
def over_peak(x, *, floor=0.0):
    return {"scaled": x / max(*x.tolist(), floor), "count": len(x), "none": None}


class Peak(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(()))

    def forward(self, x):
        return self.gain * x * max(x.tolist())

    @hal.eager
    def lowest(self, x):
        return x * min(x.tolist())


def test_it_reads_the_host_in_every_replay(any_backend):
    x = vector(any_backend, 1, 2)

    def fn():
        early = x + 1
        result = over_peak(x * 2, floor=1.0)
        return result["scaled"] * result["count"] + early

    with closing(any_backend.capture(fn)) as graph:
        for values, expected in [((1, 4), [2.5, 7]), ((8, 2), [11, 3.5])]:
            x.copy_(vector(any_backend, *values))
            assert graph.replay().tolist() == expected


def test_it_works_in_a_registry_and_may_return_nothing(any_backend):
    seen = []
    note = hal.eager(lambda x: seen.append(x.tolist()))
    with closing(hal.GraphRegistry(any_backend)) as registry:
        x = registry.buffer("x", (2,), torch.float32)
        registry.register("log", lambda requests, width: note(x.view(requests) * 2), [(2, 1)])
        registry.capture("log", 2, 1)
        seen.clear()
        for values in ([1, 2], [3]):
            x.write(values, 2)
            registry.run("log", 2, 1)
    assert seen == [[2, 4], [6, 0]]


def test_on_modules_methods_and_inside_another(any_backend):
    module, x = hal.eager(hal.eager(Peak())), vector(any_backend, 1, 1)
    module.gain = nn.Parameter(vector(any_backend, 1), requires_grad=False)
    outer = hal.eager(lambda x: module.lowest(x) + 1)
    with closing(any_backend.capture(lambda: outer(module(x + 1)) + module.lowest(x))) as graph:
        x.copy_(vector(any_backend, 1, 2))
        assert graph.replay().tolist() == [38, 57]


def test_outside_a_capture_it_is_a_plain_call():
    x = torch.ones(2)
    assert hal.eager(lambda x: x)(x) is x
    module = hal.eager(Peak())
    twin = copy.deepcopy(module)
    twin(x).sum().backward()
    assert (list(twin.state_dict()), twin.gain.grad.item(), module.gain.grad) == (["gain"], 2, None)


def test_a_tensor_that_it_returns_is_not_overwritten(any_backend):
    tables, index = [vector(any_backend, 1, 2), vector(any_backend, 3, 4)], vector(any_backend, 0)
    choose = hal.eager(lambda index: tables[int(index.item())])
    with closing(any_backend.capture(lambda: choose(index) * 2)) as graph:
        index.fill_(1)
        assert graph.replay().tolist() == [6, 8]
    assert tables[0].tolist() == [1, 2]


@pytest.mark.parametrize(
    ("fn", "change"),
    [
        (lambda x: x[: int(x[0].item())], r"shape \(2,\) .* became .* shape \(1,\)"),
        (lambda x: x[0].item(), "2.0 became 1.0"),
        (lambda x: [x] * int(x[0].item()), "nesting"),
    ],
    ids=["shape", "number", "length"],
)
def test_a_result_that_the_graph_cannot_follow_is_refused(any_backend, fn, change):
    x = vector(any_backend, 2, 5)
    with closing(any_backend.capture(lambda: hal.eager(fn)(x + 0))) as graph:
        x.fill_(1)
        with pytest.raises(hal.CaptureError, match=f"result of a hal.eager function has changed.*{change}"):
            graph.replay()


def test_a_kernel_that_is_one_node_is_not_cut():
    class Kernels(hal.Ops):
        def swiglu(self, x):
            return over_peak(x)["scaled"]

    backend, x = hal.load_backend("cpu"), torch.ones(2)
    backend.ops = Kernels()
    graph = backend.capture(lambda: backend.ops.swiglu(x + 1) * 2)
    x.copy_(torch.tensor([0.0, 3.0]))
    assert graph.replay().tolist() == [0.5, 2]


@pytest.mark.parametrize("wrong", [3, Peak])
def test_only_functions_and_modules_are_taken(wrong):
    with pytest.raises(hal.HalError, match="takes a function, a method or a module"):
        hal.eager(wrong)
