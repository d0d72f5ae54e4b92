"""Sampled output is the target's own, whatever drafts it."""

import itertools
from collections import Counter

import pytest
import torch
from scipy.stats import chisquare

from specdec import SamplingParams
from specdec.worker import step
from tests.support.engine import greedy
from tests.support.models import make_model, oracle, random_prompts, token_ids

OPTIONS = [
    {"temperature": 0.8},
    {"temperature": 1.3, "top_k": 5},
    {"top_p": 0.7, "repetition_penalty": 1.4},
    {"min_p": 0.2, "frequency_penalty": -0.7, "presence_penalty": 0.6},
    {"top_k": 20, "top_p": 0.9, "logit_bias": {7: 4.0, 9: -100}, "stop_token_ids": [7], "min_tokens": 6, "n": 2},
]


def drafter(method, draft, k):
    return {"method": method, "model": draft if method == "draft_model" else None, "num_speculative_tokens": k}


@pytest.mark.parametrize(("method", "k"), [("ngram", 1), ("ngram", 5), ("draft_model", 1), ("draft_model", 4)])
def test_seeded_tokens_are_the_same_for_every_drafter_and_batch(make_llm, tiny, tiny_draft, method, k):
    prompts = random_prompts([8, 5, 12, 3, 9])
    params = [SamplingParams(seed=at, max_tokens=14, **options) for at, options in enumerate(OPTIONS)]
    plain = make_llm(tiny, sanitize=False)
    alone = [tokens for one in zip(prompts, params, strict=True) for tokens in token_ids(plain.generate(*one))]
    llm = make_llm(tiny, speculative_config=drafter(method, tiny_draft, k), graph_config={"capture_sizes": [48]})
    assert token_ids(llm.generate(prompts, params)) == alone
    assert alone[-1] != alone[-2]


def test_a_drafter_uses_the_requests_options_and_noise(make_llm, tiny):
    """The target as its own drafter is then always right."""
    llm = make_llm(
        tiny, speculative_config={"model": tiny, "num_speculative_tokens": 3}, graph_config={"capture_sizes": [24]}
    )
    params = [SamplingParams(seed=1, max_tokens=14, **options) for options in OPTIONS[:4]]
    outputs = llm.generate(random_prompts([8, 5, 12, 3]), params)
    assert all(output.accepted_tokens == output.drafted_tokens > 0 for output in outputs)


def test_a_seed_does_not_depend_on_earlier_traffic(make_llm, tiny, tiny_draft):
    llm = make_llm(tiny, False, dtype="float64", speculative_config={"model": tiny_draft, "num_speculative_tokens": 3})
    prompt, others = random_prompts([6])[0], random_prompts([4] * 50, seed=1)
    seven, eight = (SamplingParams(temperature=0.8, seed=seed) for seed in (7, 8))
    fresh = token_ids(llm.generate(prompt, seven))
    llm.generate(others, SamplingParams(max_tokens=3))
    assert token_ids(llm.generate(prompt, seven)) == fresh
    assert token_ids(llm.generate([*others[:7], prompt], [SamplingParams()] * 7 + [seven]))[-1:] == fresh
    assert token_ids(llm.generate(prompt, eight)) != fresh


def test_requests_without_a_seed_all_differ(make_llm, tiny, tiny_draft):
    llm, params = (
        make_llm(tiny, False, speculative_config={"model": tiny_draft, "num_speculative_tokens": 3}),
        SamplingParams(temperature=3),
    )
    (prompt,) = random_prompts([4])
    outputs = [*(llm.generate(prompt, params)[0] for _ in range(20)), *llm.generate([prompt] * 20, params)]
    assert len(set(map(tuple, token_ids(outputs)))) == 40


@pytest.mark.parametrize("accepts_everything", [False, True])
def test_speculated_tokens_follow_the_targets_joint_distribution(make_llm, tmp_path, monkeypatch, accepts_everything):
    """The first token comes from the prompt's pass; the two after it are the speculated ones."""
    target, draft = (make_model(tmp_path / str(seed), seed=seed, vocab_size=8) for seed in (0, 1))
    if accepts_everything:
        sample = step.Step._sample

        def agreeing(self, logits, running, drafts):
            return torch.cat([drafts, sample(self, logits, running, drafts)[:, -1:]], 1)

        monkeypatch.setattr(step.Step, "_sample", agreeing)
    drafts = {"model": draft, "num_speculative_tokens": 2}
    llm = make_llm(target, False, speculative_config=drafts, max_num_seqs=256, graph_config={"capture_sizes": [768]})
    outputs = llm.generate({"prompt_token_ids": [3]}, SamplingParams(n=4096, seed=0, max_tokens=3, temperature=1.5))

    texts = torch.tensor([(3, *tokens) for tokens in itertools.product(range(8), repeat=3)])
    with torch.no_grad():
        logprobs = (oracle(target)(texts).logits[:, :-1].double() / 1.5).log_softmax(-1)
    expected = logprobs.gather(2, texts[:, 1:, None]).sum((1, 2)).exp().view(8, 64).sum(0) * 4096
    seen = Counter(tokens[1] * 8 + tokens[2] for tokens in token_ids(outputs))
    assert expected.min() > 5
    assert (chisquare([seen[cell] for cell in range(64)], expected).pvalue < 1e-3) == accepts_everything


@pytest.mark.parametrize("method", ["ngram", "draft_model"])
def test_penalties_count_the_drafts_before_each_position(make_llm, tiny, tiny_draft, tiny_oracle, method):
    settings = [{}, {"repetition_penalty": 0.5}, {"repetition_penalty": 2.0}]
    settings += [{name: value} for name in ("frequency_penalty", "presence_penalty") for value in (-2, 2)]
    (prompt,) = random_prompts([9])
    llm = make_llm(tiny, speculative_config=drafter(method, tiny_draft, 3), graph_config={"capture_sizes": [32]})
    params = [greedy(24, **options) for options in settings]
    outputs = token_ids(llm.generate([prompt] * len(params), params))

    for options, tokens in zip(params, outputs, strict=True):
        history = torch.tensor(prompt["prompt_token_ids"] + tokens)
        with torch.no_grad():
            rows = tiny_oracle(history[None]).logits[0, 8:-1]
        for at, row in enumerate(rows):
            counts, seen = history[9 : 9 + at].bincount(minlength=len(row)), history[: 9 + at].unique()
            row[seen] = row[seen] * options.repetition_penalty ** -row[seen].sign()
            row = row - options.frequency_penalty * counts - options.presence_penalty * (counts > 0)
            assert tokens[at] == row.argmax()
    assert all(outputs[at] != outputs[0] or outputs[at + 1] != outputs[0] for at in (1, 3, 5))


def test_every_token_has_its_logprobs_whether_accepted_corrected_or_extra(make_llm, tiny, tiny_draft, tiny_oracle):
    asked, prompts = [None, 0, 3, 5], random_prompts([5, 8, 32, 33])
    llm = make_llm(
        tiny,
        speculative_config={"model": tiny_draft, "num_speculative_tokens": 3},
        graph_config={"mode": "full", "capture_sizes": [16]},
    )
    outputs = llm.generate(prompts, [SamplingParams(seed=3, logprobs=count) for count in asked])

    assert outputs[0].outputs[0].logprobs is None
    assert 0 < llm.stats()["accepted_tokens"] < llm.stats()["drafted_tokens"]
    for count, output in list(zip(asked, outputs, strict=True))[1:]:
        sample = output.outputs[0]
        with torch.no_grad():
            rows = tiny_oracle(torch.tensor([output.prompt_token_ids + sample.token_ids])).logits[0, -17:-1]
        for token, entries, row in zip(sample.token_ids, sample.logprobs, rows.log_softmax(-1), strict=True):
            assert set(entries) == {token, *row.topk(count).indices.tolist()}
            for key, entry in entries.items():
                assert entry.logprob == pytest.approx(row[key].item(), abs=2e-4)
                assert (entry.rank, entry.decoded_token) == ((row > row[key]).sum() + 1, chr(key))


def test_min_tokens_bans_stop_tokens_until_it_is_met(make_llm, tiny):
    llm = make_llm(
        tiny, speculative_config={"model": tiny, "num_speculative_tokens": 3}, graph_config={"capture_sizes": [24]}
    )
    params = [greedy(min_tokens=count, stop_token_ids=[5], logit_bias={5: 100}) for count in range(6)]
    outputs = token_ids(llm.generate(random_prompts([4]) * 6, params))
    assert [tokens.index(5) for tokens in outputs] == [len(tokens) - 1 for tokens in outputs] == list(range(6))


def test_top_p_of_zero_gives_the_likeliest_token(make_llm, tiny):
    narrow, plain = SamplingParams(top_p=0, temperature=5, seed=0), SamplingParams(temperature=0)
    first, second = token_ids(make_llm(tiny).generate(["Once"] * 2, [narrow, plain]))
    assert first == second
