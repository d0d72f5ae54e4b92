"""`sample` over real vocabularies and full batches, and `lookup` over long histories."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from hal.conformance.case import REAL, real_variants, variants
from hal.conformance.rig import REFERENCE, Rig, require, widened
from hal.conformance.tokens import MIXED, Draw, Options, lookup, promised, random_draw

QWEN = 151936
# What float32 may get wrong: a score, and the mass of many thousands of tokens.
SCORE_SLACK, MASS_SLACK = 1e-4, 1e-3


def sample(rig: Rig, options: Options, promise: str | None = None, **sizes: Any) -> None:
    draw = random_draw(rig, options, **sizes)
    actual = rig.result(rig.ops.sample(*rig.input(draw), **promised(promise)), torch.int64)
    check_tokens("The choice of tokens", draw, actual)


def check_tokens(what: str, draw: Draw, actual: Tensor, tree: Tensor | None = None) -> None:
    """Each token is the reference's, or would be if the numbers were off by no more than the slack."""
    require(actual.shape == draw.logits.shape[:2], f"{what} has shape {tuple(actual.shape)}.")
    for at, tokens in enumerate(actual):
        rows = slice(at, at + 1)
        own = draw._replace(logits=widened(draw.logits[rows]), slots=draw.slots[rows], pending=draw.pending[rows])
        mask = None if tree is None else tree[rows]
        expected = REFERENCE.sample(*own, tree=mask)[0]
        require(
            torch.equal(tokens, expected) or _within_slack(own, mask, tokens, expected),
            f"{what} for request {at}, in slot {int(own.slots)}, is {tokens.tolist()}, not {expected.tolist()}.",
        )


def _within_slack(draw: Draw, tree: Tensor | None, tokens: Tensor, expected: Tensor) -> bool:
    """Whether each row of one request gives its token when near-ties, and the edge of top-p, go the token's way."""
    if not draw.state.temperature[draw.slots] and not _changes_scores(draw):
        return False  # Nothing was rounded, so the first of equal logits must win.
    ids = torch.arange(draw.logits.shape[2]) if draw.vocabulary is None else draw.vocabulary
    favoured = draw.logits + SCORE_SLACK * ((ids == tokens[:, None]).double() - (ids == expected[:, None]).double())
    right, top_p = tokens == expected, draw.state.top_p
    for change in (0, -MASS_SLACK, MASS_SLACK):
        state = replace(draw.state, top_p=torch.where(top_p < 1, top_p + change, top_p))
        right |= REFERENCE.sample(*draw._replace(logits=favoured, state=state), tree=tree)[0] == tokens
    return bool(right.all())


def _changes_scores(draw: Draw) -> bool:
    state = draw.state
    tables = state.bias, state.repetition_penalty - 1, state.frequency_penalty, state.presence_penalty
    return any(table[draw.slots].any() for table in tables)


def token_edges(size: int) -> list[int]:
    """Tokens on both sides of what 16 and 17 bits hold, and in the last tile."""
    return [2**16 - 1, 2**16, 2**17, size - 70, size - 1]


WIDE_FILTERS: Options = {**MIXED, "top_k": [0, 3000, 50], "min_p": [0, 0, 0, 0.02]}
CASES = [
    *real_variants(
        "ops/sample",
        sample,
        {
            "greedy": {
                "options": {"temperature": [0]},
                "rows": 2,
                "size": 151665,
                "lead": 6,
                "leaders": token_edges(151665),
            },
            "every-option": {
                "options": MIXED,
                "rows": 2,
                "size": QWEN,
                "lead": 12,
                "leaders": token_edges(QWEN),
                "bias": True,
            },
            "temperature": {"options": {"temperature": [1, 0.6]}, "requests": 4, "rows": 2, "size": 248320},
            "top-k": {"options": {"top_k": [1500, 5000, 70000]}, "rows": 2, "size": QWEN},
            "top-p": {"options": {"top_p": [0.3, 0.5, 0.9]}, "rows": 2, "size": 128256},
            "draft-vocabulary": {"options": WIDE_FILTERS, "rows": 1, "size": QWEN, "columns": 32000, "bias": True},
            "260-requests": {"options": MIXED, "requests": 260, "rows": 2, "size": 2003, "lead": 3, "bias": True},
        },
    ),
    *variants(
        "ops/lookup",
        lookup,
        {
            f"{REAL}70k-tokens": {
                "lengths": [70000, 69000, 68000, 67000, 33000, 9000],
                "capacity": 70000,
                "alphabet": 9,
                "count": 5,
                "shortest": 2,
                "longest": 3,
                "apart": 2**14,
            },
            f"{REAL}260-requests": {
                "lengths": [1 + 37 * at % 300 for at in range(261)],
                "capacity": 300,
                "alphabet": 9,
                "count": 3,
                "shortest": 2,
                "longest": 4,
                "apart": 2**14,
            },
        },
    ),
]
