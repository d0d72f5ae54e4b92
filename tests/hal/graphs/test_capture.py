"""The order in which `Backend.capture` drives a backend's recordings."""

import pytest
import torch

import hal


class Logged(hal.Recording):
    def __init__(self, backend):
        self.backend, self.number = backend, len(backend.recordings)
        backend.recordings.append(self)

    def note(self, event):
        self.backend.log.append(f"{event} {self.number}")
        if self.backend.log[-1] == self.backend.fail_at:
            raise self.backend.failure

    def begin(self):
        self.note("begin")

    def end(self):
        self.note("end")

    def replay(self):
        self.note("replay")

    def close(self):
        self.note("close")


class Device(hal.Backend):
    capabilities = hal.Capabilities(uncapturable=frozenset({"rms_norm"}))

    def __init__(self, fail_at=None, failure=None):
        self.log, self.recordings, self.fail_at, self.failure = [], [], fail_at, failure
        self.x = torch.ones(1, 2)

    def record(self, params):
        params.record(list).append("handle")
        return Logged(self)

    def step(self):
        self.log.append("python")
        return self.ops.rms_norm(self.x, hal.Norm(torch.ones(2), 0))


def test_warm_up_then_pieces_around_the_eager_op():
    backend = Device()
    graph = backend.capture(backend.step)
    assert backend.log == ["python", "begin 0", "python", "end 0", "replay 0", "begin 1", "end 1"]
    backend.log.clear()
    first = graph.replay()
    backend.x.fill_(-4)
    assert graph.replay() is first
    assert first.tolist() == [[-1, -1]]
    assert backend.log == ["replay 0", "replay 1"] * 2


def test_an_eager_op_inside_another_makes_no_second_cut():
    backend = Device()
    layer = hal.Linear(torch.eye(2), norm=hal.Norm(torch.ones(2), 0))
    backend.capture(lambda: backend.ops.linear(backend.x, layer), eager_ops=["linear"])
    assert len(backend.recordings) == 2


def test_closing_twice_closes_each_recording_once():
    backend = Device()
    graph = backend.capture(backend.step)
    backend.log.clear()
    graph.close(), graph.close()
    assert backend.log == ["close 1", "close 0"]


@pytest.mark.parametrize("fail_at", ["begin 0", "end 0", "replay 0", "begin 1", "end 1"])
@pytest.mark.parametrize(
    ("failure", "raised"),
    [(RuntimeError, hal.CaptureError), (hal.HalError, hal.HalError), (KeyboardInterrupt, KeyboardInterrupt)],
)
def test_a_failed_capture_frees_what_it_took(fail_at, failure, raised):
    backend, params = Device(fail_at, failure("no streams")), hal.GraphParams()
    with pytest.raises(raised, match="no streams") as caught:
        backend.capture(backend.step, params)
    assert type(caught.value) is raised
    after = backend.log[backend.log.index(fail_at) + 1 :]
    assert sorted(after) == [f"close {recording.number}" for recording in backend.recordings]
    assert (params.record(list), vars(backend.ops)) == ([], {})


def test_an_error_in_warm_up_is_the_functions_own():
    backend = Device()
    with pytest.raises(ZeroDivisionError):
        backend.capture(lambda: 1 / 0)
    assert backend.recordings == []


def test_without_graphs_replay_calls_the_function():
    values = iter([1, 2])
    graph = hal.Backend().capture(lambda: next(values))
    assert [graph.replay(), graph.replay()] == [1, 2]
