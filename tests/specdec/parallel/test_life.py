"""Interrupts, deaths and disagreements: an error where one is due, and no process left behind."""

import gc
import re
import signal
import subprocess
import sys

import pytest

from specdec import LLM, SamplingParams, SpecdecError
from specdec.worker import loading
from specdec.worker.memory import MemoryBudget
from specdec.worker.runner import Runner
from tests.support import models
from tests.support.engine import greedy
from tests.support.parallel import OPTIONS, PROMPTS, gone, running, wait_until_gone, workers
from tests.support.waiting import PATIENCE, until

pytestmark = pytest.mark.slow

SCRIPT = """
import sys
from specdec import LLM
llm = LLM(sys.argv[1], backend="cpu", dtype="float64", tensor_parallel_size=2)
print(len(llm.generate("Hi")), flush=True)
sys.stdin.read()
"""


def before_next_decode(monkeypatch, action):
    """On rank 0, after the others were sent the step and before its first collective."""
    decode = Runner._write_decodes

    def once(*args):
        monkeypatch.setattr(Runner, "_write_decodes", decode)
        action()
        return decode(*args)

    monkeypatch.setattr(Runner, "_write_decodes", once)


def test_ranks_stay_in_step_until_the_llm_is_collected(tiny, tiny_draft, tiny_oracle, monkeypatch):
    # The depth follows rank 0's clock, and rank 0 alone finds room for only 20 blocks.
    monkeypatch.setattr(MemoryBudget, "_sizes", lambda self, free: (20, 0))
    options = OPTIONS | {"dtype": "float32", "speculative_config": {"model": tiny_draft}, "block_size": 4}
    llm = LLM(tiny, tensor_parallel_size=2, **options)
    (worker,) = workers()
    assert {each.laddr.ip for each in worker.net_connections()} == {"127.0.0.1"}

    before_next_decode(monkeypatch, lambda: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        llm.generate(PROMPTS, greedy())
    # Unseeded, and with a plan that is longer than one message.
    long = SamplingParams(n=4, logit_bias=dict.fromkeys(range(models.VOCABULARY), 1 / 3))
    assert len({tuple(tokens) for tokens in models.token_ids(llm.generate(PROMPTS[0], long))}) > 1
    for prompt, tokens in zip(PROMPTS, models.token_ids(llm.generate(PROMPTS, greedy(24))), strict=True):
        models.assert_greedy(tiny_oracle, prompt["prompt_token_ids"], tokens)

    del llm
    gc.collect()
    assert not worker.is_running()


def test_a_worker_that_dies_in_mid_step_ends_the_rest(tmp_path, monkeypatch):
    model = models.make_model(tmp_path, hidden_size=48, num_attention_heads=6, num_key_value_heads=3)
    with LLM(model, tensor_parallel_size=3, **OPTIONS) as llm:
        started = sorted(workers(), key=lambda worker: worker.cmdline())
        before_next_decode(monkeypatch, started[1].kill)
        for _ in range(2):
            with pytest.raises(SpecdecError, match="3 ranks have stopped, because rank 2 was ended by SIGKILL"):
                llm.generate(PROMPTS, greedy())
            assert not any(worker.is_running() for worker in started)


def test_a_workers_refusal_is_reported_by_rank_0(tiny, monkeypatch):
    terms = loading._terms
    monkeypatch.setattr(loading, "_terms", lambda *args: terms(*args) | {"drafter": "other"})
    with pytest.raises(SpecdecError, match="Rank 1 has drafter None, and rank 0 has 'other'"):
        LLM(tiny, tensor_parallel_size=2, **OPTIONS)
    assert not workers()


def test_a_script_needs_no_main_guard_and_killing_it_ends_its_worker(tiny, tmp_path, monkeypatch):
    (script := tmp_path / "script.py").write_text(SCRIPT)
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with running(sys.executable, script, tiny, **pipes) as process:
        assert process.stdout.readline() == "1\n"
        (worker,) = workers(process.pid)
        assert list(tmp_path.glob("specdec-*"))
        process.kill()
        wait_until_gone([worker])
        assert "rank 0 has ended" in process.stderr.read()
    assert not list(tmp_path.glob("specdec-*"))


def test_an_idle_server_exits_when_its_worker_dies(tiny):
    pytest.importorskip("fastapi")
    flags = "--backend=cpu", "--dtype=float64", "--tensor-parallel-size=2", "--port=0", f"--model={tiny}"
    with running(sys.executable, "-m", "specdec", "serve", *flags, stderr=subprocess.PIPE) as server:
        assert any(re.search(r"http://127\.0\.0\.1:\d+", line) for line in server.stderr)
        (worker,) = workers(server.pid)
        worker.kill()
        until(lambda: gone(server))
        assert server.wait(PATIENCE) == 1
        assert "rank 1 was ended by SIGKILL" in server.stderr.read()
