"""The order in which the host queues steps and reads them."""

import itertools
from dataclasses import replace

import pytest

from specdec import SamplingParams
from tests.support.engine import backend_with, worker_of
from tests.support.models import random_prompts


@pytest.mark.parametrize(("overlap", "order"), [(False, "Q0 R0 Q1 R1 Q2 R2"), (True, "Q0 Q1 R0 Q2 R1 R2")])
def test_with_overlap_a_step_is_queued_before_the_last_is_read(make_llm, tiny, backend_name, overlap, order):
    llm = make_llm(tiny, backend=backend_with(backend_name, overlap=overlap))
    runner, steps, events = worker_of(llm).runner, itertools.count(), []
    submit = runner.submit

    def logged(plan):
        queued, step = submit(plan), next(steps)
        events.append(f"Q{step}")
        return replace(queued, wait=lambda: (events.append(f"R{step}"), queued.wait()))

    runner.submit = logged
    llm.generate(random_prompts([4]), SamplingParams(max_tokens=3))
    assert events == order.split()
