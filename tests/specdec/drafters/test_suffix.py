"""Suffix lookup through the engine, and its store of answers."""

import pytest
import torch

import hal
from specdec import SamplingParams
from specdec.drafters import suffix_store
from specdec.drafters.suffix_store import LEAD, AnswerStore
from specdec.state.slots import Slots
from tests.support.engine import backend_with, greedy, step_of
from tests.support.models import random_prompts, token_ids

SAMPLED = SamplingParams(seed=3, temperature=50, max_tokens=24)  # It hardly repeats itself, but a second run does.


def suffix(k=7, **more):
    return {"method": "suffix", "num_speculative_tokens": k, **more}


def counts(output):
    return output.drafted_tokens, output.accepted_tokens, output.outputs[0].decode_steps


@pytest.mark.parametrize(("k", "share", "overlap"), [(15, False, False), (3, True, True), ("auto", True, False)])
def test_the_output_is_plain_decoding_s(make_llm, tiny, backend_name, k, share, overlap):
    prompts = random_prompts([9, 4, 17, 1, 6])
    params = [greedy(40), *(SamplingParams(seed=at, max_tokens=30, top_k=2, stop_token_ids=[at]) for at in range(4))]
    plain = token_ids(make_llm(tiny, False).generate(prompts, params))
    options = {"backend": backend_with(backend_name, overlap=True)} if overlap else {}
    llm = make_llm(tiny, False, speculative_config=suffix(k, share_across_requests=share), max_num_seqs=2, **options)
    assert token_ids(llm.generate(prompts, params)) == token_ids(llm.generate(prompts, params)) == plain
    assert llm.stats()["eager_decode_steps"] == 0
    assert k == "auto" or llm.stats()["accepted_tokens"] > 0  # what `auto` drafts depends on the clock


@pytest.mark.parametrize("slots", [1, 4])
def test_another_request_s_text_does_not_reach_the_drafts(make_llm, tiny, slots):
    """The same answer lies past the length in a reused slot, or grows in the slots beside it."""
    llm, prompts = make_llm(tiny, False, speculative_config=suffix(), max_num_seqs=slots), random_prompts([6])
    (alone,) = llm.generate(prompts, SAMPLED)
    ahead = {"prompt_token_ids": alone.prompt_token_ids + alone.outputs[0].token_ids}
    _, *later = llm.generate([ahead, *prompts * 3], SAMPLED)
    assert alone.accepted_tokens < 4
    assert [counts(output) for output in later] == [counts(alone)] * 3
    assert step_of(llm).drafter.store is None


def test_a_shared_answer_drafts_the_next_request(make_llm, tiny):
    llm = make_llm(tiny, speculative_config=suffix(share_across_requests=True), max_num_seqs=1)
    first, second = llm.generate(random_prompts([12]) * 2, SAMPLED)
    assert first.accepted_tokens < 4
    assert second.accepted_tokens >= 18
    stored = [token for token in step_of(llm).drafter.store.tokens.tolist() if token >= 0]
    assert stored == first.prompt_token_ids[-LEAD:] + first.outputs[0].token_ids


@pytest.fixture
def remember(monkeypatch):
    """Adds an answer to a store of 16 tokens, which keeps 6 of each, and returns the store's tokens."""
    monkeypatch.setattr(suffix_store, "SIZE", 16)
    monkeypatch.setattr(suffix_store, "LONGEST", 6)
    slots = Slots(hal.load_backend("cpu"), 1, capacity=20, block_size=4, vocabulary=8, groups=1, images=False)
    store = AnswerStore(slots)
    memory = store.tokens.data_ptr()

    def remember(prompt, answer):
        slots.tokens[1] = torch.tensor([*prompt, *answer, *[99] * 21][:21])
        slots.lengths[1], slots.sampling.prompt_lengths[1] = len(prompt) + len(answer), len(prompt)
        store.add(1)
        assert store.tokens.data_ptr() == memory
        return store.tokens.tolist()

    return remember


def test_the_store_is_a_ring_of_answers_after_their_prompts_last_tokens(remember):
    assert remember([1, 2, 3, 4, 5, 6], [7, 8]) == [3, 4, 5, 6, 7, 8] + [-1] * 10
    assert remember([10], [11, 12]) == [3, 4, 5, 6, 7, 8, -1, 10, 11, 12] + [-1] * 6
    assert remember([20, 21], [22, 23, 24, 25, 26]) == [25, 26, -1, 6, 7, 8, -1, 10, 11, 12, -1, 20, 21, 22, 23, 24]


def test_only_the_start_of_a_long_answer_is_stored(remember):
    assert remember(range(5), range(5, 20)) == [*range(1, 11)] + [-1] * 6
