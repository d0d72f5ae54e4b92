"""Callers that misuse sound graphs, and whether the sanitizer, a buffer or the kit catches each."""

from contextlib import nullcontext

import pytest
import torch

import hal
from hal.graphs.buffers import StaticBuffer
from tests.support.kit import failures

TARGET = hal.GraphType.TARGET
EMBEDDINGS = torch.arange(40.0).view(10, 4)


@pytest.fixture
def backend():
    return hal.load_backend("cpu", sanitize=True)


@pytest.fixture
def registry(backend):
    return hal.GraphRegistry(backend)


def embedder(registry, requests, width):
    """A graph that embeds `requests` x `width` tokens. Returns its input and output buffers."""
    tokens = registry.buffer("tokens", (16,), torch.int64, per_token=True)
    out = registry.buffer("out", (16, 4), torch.float32, per_token=True, output=True)

    def step(requests, width):
        out.view(requests * width).copy_(EMBEDDINGS[tokens.view(requests * width)])

    registry.register(TARGET, step, [(requests, width)])
    return tokens, out


def test_the_sanitizer_catches_a_graph_size_that_is_not_whole_requests(registry):
    tokens, out = embedder(registry, requests=3, width=3)
    tokens.write([1, 2, 3, 4, 5, 6], hal.CapturePlan([8], tokens_per_request=3).padded(6))
    registry.run(TARGET, 3, 3, real=2)
    assert torch.equal(out.view(6), EMBEDDINGS[1:7])

    tokens.write([1, 2, 3, 4, 5, 6], 8)
    with pytest.raises(hal.CaptureError, match=r"(?s)test_broken_callers\.py.*past its padded size"):
        registry.run(TARGET, 3, 3, real=2)


def test_the_sanitizer_catches_state_not_padded_to_the_graphs_batch(registry):
    slots, state = registry.buffer("slots", (4,), torch.int64), torch.zeros(5)

    def step(requests, width):
        state[slots.view(requests)] += 1

    registry.register(TARGET, step, [(4, 1)])
    slots.write([1, 2, 3, 4], 4)
    registry.run(TARGET, 4, 1)
    slots.write([1, 2, 3], 3)  # On a device, slot 4 would advance while its request sits the step out.
    with pytest.raises(hal.CaptureError, match="past its padded size"):
        registry.run(TARGET, 4, 1, real=3)
    assert state[4] == 1


def test_a_buffer_refuses_values_along_the_wrong_dimension(registry):
    positions = registry.buffer("positions", (3, 8), torch.int64)  # The batch is dimension 1, not the default 0.
    with pytest.raises(hal.HalError, match="dimension 0 follows the batch"):
        positions.write(torch.ones(3, 2), 2)


def test_the_sanitizer_catches_a_buffer_sliced_along_the_wrong_dimension(registry):
    positions = registry.buffer("positions", (3, 8), torch.int64, dim=1)

    def step(requests, width):
        EMBEDDINGS[positions.tensor[:requests]]

    registry.register(TARGET, step, [(4, 1)])
    positions.write(torch.ones(3, 4), 4)
    with pytest.raises(hal.CaptureError, match="past its padded size"):
        registry.run(TARGET, 4, 1)


def test_poison_shows_a_padded_rows_output_being_used(registry):
    tokens, out = embedder(registry, requests=4, width=1)
    tokens.write([1, 2, 3], 4)
    registry.run(TARGET, 4, 1, real=3)
    assert out.view(4).isnan().all(1).tolist() == [False, False, False, True]


def test_the_sanitizer_catches_a_length_frozen_at_capture(backend):
    request = {"length": 2}
    graph = backend.capture(lambda: EMBEDDINGS[: request["length"]].sum())
    request["length"] = 3
    with pytest.raises(hal.CaptureError, match="baked"):
        graph.replay()


def test_the_sanitizer_catches_an_input_replaced_instead_of_rewritten(backend):
    inputs = {"tokens": torch.tensor([1, 2])}
    graph = backend.capture(lambda: EMBEDDINGS[inputs["tokens"]])
    inputs["tokens"] = torch.tensor([3, 4])
    with pytest.raises(hal.CaptureError, match="dropped or replaced"):
        graph.replay()


def test_the_sanitizer_catches_a_result_held_across_another_graphs_replay(backend):
    target, draft = backend.capture(lambda: EMBEDDINGS + 1), backend.capture(lambda: EMBEDDINGS * 2)
    logits = target.replay()
    draft.replay()
    with pytest.raises(hal.CaptureError, match="overwr"):
        logits.sum()


def cpu():
    return hal.load_backend("cpu")


def test_the_kit_catches_padding_that_writes_to_a_live_slot(monkeypatch):
    def leave_stale_rows(buffer, values, size):
        buffer.view(len(values)).copy_(values)

    monkeypatch.setattr(StaticBuffer, "write", leave_stale_rows)
    assert "Replay reached live state" in failures(cpu, "graphs/batches !real-")["graphs/batches/padded"]


def test_the_kit_catches_padding_whose_block_table_names_a_live_block(monkeypatch):
    buffer = hal.GraphRegistry.buffer
    monkeypatch.setattr(
        hal.GraphRegistry,
        "buffer",
        lambda self, name, *a, **traits: buffer(self, name, *a, pad=name == "table", **traits),
    )
    assert "Replay reached live state" in failures(cpu, "graphs/batches !real-")["graphs/batches/padded"]


def test_the_kit_catches_capture_on_live_requests(monkeypatch):
    monkeypatch.setattr(hal.GraphRegistry, "_padding_only", nullcontext)
    assert "Capture reached live state" in failures(cpu, "graphs/capture")["graphs/capture/leaves-no-trace"]
