"""The overlapped step on a device whose work runs only when the host waits for it, so that every race is lost."""

import functools
from dataclasses import replace

import pytest
import torch

import hal
from hal.graphs.buffers import StaticBuffer
from specdec import LLM, SamplingParams
from specdec.worker.runner import Runner
from tests.support import models
from tests.support.engine import engine_of
from tests.support.npu import DeviceError, emulated

# Two run at a time, so slots change hands while a step is in flight.
PROMPTS = models.random_prompts([5, 9, 3, 7])
PARAMS = [SamplingParams(seed=at, max_tokens=count, logprobs=1) for at, count in enumerate([3, 6, 4, 2])]
OPTIONS = {"dtype": "float16", "max_num_seqs": 2, "max_model_len": 32, "graph_config": {"capture_sizes": [6]}}


def generate(model, overlap):
    """On the emulated NPU with the reference ops, which read lengths on the device, as `overlap` needs."""
    with emulated() as device:
        backend = hal.load_backend("ascend")
        backend.ops, backend.capabilities = hal.Ops(), replace(backend.capabilities, overlap=overlap)
        backend.settle = lambda workload: workload
        drafter = {"method": "ngram", "num_speculative_tokens": 2}
        with LLM(model, backend=backend, speculative_config=drafter, **OPTIONS) as llm:
            executor, queued_behind = engine_of(llm).executor, []
            submit = executor.submit
            executor.submit = lambda plan: (queued_behind.append(bool(device.default.tasks)), submit(plan))[1]
            outputs = [output.outputs[0] for output in llm.generate(PROMPTS, PARAMS)]
    assert any(queued_behind[1:]) == overlap
    return [(output.token_ids, output.cumulative_logprob) for output in outputs]


@pytest.fixture(scope="module")
def in_step(tiny):
    return generate(tiny, overlap=False)


def test_overlap_changes_nothing(tiny, in_step):
    assert generate(tiny, overlap=True) == in_step


def test_staging_that_the_next_step_rewrites_is_caught_with_overlap_alone(tiny, in_step, monkeypatch):
    """Each step's own copies are sound, so waiting between steps hides the race."""
    write, submit, turns = StaticBuffer.write, Runner.submit, []

    @functools.cache
    def staging(buffer, turn, shape):
        return torch.empty(shape, dtype=buffer.spec.dtype).pin_memory()

    def racy(buffer, values, size):
        turns.append(buffer)
        buffer._pin = lambda host: staging(buffer, len(turns), host.shape).copy_(host)
        write(buffer, values, size)

    monkeypatch.setattr(StaticBuffer, "write", racy)
    monkeypatch.setattr(Runner, "submit", lambda runner, plan: (turns.clear(), submit(runner, plan))[1])
    assert generate(tiny, overlap=False) == in_step
    try:
        raced = generate(tiny, overlap=True)
    except (DeviceError, RuntimeError):  # rows went to the wrong requests, and one of them got no token
        raced = None
    assert raced != in_step
