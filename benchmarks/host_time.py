"""What the host spends on a step of 256 requests: scheduling, detokenising and streaming, with no device under it.

    python benchmarks/host_time.py [--profile]

An accelerator waits whenever this is longer than its own step.
"""

import argparse
import cProfile
import statistics
import time
from collections.abc import Callable
from contextlib import nullcontext
from itertools import pairwise, product
from unittest.mock import patch

import torch

from specdec import LLM, SamplingParams
from specdec.engine.depth import DepthChooser
from specdec.engine.plan import StepPlan, StepResult
from specdec.models.source import ModelSource
from specdec.worker.buffers import Results
from specdec.worker.worker import LocalExecutor

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
REQUESTS, TOKENS = 256, 96
OPTIONS = {"load_format": "dummy", "max_num_seqs": REQUESTS, "max_model_len": 128, "max_num_batched_tokens": 4096}
ROWS = torch.tensor([[1, 0, 1000 + at, 0] for at in range(REQUESTS)])


def submit(executor: LocalExecutor, plan: StepPlan) -> Callable[[], StepResult]:
    slots = [*plan.decode_slots, *(chunk.slot for chunk in plan.prefills)]
    return lambda: StepResult(dict(zip(slots, Results(ROWS[: len(slots)], 1).read(), strict=True)))


def step_ms(llm: LLM) -> float:
    params = SamplingParams(temperature=0, max_tokens=TOKENS, ignore_eos=True)
    deltas = llm.stream([{"prompt_token_ids": [1000] * 4}] * REQUESTS, params)
    marks = [time.perf_counter() for delta in deltas if delta.prompt_index == 0]
    return 1000 * statistics.median(later - earlier for earlier, later in pairwise(marks))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--profile", action="store_true")
    profiling = parser.parse_args().profile
    # A resting drafter: the depth is held at 0, and the engine still prices its catch-up in each step.
    with patch.object(LocalExecutor, "submit", submit), patch.object(DepthChooser, "choose", lambda *_: 0):
        for text, drafter in product((False, True), (None, {"model": MODEL})):
            tokenizer = nullcontext() if text else patch.object(ModelSource, "tokenizer", None)
            with tokenizer, LLM(MODEL, backend="cpu", speculative_config=drafter, **OPTIONS) as llm:
                title = f"{'resting drafter' if drafter else 'plain'}, {'with text' if text else 'ids alone'}"
                print(f"{title:28} {min(step_ms(llm) for _ in range(7)):.2f} ms a step")
                if profiling:
                    cProfile.runctx("step_ms(llm)", globals(), locals(), sort="tottime")


if __name__ == "__main__":
    main()
