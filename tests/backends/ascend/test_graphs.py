"""ACL graphs: what they take and give back, and what an error leaves behind."""

import gc
import signal

import pytest
import torch

import hal


class Passes:
    """Three attention passes over one cache, each a token further on, like a drafter's steps."""

    def __init__(self, backend, requests=2):
        self.backend, device = backend, backend.device
        generator = torch.Generator().manual_seed(0)
        self.host = hal.KVCache(*torch.randn(2, 5, 128, 1, 64, generator=generator).half())
        self.host_queries = torch.randn(requests, 2, 64, generator=generator).half()
        self.host_table = torch.tensor([[1, 2], [4, 3]], dtype=torch.int32)[:requests]
        self.cache = hal.KVCache(self.host.keys.to(device), self.host.values.to(device))
        self.queries, self.table = self.host_queries.to(device), self.host_table.to(device)
        self.mirror = backend.pin(torch.ones(requests, dtype=torch.int32))

    def __call__(self):
        batches = (hal.Batch(1, self.table, None, None, self.mirror, step) for step in range(3))
        return torch.stack([self.backend.ops.attention(self.queries, self.cache, batch, 0.125) for batch in batches])

    def check(self, graph, lengths):
        self.mirror.copy_(torch.tensor(lengths))
        batches = (hal.Batch(1, self.host_table, self.mirror + step, None) for step in range(3))
        expected = torch.stack([hal.Ops().attention(self.host_queries, self.host, batch, 0.125) for batch in batches])
        torch.testing.assert_close(graph.replay().cpu(), expected, atol=2e-3, rtol=2e-3)


def taken(npu):
    gc.collect()
    return npu.streams, npu.events, npu.memory.used


def test_a_replay_gives_each_pass_its_lengths_without_waiting(npu, backend):
    passes = Passes(backend)
    graph = backend.capture(passes)
    for lengths in ([1, 1], [127, 5], [2, 254]):
        npu.waits.clear()
        passes.check(graph, lengths)
        assert npu.waits == ["a blocking copy"]  # the check's own


def test_graphs_keep_their_tasks_in_their_params_and_share_a_workspace(backend):
    from hal_ascend.graphs import AclParams

    graphs = [backend.capture(Passes(backend, requests)) for requests in (2, 1)]
    large, small = (next(iter(graph.params.record(AclParams).tasks.values())) for graph in graphs)
    assert [task.call.batch.mirror_offset for task in large + small] == [0, 1, 2] * 2
    assert len({task.event for task in large + small}) == 6
    assert len({task.workspace.data_ptr() for task in large + small}) == 1


def test_closing_gives_everything_back_even_with_a_replay_queued(npu, backend):
    passes = Passes(backend)
    before = taken(npu)
    graph = backend.capture(passes)
    assert taken(npu)[:2] == (before[0] - 1, before[1] - 3)
    graph.replay()
    graph.close()
    assert taken(npu) == before


@pytest.mark.slow
@pytest.mark.parametrize(
    ("budget", "left", "eager_ops", "words"),
    [
        ("streams", 0, (), "out of streams.*max_graphs.*207008"),
        ("streams", 2, ["attention"], "out of streams.*max_graphs.*207008"),
        ("events", 2, (), "out of events.*piecewise.*207007"),
    ],
)
def test_a_capture_over_budget_names_the_remedy_and_frees_what_it_took(npu, backend, budget, left, eager_ops, words):
    passes = Passes(backend)
    earlier = backend.capture(passes)
    setattr(npu, budget, left)
    before = taken(npu)
    with pytest.raises(hal.CaptureError, match=words):
        backend.capture(passes, eager_ops=eager_ops)
    assert taken(npu) == before
    setattr(npu, budget, 10)
    passes.check(backend.capture(passes), [7, 130])
    passes.check(earlier, [9, 3])


@pytest.mark.parametrize("error", [RuntimeError("error code is 561002"), KeyboardInterrupt()], ids=repr)
def test_an_error_inside_a_task_group_ends_the_capture(npu, backend, monkeypatch, error):
    passes = Passes(backend)
    before = taken(npu)

    def fail():
        raise type(error)(*error.args)

    before_the_second_issue(monkeypatch, fail)
    with pytest.raises(hal.CaptureError if isinstance(error, Exception) else KeyboardInterrupt):
        backend.capture(passes)
    assert taken(npu) == before
    passes.check(backend.capture(passes), [7, 130])


def test_a_capture_inside_a_capture_is_refused(backend):
    passes = Passes(backend)
    with pytest.raises(hal.CaptureError, match="inside another"):
        backend.capture(lambda: backend.capture(passes))
    passes.check(backend.capture(passes), [7, 130])


def before_the_second_issue(monkeypatch, action):
    import torch_npu

    issue, calls = torch_npu.npu_fused_infer_attention_score.out, iter(range(1000))

    def issuing(**arguments):
        if next(calls) == 1:
            action()
        return issue(**arguments)

    monkeypatch.setattr(torch_npu.npu_fused_infer_attention_score, "out", issuing)


@pytest.mark.parametrize("kind", [RuntimeError, KeyboardInterrupt])
def test_an_error_in_mid_update_leaves_the_device_running(backend, monkeypatch, kind):
    passes = Passes(backend)
    graph = backend.capture(passes)

    def fail():
        raise kind("in mid-update")

    before_the_second_issue(monkeypatch, fail)
    with pytest.raises(kind, match="in mid-update"):
        graph.replay()
    backend.fence()()
    passes.check(graph, [7, 130])


@pytest.mark.parametrize("moment", ["NPUGraph.replay", "ExternalEvent.record"])
def test_ctrl_c_just_after_a_driver_call_arrives_once_the_update_is_whole(backend, monkeypatch, moment):
    passes = Passes(backend)
    graph = backend.capture(passes)
    owner, name = getattr(torch.npu, moment.partition(".")[0]), moment.partition(".")[2]
    call = getattr(owner, name)
    outer = signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job starts with it ignored.
    try:
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(owner, name, lambda *args: (call(*args), signal.raise_signal(signal.SIGINT)))
            graph.replay()
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    finally:
        signal.signal(signal.SIGINT, outer)
    backend.fence()()
    passes.check(graph, [7, 130])


@pytest.mark.parametrize("lengths", [[0, 5], [5, 255]], ids=["too short", "past the table in the last pass"])
def test_bad_lengths_are_refused_before_the_device_waits(npu, backend, lengths):
    passes = Passes(backend)
    graph = backend.capture(passes)
    passes.mirror.copy_(torch.tensor(lengths))
    with pytest.raises(hal.HalError, match="2 host lengths from 1 to 256"):
        graph.replay()
    assert not any(queue.tasks for queue in npu.queues)
    passes.check(graph, [7, 130])


def test_lengths_that_need_more_blocks_than_the_cache_has_are_refused(backend):
    passes = Passes(backend)
    passes.cache = hal.KVCache(passes.cache.keys[:3], passes.cache.values[:3])
    passes.mirror.fill_(200)
    with pytest.raises(hal.HalError, match="add up to 4 blocks"):
        passes()
