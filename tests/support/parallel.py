"""Requests that use every field of a plan, and handles on real processes."""

from contextlib import contextmanager, suppress

import psutil

from specdec import SamplingParams
from tests.support import models
from tests.support.waiting import until

OPTIONS = {"backend": "cpu", "dtype": "float64", "max_num_seqs": 4, "max_model_len": 64, "memory_utilization": 0.5}
# Prompts are read in chunks, and the cache is small enough to preempt.
TIGHT = OPTIONS | {"max_num_batched_tokens": 24, "block_size": 4, "num_blocks": 16}
PROMPTS = models.random_prompts([5, 30, 9, 14])
PARAMS = [
    SamplingParams(temperature=0, max_tokens=10, logprobs=3),
    SamplingParams(seed=1, temperature=4, max_tokens=10, top_k=90, top_p=0.99, repetition_penalty=1.3),
    SamplingParams(seed=2, temperature=4, max_tokens=10, n=2, logit_bias={7: 9.0}, stop_token_ids=[7], min_tokens=3),
    SamplingParams(seed=3, temperature=4, max_tokens=10, frequency_penalty=0.5),
]


def summary(outputs):
    """Plain data. The counts change if the drafter is wrong, even where the tokens do not."""
    return [[each.token_ids, each.drafted_tokens, each.accepted_tokens] for out in outputs for each in out.outputs]


def workers(parent=None):
    found = []
    for child in psutil.Process(parent).children(recursive=True):
        with suppress(psutil.Error):
            if "specdec.parallel" in child.cmdline():
                found.append(child)
    return found


def gone(process):
    """An orphan stays a zombie in a container whose first process reaps none."""
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def wait_until_gone(processes):
    until(lambda: all(map(gone, processes)))


@contextmanager
def running(*command, **options):
    """Leaves none of the command's processes behind, even when the test fails."""
    process = psutil.Popen([str(part) for part in command], text=True, **options)
    try:
        yield process
    finally:
        with suppress(psutil.Error):
            for each in [*process.children(recursive=True), process]:
                each.kill()
        process.communicate()
