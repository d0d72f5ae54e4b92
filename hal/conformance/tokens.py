"""Cases for `sample` and `lookup`, whose tokens must equal the reference's."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hal.conformance.case import variants
from hal.conformance.rig import REFERENCE, Rig, require, widened
from hal.ops.types import SamplingState

Options = Mapping[str, Sequence[float]]  # values that the slots take in turn

SLOTS, REQUESTS, VOCABULARY = 9, 8, 203
_FAVOURITES = 6  # the tokens that lead the logits, so that penalising or banning them changes the choice
_NEUTRAL = {
    "min_tokens": 0,
    "top_k": 0,
    "temperature": 1.0,
    "top_p": 1.0,
    "min_p": 0.0,
    "repetition_penalty": 1.0,
    "frequency_penalty": 0.0,
    "presence_penalty": 0.0,
}


class Draw(NamedTuple):
    """The arguments of `sample`."""

    logits: Tensor
    state: SamplingState
    slots: Tensor
    pending: Tensor
    vocabulary: Tensor | None


def random_state(
    rig: Rig, options: Options, size: int = VOCABULARY, bias: bool = False, slots: int = SLOTS
) -> SamplingState:
    """Slots with two to four outputs each, in which each option that is not given is off."""
    tables = {}
    for name, neutral in _NEUTRAL.items():
        values = options.get(name, [neutral])
        dtype = torch.int64 if isinstance(neutral, int) else torch.float32
        tables[name] = torch.tensor([values[slot % len(values)] for slot in range(slots)], dtype=dtype)
    prompts = rig.randint(50, slots) + 1
    return SamplingState(
        lengths=prompts + 2 + rig.randint(3, slots),
        prompt_lengths=prompts,
        seed_low=rig.randint(2**32, slots),
        seed_high=rig.randint(2**32, slots),
        counts=(rig.randint(4, slots, size) * rig.randint(2, slots, size)).to(torch.int32),
        flags=rig.randint(4, slots, size).to(torch.int8),
        bias=rig.randn(slots, size, scale=2 * bias).float(),
        **tables,
    )


def random_draw(
    rig: Rig,
    options: Options,
    requests: int = REQUESTS,
    rows: int = 4,
    pending: int = 3,
    size: int = VOCABULARY,
    columns: int | None = None,
    lead: float = 0,
    bias: bool = False,
    tied: bool = False,
    leaders: Sequence[int] = (),
) -> Draw:
    """`columns` reduces the vocabulary, and `tied` rounds logits to whole numbers.

    `lead` lifts the favourites, which are the columns in `leaders` or else random ones.
    """
    vocabulary = rig.shuffled(size)[:columns] if columns else None
    favourites = torch.tensor(leaders) if leaders else rig.shuffled(columns or size)[:_FAVOURITES]
    logits = rig.randn(requests, rows, columns or size)
    logits[..., favourites] = logits[..., favourites] / 2 + lead
    logits[1::2] -= 2 * lead  # The repetition penalty treats negative scores differently.
    drafts = favourites[rig.randint(len(favourites), requests, pending)]
    slots = max(SLOTS, requests + 1)
    return Draw(
        logits.round() if tied else logits,
        random_state(rig, options, size, bias, slots),
        rig.shuffled(slots)[:requests],
        drafts if vocabulary is None else vocabulary[drafts],
        vocabulary,
    )


def promised(promise: str | None) -> dict[str, Any]:
    return {promise: True} if promise else {}


def sample(rig: Rig, options: Options, promise: str | None = None, **sizes: Any) -> None:
    draw = random_draw(rig, options, **sizes)
    actual = rig.result(rig.ops.sample(*rig.input(draw), **promised(promise)), torch.int64)
    rig.same("The choice of tokens", actual, REFERENCE.sample(widened(draw.logits), *draw[1:]))


def sample_nan(rig: Rig, options: Options, promise: str | None = None) -> None:
    """Rows of NaN or infinite logits, as padding may give, stay in range and leave their neighbours alone."""
    logits = rig.randn(REQUESTS, 4, VOCABULARY)
    logits[0], logits[1], logits[2, :, ::3], logits[3], logits[4, :, 5] = (*[torch.nan] * 3, -torch.inf, torch.inf)
    logits[5:, :, ::2] = -torch.inf
    arguments = random_state(rig, options), torch.arange(REQUESTS), rig.randint(VOCABULARY, REQUESTS, 3)
    actual = rig.result(rig.ops.sample(rig.input(logits), *rig.input(arguments), **promised(promise)), torch.int64)
    require(((actual >= 0) & (actual < VOCABULARY)).all(), f"Tokens are out of range: {actual.tolist()}.")
    rig.same("The choice beside NaN rows", actual[5:], REFERENCE.sample(widened(logits), *arguments)[5:])


def lookup(
    rig: Rig, lengths: list[int], capacity: int, alphabet: int, count: int, shortest: int, longest: int, apart: int = 1
) -> None:
    """A small alphabet gives many matches of many lengths. What lies past a length matches too, and must not count.

    Token ids are multiples of `apart`.
    """
    arguments = (
        rig.randint(alphabet, len(lengths), capacity) * apart,
        torch.tensor(lengths),
        rig.shuffled(len(lengths))[1:],
    )
    drafts, counts = rig.ops.lookup(*rig.input(arguments), count, shortest, longest)
    expected = REFERENCE.lookup(*arguments, count, shortest, longest)
    rig.same("The number of drafts", rig.result(counts, torch.int64), expected[1])
    rig.same("The draft", rig.result(drafts, torch.int64), expected[0])


MIXED: Options = {
    "temperature": [0.8, 0, 1.4, 1],
    "top_k": [0, 20, 3],
    "top_p": [0.9, 1, 0.6, 0.8, 1],
    "min_p": [0, 0.1],
    "repetition_penalty": [1.3, 1],
    "frequency_penalty": [0.4, 0, -0.3],
    "presence_penalty": [0, 0.7],
    "min_tokens": [5, 0, 9],
}
_GREEDY: Options = {"temperature": [0]}
CASES = [
    *variants(
        "ops/sample",
        sample,
        {
            "greedy-ties": {"options": _GREEDY, "tied": True},
            "every-option": {"options": MIXED, "lead": 3, "bias": True},
        },
        each_dtype=True,
    ),
    *variants(
        "ops/sample",
        sample,
        {
            "temperature": {"options": {"temperature": [1, 0.3, 2, 0.01]}},
            "top-k": {"options": {"top_k": [1, 2, 5, 40, VOCABULARY + 7]}},
            "top-p": {"options": {"top_p": [0.01, 0.1, 0.3, 0.6, 0.9], "temperature": [1, 0.5]}},
            "top-p-few": {"options": {"top_p": [0.3, 0.5, 0.7], "top_k": [4, 6]}},
            "min-p": {"options": {"min_p": [0.1, 0.3, 0.6, 1], "temperature": [1, 0.5, 2]}},
            "filter-ties": {"options": {"top_k": [2, 0], "top_p": [1, 0.11]}, "tied": True},
            "repetition-penalty": {"options": {**_GREEDY, "repetition_penalty": [1.7, 0.6]}, "lead": 4},
            "frequency-penalty": {"options": {**_GREEDY, "frequency_penalty": [1.1, -0.7]}, "lead": 4},
            "presence-penalty": {"options": {**_GREEDY, "presence_penalty": [1.1, -0.7]}, "lead": 4},
            "min-tokens": {"options": {**_GREEDY, "min_tokens": [4, 5, 6]}, "lead": 4},
            "bias": {"options": _GREEDY, "bias": True},
            "nothing-pending": {"options": MIXED, "requests": 1, "rows": 1, "pending": 0, "lead": 3},
            "reduced-vocabulary": {"options": MIXED, "rows": 1, "pending": 2, "columns": 77, "lead": 3, "bias": True},
            "large-vocabulary": {"options": MIXED, "requests": 3, "rows": 2, "pending": 1, "size": 9001},
        },
    ),
    *variants("ops/sample", sample_nan, {"nan-logits": {"options": MIXED}}),
    *variants(
        "ops/lookup",
        lookup,
        {
            "short": {
                "lengths": [1, 2, 3, 4, 5, 6, 9, 12, 13, 13],
                "capacity": 13,
                "alphabet": 2,
                "count": 5,
                "shortest": 1,
                "longest": 3,
            },
            "rare-matches": {
                "lengths": [2, 9, 20, 31, 40, 55, 64, 70],
                "capacity": 70,
                "alphabet": 6,
                "count": 3,
                "shortest": 2,
                "longest": 4,
            },
            "long": {
                "lengths": [2100, 1025, 1024, 700],
                "capacity": 2100,
                "alphabet": 9,
                "count": 1,
                "shortest": 2,
                "longest": 4,
            },
        },
    ),
]
