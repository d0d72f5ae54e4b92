"""A real group of one rank, on the backend under test: its collectives are inside the graphs."""

import pytest

from specdec.frontend import frontend
from specdec.parallel.collectives import DeviceCollectives
from specdec.parallel.start import lead
from tests.support import models
from tests.support.engine import greedy


def test_collectives_are_captured_once_and_then_replayed(make_llm, backend_name, pairs, monkeypatch):
    if backend_name not in ("cpu", "cuda"):
        pytest.skip("It needs the backend's collective library.")
    model, drafter = pairs["eagle3"]
    calls = []
    for kind in ("all_reduce", "all_gather", "broadcast"):
        method = getattr(DeviceCollectives, kind)
        monkeypatch.setattr(DeviceCollectives, kind, lambda *args, f=method: calls.append(f.__name__) or f(*args))
    monkeypatch.setattr(frontend, "start", lead)
    llm = make_llm(
        model,
        sanitize=False,
        speculative_config=drafter,
        graph_config={"mode": "full"},
        max_num_seqs=2,
        max_model_len=32,
    )
    oracle = models.oracle(model)

    def run(seed):
        (prompt,) = models.random_prompts([7], seed)
        (tokens,) = models.token_ids(llm.generate(prompt, greedy(8)))
        models.assert_greedy(oracle, prompt["prompt_token_ids"], tokens)
        return tokens

    first = run(0)
    assert set(calls) == {"all_reduce", "all_gather", "broadcast"}
    calls.clear()
    # Logits reach the sampler only through the all-gather, so new and right tokens show that it ran again.
    assert run(1) != first
    assert not calls
    assert llm.stats()["eager_decode_steps"] == 0
    llm.close()
