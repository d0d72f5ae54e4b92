"""A forked child works or raises a SpecdecError, and its exit leaves the parent's engine as it was."""

import json
import subprocess
import sys

import pytest

from tests.support import models
from tests.support.parallel import running

pytestmark = pytest.mark.slow

# Each child leaves by `sys.exit`, so that exit handlers and destructors run. A hang ends it with a traceback.
SCRIPT = """
import asyncio, faulthandler, json, os, sys, threading
import torch
from specdec import LLM, SamplingParams, SpecdecError

torch.set_num_threads(2)
PROMPT, PARAMS = {"prompt_token_ids": list(range(40))}, SamplingParams(temperature=0, max_tokens=4)

def load(ranks=1):
    return LLM(sys.argv[1], backend="cpu", max_num_seqs=2, memory_utilization=0.5, tensor_parallel_size=ranks)

def generate(llm):
    return llm.generate(PROMPT, PARAMS)[0].outputs[0].token_ids

def astream(llm):
    async def read():
        return [token async for delta in llm.astream(PROMPT, PARAMS) for token in delta.token_ids]
    return asyncio.run(read())

def say(label, call):
    try:
        result = call()
    except SpecdecError as error:
        result = str(error)
    print(json.dumps([label, result]), flush=True)

def in_child(label, llm):
    if child := os.fork():
        return say(f"{label} exit", lambda: os.waitpid(child, 0)[1])
    faulthandler.dump_traceback_later(120, exit=True)
    say(f"{label} generate", lambda: generate(llm))
    say(f"{label} astream", lambda: astream(llm))
    say(f"{label} new", lambda: generate(load()))
    llm.close()
    sys.exit()

for label, ranks in (("alone", 1), ("sharded", 2)):
    llm = load(ranks)
    say(f"{label} before", lambda: generate(llm) + astream(llm))
    asyncio.run(llm._frontend.stepper.stats())  # waits until that thread has left the engine
    in_child(label, llm)
    if ranks == 1:
        executor, inside, go = llm._frontend.engine.executor, threading.Event(), threading.Event()
        submit = executor.submit
        executor.submit = lambda plan: (inside.set(), go.wait(), submit(plan))[-1]
        threading.Thread(target=generate, args=[llm], daemon=True).start()
        inside.wait()
        in_child("busy", llm)
        go.set()
    say(f"{label} after", lambda: astream(llm) + generate(llm))
"""


def test_a_forked_child(tmp_path):
    model = models.make_model(tmp_path, hidden_size=256, intermediate_size=512)  # wide enough to use both threads
    with running(sys.executable, "-c", SCRIPT, model, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as parent:
        out, err = parent.communicate(timeout=300)
        assert parent.returncode == 0, err
    assert "Traceback" not in err
    said = dict(map(json.loads, out.splitlines()))
    tokens = said["alone generate"]
    models.assert_greedy(models.oracle(model), list(range(40)), tokens)
    assert said["alone astream"] == tokens
    for call in ("generate", "astream"):
        assert "another thread was using it" in said[f"busy {call}"]
        assert "ranks are the parent's" in said[f"sharded {call}"]
    for child in ("alone", "busy", "sharded"):
        assert (said[f"{child} new"], said[f"{child} exit"]) == (tokens, 0)
    for parent in ("alone", "sharded"):
        assert said[f"{parent} before"] == said[f"{parent} after"] == 2 * tokens
