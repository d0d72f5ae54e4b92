"""The reference sampler against transformers' logits processors, and its noise against the uniform distribution."""

import math
from collections import Counter

import pytest
import torch
from scipy import stats
from transformers.generation import logits_process as hf

import hal
from hal.ops.sampling import noise_bits

VOCABULARY, PROMPT, OUTPUT, STOPS = 24, [1, 2, 3, 3], [3, 4, 4, 5], [6, 7]
INTEGERS = {"lengths": 8, "prompt_lengths": 4, "min_tokens": 0, "seed_high": 77, "top_k": 0}
REALS = {
    "temperature": 1,
    "top_p": 1,
    "min_p": 0,
    "repetition_penalty": 1,
    "frequency_penalty": 0,
    "presence_penalty": 0,
}
sample = hal.Ops().sample


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def new_state(slots, **options):
    """Requests that differ only in their seeds, which are their slots."""
    flags = torch.zeros(slots, VOCABULARY, dtype=torch.int8)
    flags[:, PROMPT], flags[:, STOPS] = hal.SamplingState.IN_PROMPT, hal.SamplingState.STOPS
    return hal.SamplingState(
        **{name: torch.full((slots,), options.get(name, value)) for name, value in INTEGERS.items()},
        **{name: torch.full((slots,), float(options.get(name, value))) for name, value in REALS.items()},
        seed_low=torch.arange(slots),
        counts=torch.tensor(OUTPUT).bincount(minlength=VOCABULARY).int().repeat(slots, 1),
        flags=flags,
        bias=torch.tensor([options.get("bias", {}).get(token, 0.0) for token in range(VOCABULARY)]).repeat(slots, 1),
    )


def processed(logits, output, options):
    """One row's scores. transformers has no frequency or presence penalty, so those are written out."""
    option, ids = INTEGERS | REALS | options, torch.tensor([PROMPT + output])
    scores = logits[None].clone()
    for token, bias in options.get("bias", {}).items():
        scores[0, token] += bias
    scores = hf.RepetitionPenaltyLogitsProcessor(float(option["repetition_penalty"]))(ids, scores)
    for token, count in Counter(output).items():
        scores[0, token] -= option["frequency_penalty"] * count + option["presence_penalty"]
    processors = [
        hf.MinNewTokensLengthLogitsProcessor(len(PROMPT), option["min_tokens"], STOPS),
        hf.TemperatureLogitsWarper(float(option["temperature"] or 1)),
        hf.MinPLogitsWarper(option["min_p"]),
        hf.TopKLogitsWarper(option["top_k"] or VOCABULARY),
        hf.TopPLogitsWarper(option["top_p"]),
    ]
    return hf.LogitsProcessorList(processors)(ids, scores)[0]


CASES = [
    {"temperature": 0},
    {"temperature": 0.5},
    {"top_k": 3},
    {"top_p": 0.6},
    {"top_p": 1e-6},
    {"min_p": 0.4},
    {"min_p": 1},
    {"repetition_penalty": 3},
    {"repetition_penalty": 0.5, "temperature": 0},
    {"frequency_penalty": -1},
    {"presence_penalty": 2},
    {"min_tokens": 6},
    {"bias": {3: 2.0, 9: -100.0}},
    {"temperature": 1.5, "top_k": 9, "top_p": 0.8, "min_p": 0.2, "repetition_penalty": 1.3, "frequency_penalty": 0.5},
    {"top_k": 1000, "bias": {4: 3.0}, "repetition_penalty": 2, "presence_penalty": -1},
]


@pytest.mark.parametrize("options", CASES, ids=str)
def test_every_verified_row_follows_transformers(options):
    requests, rows = 60, 3
    logits = torch.randn(requests, rows, VOCABULARY, dtype=torch.float64)
    slots, pending = torch.randperm(requests), torch.randint(3, 10, (requests, rows - 1))
    tokens = sample(logits, new_state(requests, **options), slots, pending)
    expected = torch.empty_like(tokens)
    for request, slot in enumerate(slots):
        for row in range(rows):
            output = OUTPUT + pending[request, :row].tolist()
            scores = processed(logits[request, row], output, options)
            if options.get("temperature") != 0:
                bits = noise_bits(slot, torch.tensor(77), torch.tensor(len(output)), torch.arange(VOCABULARY))
                scores = scores + torch.from_numpy(stats.gumbel_r.ppf((bits.double() + 0.5) / 2**23))
            expected[request, row] = scores.argmax()
    assert tokens.tolist() == expected.tolist()
    assert tokens.tolist() != sample(logits, new_state(requests), slots, pending).tolist()


def test_samples_follow_the_distribution():
    trials, logits, options = 20_000, torch.randn(VOCABULARY), {"temperature": 0.8, "top_k": 12}
    state, nothing = new_state(trials, **options), torch.zeros(trials, 0, dtype=torch.int64)
    seen = sample(logits.expand(trials, 1, -1), state, torch.arange(trials), nothing).flatten()
    seen, chances = seen.bincount(minlength=VOCABULARY), processed(logits.double(), OUTPUT, options).softmax(0)
    assert not seen[chances == 0].any()
    assert stats.chisquare(seen[chances > 0], chances[chances > 0] * trials).pvalue > 0.001


def test_a_smaller_vocabulary_draws_the_same_noise_for_each_token():
    ids, logits = torch.randperm(VOCABULARY)[:10], torch.randn(50, 1, 10)
    rest = new_state(50, frequency_penalty=0.5), torch.arange(50), torch.randint(VOCABULARY, (50, 2))
    spread = torch.full((50, 1, VOCABULARY), -math.inf).index_copy(2, ids, logits)
    assert sample(logits, *rest, ids).tolist() == sample(spread, *rest).tolist()


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
def test_tokens_are_in_range_whatever_the_logits(value):
    logits, state = torch.full((1, 1, VOCABULARY), value), new_state(1, top_p=0.5, top_k=3)
    assert sample(logits, state, torch.tensor([0]), torch.zeros(1, 0, dtype=torch.int64)).item() in range(VOCABULARY)


def test_a_tiny_temperature_is_nearly_greedy():
    logits, state = torch.randn(50, 1, VOCABULARY) * 10, new_state(50, temperature=1e-6, top_p=0.9)
    tokens = sample(logits, state, torch.arange(50), torch.zeros(50, 0, dtype=torch.int64))
    assert tokens.tolist() == logits.argmax(-1).tolist()


@pytest.mark.parametrize("varying", range(4), ids=["seed_low", "seed_high", "index", "token"])
@pytest.mark.parametrize("others", [0, 2**32 - 1])
def test_noise_is_uniform_and_independent_along_each_argument(varying, others):
    arguments = [torch.tensor(others)] * 4
    arguments[varying] = torch.arange(2**16)
    bits = noise_bits(*arguments)
    assert 0 <= bits.min() <= bits.max() < 2**23
    neighbours = bits[::2] // 2**19 * 16 + bits[1::2] // 2**19
    for bins in (bits // 2**15, bits % 256, neighbours):
        assert stats.chisquare(bins.bincount(minlength=256)).pvalue > 0.0001
