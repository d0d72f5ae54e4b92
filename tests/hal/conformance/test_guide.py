"""A sampler written from the guide's words alone, in plain Python, agrees with its table and with the reference."""

import math
import re
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import hal
from hal.conformance import CASES, tokens
from hal.conformance.rig import Rig, widened
from hal.ops.sampling import noise_bits

GUIDE = (Path(__file__).parents[3] / "docs" / "vendors.md").read_text()
NOISE = GUIDE.partition("### The noise")[2].partition("\n## ")[0]
MIX_STEPS = [(int(shift), int(factor, 0)) for shift, factor in re.findall(r">> (\d+)\)\) \* (0x\w+)", NOISE)]
LAST_SHIFT, DROPPED_BITS = (int(re.search(rf"{start} .*>> (\d+)", NOISE)[1]) for start in ("return", "bits"))


def mix(x):
    for shift, factor in MIX_STEPS:
        x = (x ^ (x >> shift)) * factor % 2**32
    return x ^ (x >> LAST_SHIFT)


def bits_of(seed_low, seed_high, index, token):
    first = mix(seed_low ^ mix(index))
    second = mix(seed_high ^ mix(first))
    return mix(mix(token ^ first) ^ second) >> DROPPED_BITS


def noise_of(bits):
    return -math.log(-math.log((bits + 0.5) / 2**23))


def token_of(logits, slot, pending):
    """`logits` are by token, in the order of the columns. `pending` are the tokens that this row follows."""
    index, scores = slot.lengths - slot.prompt_lengths + len(pending), {}
    for token, logit in logits.items():
        score, count = logit + slot.bias[token], slot.counts[token] + pending.count(token)
        if count or slot.flags[token] & hal.SamplingState.IN_PROMPT:
            score = score / slot.repetition_penalty if score > 0 else score * slot.repetition_penalty
        if not (index < slot.min_tokens and slot.flags[token] & hal.SamplingState.STOPS):
            scores[token] = score - slot.frequency_penalty * count - slot.presence_penalty * (count > 0)
    if slot.temperature == 0:
        return max(scores, key=scores.get)
    scores = {token: score / slot.temperature for token, score in scores.items()}
    kept = sorted(scores.values(), reverse=True)
    if slot.min_p:
        kept = [score for score in kept if score >= kept[0] + math.log(slot.min_p)]
    if slot.top_k:
        kept = [score for score in kept if score >= kept[: slot.top_k][-1]]
    if slot.top_p < 1:
        total = sum(map(math.exp, kept))
        kept = [score for score in kept if sum(math.exp(other) for other in kept if other > score) < slot.top_p * total]
    left = [token for token, score in scores.items() if score >= kept[-1]]
    return max(left, key=lambda token: scores[token] + noise_of(bits_of(slot.seed_low, slot.seed_high, index, token)))


def test_the_known_answers():
    rows = [line.strip("|").split("|") for line in NOISE.splitlines() if re.match(r"\| \d", line)]
    assert len(rows) >= 4
    for *whole, noise in rows:
        *arguments, bits = (int(cell, 0) for cell in whole)
        assert bits == bits_of(*arguments) == noise_bits(*torch.tensor(arguments))
        assert noise_of(bits) == pytest.approx(float(noise), abs=1e-6)


@pytest.mark.parametrize("sizes", [{"lead": 3, "bias": True}, {"tied": True}, {"rows": 2, "columns": 77}], ids=str)
def test_the_steps_give_the_references_tokens(sizes):
    draw = tokens.random_draw(Rig(hal.Backend, None, ExitStack()), tokens.MIXED, requests=40, **sizes)
    ids = range(tokens.VOCABULARY) if draw.vocabulary is None else draw.vocabulary.tolist()
    chosen = []
    for rows, at, pending in zip(draw.logits.tolist(), draw.slots, draw.pending.tolist(), strict=True):
        slot = SimpleNamespace(**{name: table[at].tolist() for name, table in vars(draw.state).items()})
        followed = [pending[: len(pending) - len(rows) + 1 + row] for row in range(len(rows))]
        logits = [dict(zip(ids, row, strict=True)) for row in rows]
        chosen.append([token_of(row, slot, seen) for row, seen in zip(logits, followed, strict=True)])
    assert chosen == hal.Ops().sample(*widened(draw)).tolist()


def test_the_cases_that_it_names_exist():
    named = set(re.findall(r"`((?:ops|graphs)/[\w/-]+)`", GUIDE))
    assert len(named) > 20
    assert [name for name in named if not any(case.name.startswith(name) for case in CASES)] == []
