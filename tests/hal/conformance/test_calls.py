"""Watching and timing a backend's op calls."""

import pytest
import torch

import hal
from hal.conformance import CASES, select, timing
from hal.conformance.calls import Watcher
from hal.ops import features
from tests.support.kit import with_kernel


def test_a_call_is_told_with_shapes_dtypes_and_scalars_and_without_the_calls_inside_it():
    events, ops = [], hal.Ops()
    layer = hal.Linear(torch.ones(4, 6).T, norm=hal.Norm(torch.ones(4), 0.5), gated=True)
    with Watcher(events.append, lambda: events.append("returned")).watching(ops):
        ops.linear(torch.ones(2, 4), layer, residual=None)
        with pytest.raises(RuntimeError):
            ops.swiglu(torch.ones(2, 5, dtype=torch.bfloat16))
    ops.swiglu(torch.ones(2, 4))
    assert events == [
        "linear(x=float32[2, 4], layer=Linear(weight=float32[6, 4] strides (1, 6), bias=None, "
        "norm=Norm(weight=float32[4], eps=0.5), gated=True), residual=None)",
        "returned",
        "swiglu(x=bfloat16[2, 5])",
    ]


def test_watched_ops_keep_their_features_and_get_their_attributes_back(monkeypatch):
    monkeypatch.setitem(features.FEATURES, "extra", ("linear", "swiglu", "rms_norm", "conv"))

    class Ops(hal.Ops):
        @hal.supports("extra")
        def linear(self): ...

        def swiglu(self): ...

    ops = Ops()
    ops.conv = conv = hal.supports("extra")(lambda: None)
    with Watcher(print, print).watching(ops):
        assert features.lacking(ops, ["extra"]) == {"extra": ["swiglu"]}
    assert vars(ops) == {"conv": conv}


def test_a_time_is_the_devices_for_one_warm_call(monkeypatch):
    """On a made-up clock, a call takes 1 ms once it is waited for, and the first takes a minute."""
    clock, queued = [0.0], []
    costs = iter([60.0])

    def wait():
        while queued:
            clock[0] += queued.pop()

    backend = with_kernel("swiglu", lambda x: queued.append(next(costs, 0.001)))
    backend.fence = lambda self: wait
    monkeypatch.setattr(timing.time, "perf_counter", lambda: clock[0])
    (case,) = select(CASES, "swiglu/one-row/float32")
    assert timing.time_op(case, backend) == timing.Timing(case.name, "swiglu(x=float32[1, 2304])", None, 1000.0)


def test_an_op_that_raises_has_its_error_for_a_time():
    (case,) = select(CASES, "swiglu/one-row/float32")
    timed = timing.time_op(case, with_kernel("swiglu", lambda x: 1 / 0))
    assert (timed.microseconds, timed.error) == (None, "ZeroDivisionError: division by zero")
