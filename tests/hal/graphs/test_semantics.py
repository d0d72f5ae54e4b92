"""What every CPU graph does, recorded or sanitized, in each of PyTorch's gradient modes."""

import dataclasses
import math

import pytest
import torch
from torch import nn
from torch.nn import functional

import hal

MODULE = nn.Sequential(nn.Linear(4, 8), nn.LayerNorm(8), nn.GELU(), nn.Dropout(), nn.Linear(8, 2)).eval()
ORDER = torch.tensor([2, 0, 1])


@pytest.fixture(params=[False, True], ids=["recorded", "sanitized"])
def sanitize(request):
    return request.param


@pytest.fixture
def backend(sanitize):
    return hal.load_backend("cpu", sanitize=sanitize)


@pytest.fixture(autouse=True, params=[torch.inference_mode, torch.no_grad, torch.enable_grad])
def grad_mode(request):
    torch.manual_seed(0)
    with request.param():
        yield


def mutated_constant(x):
    total = torch.tensor([1.0, 2.0, 3.0, 4.0])
    total += x[0]
    return total


def resized_out(x):
    out = torch.empty(0)
    torch.add(x, 1, out=out)
    return out[1:] * 2


def grown(x):
    y = torch.empty(0).resize_(3, 4)
    return y.copy_(x) + 1


def changed_layout(x):
    y = x * 2
    before = y.sum(0)
    return before, y.t_().unsqueeze_(0) + 1


def written_through_views(x):
    y = x.clone()
    y[1].zero_()
    y[ORDER[:1]] = 5
    y[:, 2:] *= 3
    return y + 0


def profiled(x):
    with torch.profiler.record_function("step"):
        return x + 1


FUNCTIONS = {
    "module": MODULE,
    "input itself": lambda x: x,
    "view of the input": lambda x: x[1:].t(),
    "view of an intermediate": lambda x: (x * 2)[1:, ::2],
    "nested results": lambda x: {"top": tuple(x.topk(2)), "parts": [*(x + 1).split(1)]},
    "one of two outputs": lambda x: x.sort().indices,
    "list operand": lambda x: torch.cat([x, x * 2, *(x + 1).chunk(3)]),
    "list output": lambda x: torch._foreach_add([x, x * 2], 1)[1],
    "copying reshape": lambda x: (x + 1).t().reshape(-1).contiguous(),
    "reinterpreted": lambda x: (x + 1).view(torch.int32) // 2,
    "conjugated": lambda x: torch.complex(x, x + 1).conj().imag * 2,
    "to the device": lambda x: x.to(torch.device("cpu")).to(torch.float64),
    "scalars": lambda x: torch.where(x > 0, 1.0, x).clamp(min=-0.5) ** 2 / torch.as_tensor(3),
    "nan": lambda x: x.masked_fill(x > 0, math.nan) + torch.tensor([0, 0, 0, math.nan]),
    "integer indexing": lambda x: x[ORDER][:, ORDER],
    "one_hot": lambda x: functional.one_hot(x.argmax(1), 4) + functional.one_hot(ORDER, num_classes=4),
    "sized repeat": lambda x: x.repeat_interleave(ORDER, 0, output_size=3).repeat_interleave(2),
    "attention": lambda x: functional.scaled_dot_product_attention(*[x[None, None]] * 3, is_causal=True),
    "loss": lambda x: functional.cross_entropy(x, ORDER),
    "empty tensors": lambda x: torch.cat([x[:0] + 1, x]),
    **{
        fn.__name__: fn
        for fn in (mutated_constant, resized_out, grown, changed_layout, written_through_views, profiled)
    },
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_replay_equals_eager_on_new_inputs(backend, name):
    x = torch.randn(3, 4)
    graph = backend.capture(lambda: FUNCTIONS[name](x))
    for _ in range(3):
        x.normal_()
        torch.testing.assert_close(graph.replay(), FUNCTIONS[name](x), equal_nan=True)


def test_state_changes_once_per_replay(backend):
    counter, total = torch.zeros((), dtype=torch.int64), torch.zeros(2)
    graph = backend.capture(lambda: torch.add(total, counter.add_(1), out=total))
    counter.zero_(), total.zero_()
    for _ in range(3):
        graph.replay()
    assert (counter.item(), total.tolist()) == (3, [6, 6])


def test_the_next_replay_overwrites_results_and_their_views(backend):
    x = torch.ones(4)
    graph = backend.capture(lambda: x * 2)
    tail = graph.replay()[2:]
    x.fill_(5)
    graph.replay()
    assert tail.tolist() == [10, 10]


def test_a_tensor_stored_during_capture_is_rewritten(backend):
    x, stored = torch.ones(2), {}
    graph = backend.capture(lambda: stored.update(hidden=(x + 1)[1:]))
    hidden = stored["hidden"]
    x.fill_(7)
    graph.replay()
    assert hidden.tolist() == [8]


def test_a_dataclass_result(backend):
    x = torch.ones(2)
    graph = backend.capture(lambda: hal.Norm(x * 2, 0.5))
    x.fill_(3)
    weight, eps = dataclasses.astuple(graph.replay())
    assert (weight.tolist(), eps) == ([6, 6], 0.5)


@pytest.mark.parametrize("own_generator", [False, True])
def test_random_ops_draw_once_per_replay(backend, own_generator):
    generator = torch.Generator() if own_generator else None
    graph = backend.capture(lambda: torch.rand(4, generator=generator))
    (generator or torch).manual_seed(1)
    drawn = [graph.replay().tolist() for _ in range(2)]
    (generator or torch).manual_seed(1)
    assert drawn == [torch.rand(4, generator=generator).tolist() for _ in range(2)]


def test_replay_in_another_gradient_mode(backend):
    x = torch.ones(3, 4)
    graph = backend.capture(lambda: MODULE(x.mul_(2)))
    for inference in (True, False):
        with torch.inference_mode(inference):
            result = graph.replay()
        torch.testing.assert_close(result, MODULE(x))


def assign_by_mask(x):
    x.clone()[x > 0] = 0


def swallowed(x):
    try:
        return x.tolist()
    except Exception:
        return x


HOST_READS = {
    "item": lambda x: x[0].item(),
    "tolist": lambda x: x.tolist(),
    "numpy": lambda x: x.numpy(),
    "array": lambda x: x.__array__(),
    "cpu": lambda x: x.cpu(),
    "bool": lambda x: x if x[0] > 0 else -x,
    "int": lambda x: int(x[0]),
    "float": lambda x: math.exp(x[0]),
    "index": lambda x: range(ORDER[0]),
    "slice bound": lambda x: x[: ORDER[0]],
    "size argument": lambda x: torch.zeros(ORDER[0], 2),
    "narrow": lambda x: x.narrow(0, ORDER[0], 1),
    "print": lambda x: print(x),
    "format": lambda x: f"{x[0]:.2f}",
    "equal": lambda x: torch.equal(x, x),
    "allclose": lambda x: torch.allclose(x, x),
    "contains": lambda x: 1 in x,
    "list of tensors": lambda x: torch.tensor([[x[0], x[1]]]),
    "classes from data": lambda x: functional.one_hot(ORDER),
}
DYNAMIC_SHAPES = {
    "nonzero": lambda x: x.nonzero(),
    "where": lambda x: torch.where(x > 0),
    "argwhere": lambda x: torch.argwhere(x),
    "mask": lambda x: x[x > 0],
    "unique": lambda x: x.unique(),
    "unique along a dimension": lambda x: x.unique(dim=0),
    "unique_consecutive": lambda x: x.unique_consecutive(),
    "masked_select": lambda x: x.masked_select(x > 0),
    "repeat_interleave": lambda x: x.repeat_interleave(ORDER),
    "bincount": lambda x: ORDER.bincount(),
}


@pytest.mark.parametrize(
    ("fn", "below", "problem"),
    [
        *(pytest.param(fn, 0, "host read", id=name) for name, fn in HOST_READS.items()),
        *(pytest.param(fn, 0, "data-dependent shape", id=name) for name, fn in DYNAMIC_SHAPES.items()),
        (assign_by_mask, 1, "data-dependent shape"),
        (swallowed, 2, "host read"),
    ],
)
def test_what_no_graph_can_hold_is_refused_by_line(backend, fn, below, problem):
    x = torch.tensor([1.0, -2.0, 3.0])
    with pytest.raises(hal.CaptureError, match=problem) as caught:
        backend.capture(lambda: fn(x))
    assert str(caught.value).startswith(f"{__file__}:{fn.__code__.co_firstlineno + below}: ")
    assert backend.capture(lambda: x + 1).replay().tolist() == [2, -1, 4]


class HostOps(hal.Ops):
    """Kernels that no recording could see into."""

    def swiglu(self, x):
        return torch.from_numpy(x.numpy() * max(x.tolist()))

    def lookup(self, tokens, *unused):
        return torch.tensor([tokens.tolist(), tokens.tolist()[::-1]]).unbind()


@pytest.mark.parametrize("declared", [True, False])
def test_pieces_hand_over_through_eager_ops(sanitize, declared):
    names = ["swiglu", "lookup"]
    backend = hal.load_backend("cpu", sanitize=sanitize, uncapturable=names if declared else [])
    ops = backend.ops = HostOps()
    x, calls = torch.ones(4), torch.zeros(())

    def fn():
        calls.add_(1)
        skipping = x + 1
        same, reverse = ops.lookup(ops.swiglu((x * 2)[1:]))
        return same - 2 * reverse + skipping[:3]

    graph = backend.capture(fn, eager_ops=[] if declared else names)
    for _ in range(3):
        x.normal_(), calls.zero_()
        result = graph.replay()
        assert calls.item() == 1
        torch.testing.assert_close(result, fn())


def test_an_uncapturable_op_called_by_another_op(sanitize):
    backend = hal.load_backend("cpu", sanitize=sanitize, uncapturable=["rms_norm", "swiglu"])
    x, layer = torch.randn(2, 32), hal.Linear(torch.randn(32, 32), norm=hal.Norm(torch.randn(32), 1e-5), gated=True)
    packed = backend.ops.pack(layer)
    graph = backend.capture(lambda: backend.ops.linear(x + 1, packed) + 1)
    x.normal_()
    torch.testing.assert_close(graph.replay(), hal.Ops().linear(x + 1, layer) + 1, rtol=1e-4, atol=1e-4)


def test_a_closed_graph_refuses_to_replay(backend):
    graph = backend.capture(lambda: torch.ones(1))
    graph.close()
    with pytest.raises(hal.CaptureError, match="closed"):
        graph.replay()
