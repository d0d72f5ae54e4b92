"""Faults that real Ascend engines have shipped, put into the real backend. The kit must catch each on the emulator."""

from dataclasses import replace
from functools import partial

import pytest
import torch

import hal
from hal.conformance import Status, select
from specdec.conformance.suite import CASES


def draft_updated_with_the_targets_lengths(patch, graphs, torch_npu):
    lengths = graphs._lengths
    patch(graphs, "_lengths", lambda tasks: lengths([target_tasks(tasks)[0]] * len(tasks)))
    target_tasks = remember_the_target(patch, graphs)


def draft_updated_with_the_targets_tasks(patch, graphs, torch_npu):
    update = graphs.AclRecording._update

    def with_the_targets(self, tasks, _):
        update(self, target_tasks(tasks), graphs._lengths(target_tasks(tasks)))

    patch(graphs.AclRecording, "_update", with_the_targets)
    target_tasks = remember_the_target(patch, graphs)


def remember_the_target(patch, graphs):
    """One store for every graph type, as when a drafter has no parameters of its own."""
    store, end = [], graphs.AclRecording.end

    def remembering(self):
        end(self)
        if self._params.graph_type is hal.GraphType.TARGET:
            store[:] = self.tasks

    patch(graphs.AclRecording, "end", remembering)
    return lambda own: store or own


def draft_lengths_not_advanced_after_step_one(patch, graphs, torch_npu):
    lengths = graphs._lengths
    patch(graphs, "_lengths", lambda tasks: lengths([*tasks[:2], *tasks[1:2] * (len(tasks) - 2)]))


def lengths_frozen_at_capture(patch, graphs, torch_npu):
    patch(graphs, "_reissue", lambda task, lengths, stream: None)


def last_event_not_recorded(patch, graphs, torch_npu):
    update = graphs.AclRecording._update
    patch(graphs.AclRecording, "_update", lambda self, tasks, lengths: update(self, tasks[:-1], lengths[:-1]))


def no_wait_before_the_update(patch, graphs, torch_npu):
    patch(torch_npu.npu.Stream, "wait_stream", lambda self, stream: None)


def wait_after_the_replay(patch, graphs, torch_npu):
    update = graphs.AclRecording._update

    def late(self, tasks, lengths):
        self._recorder.update_stream.wait_stream(torch_npu.npu.current_stream())
        update(self, tasks, lengths)

    patch(graphs.AclRecording, "_update", late)


def event_not_reset(patch, graphs, torch_npu):
    patch(torch_npu.npu.ExternalEvent, "reset", lambda self, stream: None)


def scratch_slots_written(patch, graphs, torch_npu):
    patch("hal_ascend.rope.BLOCK_SIZE", 0)


def window_one_too_wide(patch, graphs, torch_npu):
    def widened(*fields):
        call = graphs.AttentionCall(*fields)
        return replace(call, window=call.window + 1)

    patch("hal_ascend.attention_ops.AttentionCall", widened)


def workspace_too_small(patch, graphs, torch_npu):
    patch(graphs.Recorder, "workspace", lambda self, needed: needed[: len(needed) // 2])


def pool_reused_after_its_last_graph(patch, graphs, torch_npu):
    handle = torch_npu.npu.graph_pool_handle()
    patch(torch_npu.npu, "graph_pool_handle", lambda: handle)


def fence_that_does_not_wait(patch, graphs, torch_npu):
    patch("hal_ascend.backend.AscendBackend.fence", hal.Backend.fence)


def slots_dropped_by_a_boolean_index(patch, graphs, torch_npu):
    scatter = torch_npu.npu_scatter_pa_kv_cache

    def filtered(keys, values, key_cache, value_cache, slots, **options):
        kept = torch.ge(slots, 0)
        scatter(keys[kept], values[kept], key_cache, value_cache, slots[kept], **options)

    patch(torch_npu, "npu_scatter_pa_kv_cache", filtered)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "words", "symptom"),
    [
        (draft_updated_with_the_targets_lengths, "draft-then-target", "The draft graph's replay"),
        (draft_updated_with_the_targets_tasks, "draft-then-target", "hangs"),
        (draft_lengths_not_advanced_after_step_one, "lengths/draft-steps", "The draft graph's replay"),
        (lengths_frozen_at_capture, "lengths/decode", "The target graph's replay"),
        (last_event_not_recorded, "lengths/draft-steps", "an event that nothing records"),
        (no_wait_before_the_update, "engine/plain/full !decode", "before the replay that needed the last update"),
        (wait_after_the_replay, "lengths/decode", "hangs"),
        (event_not_reset, "lengths/decode", "recorded while still set"),
        (scratch_slots_written, "rope_cache/verify-padded/float16", "duplicate slots"),
        (window_one_too_wide, "attention/window/float16", "The output of request"),
        (workspace_too_small, "lengths/decode", "workspace is too small"),
        (pool_reused_after_its_last_graph, "after-close", "use_count"),
        (fence_that_does_not_wait, "transfers", "not complete after the fence"),
        (slots_dropped_by_a_boolean_index, "lengths/decode", "107027"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_a_broken_backend_fails_the_kit(npu, monkeypatch, fault, words, symptom):
    import torch_npu

    from hal_ascend import graphs

    (case,) = select(CASES, words)
    fault(monkeypatch.setattr, graphs, torch_npu)
    result = case.run(partial(hal.load_backend, "ascend"))
    assert result.status is Status.FAILED
    assert symptom in result.trace
