"""Chunks, the prefix cache, preemption and failures, with a model."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from specdec import LLM, SamplingParams, SpecdecError
from specdec.drafters.base import Drafter
from specdec.engine.scheduler import Scheduler
from tests.support.engine import backend_with, engine_of, greedy, step_of, worker_of
from tests.support.models import assert_greedy, oracle, random_prompts, token_ids

SMALL = {"block_size": 4, "num_blocks": 16, "max_model_len": 48, "max_num_batched_tokens": 16, "max_num_seqs": 4}


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("method", [None, "ngram", "draft_model"])
def test_preempted_requests_give_the_tokens_of_solo_runs(make_llm, tiny, tiny_draft, backend_name, method, overlap):
    drafter = method and {
        "method": method,
        "num_speculative_tokens": 3,
        "model": None if method == "ngram" else tiny_draft,
    }
    prompts = random_prompts([10, 10, 3, 21, 10, 6, 14])
    params = [
        SamplingParams(
            seed=at, max_tokens=24, frequency_penalty=-0.5, repetition_penalty=1.2, stop_token_ids=[at], logprobs=0
        )
        for at in range(7)
    ]
    roomy = make_llm(tiny, False, enable_prefix_caching=False).generate(prompts, params)
    llm = make_llm(tiny, backend=backend_with(backend_name, overlap=overlap), speculative_config=drafter, **SMALL)
    outputs = llm.generate(prompts, params)

    assert token_ids(outputs) == token_ids(roomy)
    for ours, theirs in zip(outputs, roomy, strict=True):
        assert ours.outputs[0].cumulative_logprob == pytest.approx(theirs.outputs[0].cumulative_logprob, abs=1e-3)
    assert llm.stats()["preemptions"] > 0
    assert llm.stats()["free_blocks"] == 16


def test_draft_logits_match_a_cache_free_pass(make_llm, tiny, tiny_draft, monkeypatch):
    """Through rejections, full acceptance, chunk edges, prefix hits and preemptions."""
    seen, extend = [], Drafter.extend

    def watched(self, drafts, logits, rows):
        for slot, start, pending, row in zip(rows.slots, rows.starts, drafts, logits, strict=True):
            if start + 1 + len(pending) < self.slots.limits[slot]:
                seen.append((torch.cat([self.slots.tokens[slot, : start + 1], pending]).cpu(), row.cpu()))
        return extend(self, drafts, logits, rows)

    monkeypatch.setattr(Drafter, "extend", watched)
    llm = make_llm(
        tiny,
        speculative_config={"model": tiny_draft, "num_speculative_tokens": 3},
        graph_config={"mode": "none"},
        **SMALL,
    )
    first = llm.generate(random_prompts([10, 19, 8, 13]), greedy(16))[-1]
    llm.generate({"prompt_token_ids": first.prompt_token_ids + first.outputs[0].token_ids}, greedy(6))

    stats, model = llm.stats(), oracle(tiny_draft)
    assert min(stats["preemptions"], stats["prefix_cache_hit_tokens"], stats["accepted_per_position"][2]) > 0
    assert stats["accepted_tokens"] < stats["drafted_tokens"]
    for tokens, logits in seen:
        with torch.no_grad():
            torch.testing.assert_close(logits, model(tokens[None]).logits[0, -1], atol=2e-4, rtol=0)


@pytest.mark.parametrize("enabled", [True, False])
def test_a_second_turn_reuses_the_first(make_llm, tiny, tiny_oracle, enabled):
    llm = make_llm(tiny, block_size=4, enable_prefix_caching=enabled, speculative_config={"method": "ngram"})
    (first,) = llm.generate(random_prompts([14]), greedy(9))
    prompt = [*first.prompt_token_ids, *first.outputs[0].token_ids, 1, 2, 3]
    assert_greedy(tiny_oracle, prompt, token_ids(llm.generate({"prompt_token_ids": prompt}, greedy()))[0])
    assert llm.stats()["prefix_cache_hit_tokens"] == (20 if enabled else 0)


@pytest.mark.parametrize("error", [KeyboardInterrupt, RuntimeError])
@pytest.mark.parametrize("place", ["schedule", "complete", "submit"])
def test_the_same_llm_works_after_a_failure(make_llm, tiny, tiny_draft, error, place):
    llm, prompts = (
        make_llm(tiny, False, speculative_config={"model": tiny_draft, "num_speculative_tokens": 3}, **SMALL),
        random_prompts([9, 5, 20]),
    )
    expected = token_ids(llm.generate(prompts, greedy()))
    owner = worker_of(llm).runner if place == "submit" else engine_of(llm).scheduler
    real, calls = getattr(owner, place), iter(range(1000))

    def failing(*args):
        result = real(*args)
        if next(calls) == 3:
            raise error
        return result

    setattr(owner, place, failing)
    with pytest.raises(error):
        llm.generate(prompts, greedy())
    assert llm.stats()["free_blocks"] == 16
    assert token_ids(llm.generate(prompts, greedy())) == expected


def test_closing_a_stream_frees_its_blocks_and_spares_its_neighbour(make_llm, tiny, tiny_oracle):
    llm = make_llm(tiny, **SMALL)
    left, kept = (llm.stream(prompt, greedy(20)) for prompt in random_prompts([9, 5]))
    next(left), next(kept), next(left)
    held = 16 - llm.stats()["free_blocks"]
    left.close()
    assert 0 < 16 - llm.stats()["free_blocks"] < held
    output = list(kept)[-1].output
    assert_greedy(tiny_oracle, output.prompt_token_ids, output.outputs[0].token_ids)


@pytest.mark.parametrize("moment", ["_decode", "_prefill", "complete"])
def test_an_abandoned_stream_may_be_collected_in_the_middle_of_a_step(make_llm, tiny, tiny_oracle, monkeypatch, moment):
    llm, (first, second) = make_llm(tiny, **SMALL), random_prompts([9, 5])
    abandoned, original = [llm.stream(first, greedy(20))], getattr(Scheduler, moment)
    next(abandoned[0])

    def collecting(*arguments):
        abandoned.clear()
        return original(*arguments)

    monkeypatch.setattr(Scheduler, moment, collecting)
    (output,) = llm.generate(second, greedy(3))
    assert_greedy(tiny_oracle, output.prompt_token_ids, output.outputs[0].token_ids)
    assert llm.stats()["free_blocks"] == 16


def test_threads_share_one_llm(make_llm, tiny):
    llm, prompts = make_llm(tiny, False, speculative_config={"method": "ngram"}), random_prompts(range(3, 11))
    with ThreadPoolExecutor(4) as pool:
        outputs = list(pool.map(lambda prompt: llm.generate(prompt, greedy())[0], prompts))
    assert token_ids(outputs) == token_ids(llm.generate(prompts, greedy()))


def test_inference_mode_does_not_matter(make_llm, tiny):
    with torch.inference_mode():
        llm = make_llm(tiny)
        inside = token_ids(llm.generate("abc", greedy()))
    assert token_ids(llm.generate("abc", greedy())) == inside


@pytest.mark.parametrize("how", ["close", "collect"])
def test_closing_or_dropping_an_llm_frees_its_tensors(tiny, backend_name, how):
    llm = LLM(
        tiny, backend=backend_name, max_num_seqs=1, speculative_config={"model": tiny, "num_speculative_tokens": 3}
    )
    llm.generate("abc", greedy(3))
    tensors = [
        weakref.ref(step_of(llm).model.embedding.weight),
        weakref.ref(step_of(llm).model.layers[0].mixer.cache.keys),
    ]
    if how == "close":
        with llm:
            pass
        with pytest.raises(SpecdecError, match="closed"):
            llm.generate("abc")
    else:
        del llm
    gc.collect()
    assert [tensor() for tensor in tensors] == [None, None]
