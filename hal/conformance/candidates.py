"""Cases for the ops that shortlist, weigh and choose drafts: `top_logits`, `sampling_scores` and `best_first`."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hal.conformance.case import REAL, Case, Table, real_cases, small_cases, variants
from hal.conformance.graphs import capture, guarded, rewrite
from hal.conformance.real.tokens import QWEN, token_edges
from hal.conformance.rig import REFERENCE, Rig, require, widened
from hal.conformance.tokens import MIXED, SLOTS, VOCABULARY, Options, random_state
from hal.ops.arithmetic import wide

_ROUNDING = 1e-4

Get = Callable[[Tensor, torch.dtype], Tensor]  # a result, which must have that type, on the host


class Call(NamedTuple):
    """An op's name, its arguments on the host, and a check of what it returns."""

    op: str
    arguments: tuple[Any, ...]
    check: Callable[[Any, Get], None]


def top_logits(rig: Rig, rows: int, size: int, count: int, kind: str = "random") -> Call:
    logits, broken = rig.randn(rows, size), 3 * (kind == "nan")
    if kind == "tied":
        logits = logits.round()
        logits[0] = 1
    elif kind == "sorted":  # Winners are neighbours, and in one direction each logit displaces the last.
        logits = torch.cat([logits[:1].sort().values, logits[1:].sort(descending=True).values])
    elif kind == "edges":
        logits[:, token_edges(size)] += 8
    elif kind == "nan":  # The last rows have fewer finite logits than are asked for.
        logits[0], logits[1, ::3], logits[2, :count] = torch.nan, torch.nan, torch.nan
        logits[3, 5], logits[4], logits[5:, count // 2 :] = torch.inf, -torch.inf, -torch.inf

    def check(result: tuple[Tensor, Tensor], get: Get) -> None:
        exact = wide(logits)
        values, columns = get(result[0], exact.dtype), get(result[1], torch.int64)
        require(columns.shape == (rows, count), f"The columns have shape {tuple(columns.shape)}.")
        require(((columns >= 0) & (columns < size)).all(), "A column is out of range.")
        require(columns.sort().values.diff().all(), "A row has the same column twice.")
        rig.same("The highest logits", values[broken:], REFERENCE.top_logits(logits, count)[0][broken:])
        rig.same("The logit at each column", exact.gather(1, columns)[broken:], values[broken:])

    return Call("top_logits", (logits, count), check)


def sampling_scores(
    rig: Rig,
    options: Options,
    shape: tuple[int, int, int, int] = (8, 3, 2, VOCABULARY),
    ahead: int = 0,
    size: int | None = None,
    bias: bool = False,
    kind: str = "random",
) -> Call:
    """A `size` over the columns makes them a draft vocabulary. With NaN in a request, its scores may be anything."""
    logits, broken = rig.randn(*shape, scale=2), int(kind == "nan")
    if kind == "tied":
        logits = logits.round()
    elif kind == "nan":
        logits[0, 0], logits[0, 1, :, ::3], logits[1:, ..., ::4] = torch.nan, torch.nan, -torch.inf
    vocabulary, slots = rig.shuffled(size)[: shape[3]] if size else None, max(SLOTS, shape[0] + 1)
    state = random_state(rig, options, size or shape[3], bias, slots)
    arguments = rig.shuffled(slots)[: shape[0]], vocabulary, ahead

    def expected(change: float) -> Tensor:
        top_p = torch.where(state.top_p < 1, state.top_p * (1 + change), 1)
        return REFERENCE.sampling_scores(widened(logits), replace(state, top_p=top_p), *arguments)[broken:]

    def check(result: Tensor, get: Get) -> None:
        """Top-p's cut is a long sum, so it may move by rounding."""
        actual, fewest, most = get(result, wide(logits).dtype)[broken:], expected(-_ROUNDING), expected(_ROUNDING)
        dropped = actual.isneginf()
        rig.same("Whether a candidate is dropped", dropped, most.isneginf() | (dropped & fewest.isneginf()))
        rig.close_to("The score", actual.masked_fill(dropped, 0), most.masked_fill(dropped, 0))

    return Call("sampling_scores", (logits, state, *arguments), check)


def best_first(rig: Rig, shape: tuple[int, int, int, int], nodes: int, kind: str = "random") -> Call:
    """Requests differ in how sure their drafter is, so some trees are deep and some wide."""
    requests, levels, _, count = shape
    sureness = 3.0 ** (torch.arange(requests) % 4)[:, None, None, None]
    logprobs = (wide(rig.randn(*shape)) * sureness).log_softmax(-1)
    if kind == "tied":
        logprobs = logprobs.round()
        logprobs[0] = 0
    elif kind == "nan":
        logprobs[0], logprobs[1], logprobs[2, ..., ::2], logprobs[3, ..., 1:] = (torch.nan, -torch.inf) * 2
        logprobs[4, ..., 1], logprobs[4, ..., 2] = 2, torch.inf
    tokens = rig.randint(2**18, requests, levels, count)

    def check(result: tuple[Tensor, Tensor], get: Get) -> None:
        chosen, tree = REFERENCE.best_first(tokens, logprobs, nodes)
        rig.same("The choice of tokens", get(result[0], torch.int64), chosen)
        rig.same("The tree's mask", get(result[1], torch.bool), tree)

    return Call("best_first", (tokens, logprobs, nodes), check)


def eager(make: Callable[..., Call], rig: Rig, **sizes: Any) -> None:
    op, arguments, check = make(rig, **sizes)
    check(getattr(rig.ops, op)(*rig.input(arguments)), rig.result)


def replayed(make: Callable[..., Call], rig: Rig, **sizes: Any) -> None:
    op, arguments, _ = make(rig, **sizes)
    static = rig.put(arguments)
    graph = capture(rig, lambda: getattr(rig.ops, op)(*static))
    for _, fresh, check in (make(rig, **sizes) for _ in range(2)):
        rewrite(static, rig.put(fresh))
        check(graph.replay(), rig.result)


def _cases(make: Callable[..., Call], table: Table) -> list[Case]:
    """For an op on wide inputs: each row in the default dtype, and the first in float64 too."""
    subject, check, (name, first) = f"ops/{make.__name__}", partial(eager, make), next(iter(table.items()))
    precise = Case(f"{subject}/{name}/float64", partial(check, **first), torch.float64, _FEATURES)
    return [precise, *variants(subject, check, table, features=_FEATURES)]


def _replays(make: Callable[..., Call], **sizes: Any) -> Case:
    return guarded(Case(f"graphs/replay/{make.__name__}", partial(replayed, make, **sizes), features=_FEATURES))


_FEATURES = ("candidates",)
_GREEDY: Options = {"temperature": [0], "top_k": [0, 2], "top_p": [1, 0.5, 0.9], "min_p": [0, 0.3]}
CASES = [
    *small_cases(
        "ops/top_logits",
        partial(eager, top_logits),
        "candidates",
        {
            "odd-size": {"size": 3001},
            "one": {"rows": 1, "count": 1},
            "whole-row": {"size": 19, "count": 19},
            "ties": {"size": 3001, "kind": "tied"},
            "sorted": {"size": 9001, "kind": "sorted"},
            "nan": {"size": 3001, "kind": "nan"},
        },
        rows=7,
        size=VOCABULARY,
        count=16,
    ),
    *real_cases(
        "ops/top_logits",
        partial(eager, top_logits),
        "candidates",
        {
            "block": {"rows": 15, "size": 151665, "count": 16, "kind": "edges"},
            "128-highest": {"rows": 2, "size": 248320, "count": 128},
            "1050-rows": {"rows": 1050, "size": 2003, "count": 16},
        },
    ),
    *small_cases(
        "ops/sampling_scores",
        partial(eager, sampling_scores),
        "candidates",
        {
            "every-option": {"bias": True},
            "greedy": {"options": _GREEDY},
            "ahead": {"options": {"temperature": [1, 0.3, 2], "min_tokens": [0, 6, 7]}, "ahead": 2},
            "filters": {"options": {"top_k": [0, 5, 40], "top_p": [0.6, 1, 0.9, 1], "min_p": [0, 0, 0, 0, 0.2]}},
            "filter-ties": {"options": {"top_k": [2, 0], "top_p": [1, 0.11]}, "kind": "tied"},
            "one-column": {"shape": (8, 1, 1, 1), "size": 5},
            "draft-vocabulary": {"shape": (5, 2, 1, 4099), "size": 5000, "ahead": 1, "bias": True},
            "nan": {"kind": "nan"},
        },
        options=MIXED,
    ),
    *real_cases(
        "ops/sampling_scores",
        partial(eager, sampling_scores),
        "candidates",
        {
            "vocabulary": {"options": MIXED, "shape": (4, 2, 1, QWEN), "bias": True},
            "260-requests": {"options": MIXED, "shape": (260, 2, 2, 67), "bias": True},
        },
    ),
    *_cases(
        best_first,
        {
            "by-parent": {"shape": (8, 4, 5, 5), "nodes": 13},
            "any-parent": {"shape": (8, 5, 1, 3), "nodes": 15},
            "one-level": {"shape": (4, 1, 1, 7), "nodes": 7},
            "one-candidate": {"shape": (4, 6, 1, 1), "nodes": 6},
            "one-node": {"shape": (4, 3, 4, 4), "nodes": 1},
            "ties": {"shape": (8, 4, 4, 4), "nodes": 16, "kind": "tied"},
            "nan": {"shape": (6, 3, 4, 4), "nodes": 12, "kind": "nan"},
            f"{REAL}block": {"shape": (4, 15, 16, 16), "nodes": 32},
            f"{REAL}128-nodes": {"shape": (4, 64, 1, 16), "nodes": 128},
            f"{REAL}128-candidates": {"shape": (2, 1, 1, 128), "nodes": 128},
            f"{REAL}260-requests": {"shape": (260, 3, 16, 16), "nodes": 8},
        },
    ),
    _replays(top_logits, rows=7, size=3001, count=16),
    _replays(sampling_scores, options=MIXED, bias=True, ahead=1),
    _replays(best_first, shape=(8, 4, 5, 5), nodes=13),
]
