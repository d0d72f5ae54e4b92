"""Cases for what follows a tree's attention: a sample at each node, and moving the accepted path's cache entries."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from hal.conformance.case import real_cases, small_cases, variants
from hal.conformance.graphs import capture, guarded, rewrite
from hal.conformance.masks import random_trees
from hal.conformance.paged import LONGEST
from hal.conformance.real.pages import FAR
from hal.conformance.real.tokens import QWEN, check_tokens, token_edges
from hal.conformance.rig import Rig, require
from hal.conformance.tokens import MIXED, Draw, Options, promised, random_draw

_PENALTIES: Options = {"temperature": [0], "frequency_penalty": [1.1, -0.7], "repetition_penalty": [1, 1, 1.7]}
_SMALL_TOP_K: Options = {"temperature": [1, 0, 0.6, 2], "top_k": [128, 3, 20], "top_p": [1, 0.9]}


def _draw(rig: Rig, options: Options, rows: int = 7, pending: int = 6, **sizes: Any) -> tuple[Draw, Tensor]:
    """The rows are the last nodes of a tree whose root is the committed token, and whose other nodes are pending."""
    draw = random_draw(rig, options, rows=rows, pending=pending, **sizes)
    return draw, random_trees(rig, len(draw.slots), 1 + pending)[:, -rows:, 1:].contiguous()


def sample(rig: Rig, options: Options, promise: str | None = None, nan: bool = False, **sizes: Any) -> None:
    """With `nan` the first request's logits are NaN, and its tokens need only be in range."""
    draw, tree = _draw(rig, options, **sizes)
    if nan:
        draw.logits[0] = torch.nan
    actual = rig.result(rig.ops.sample(*rig.input(draw), tree=rig.input(tree), **promised(promise)), torch.int64)
    require(((actual >= 0) & (actual < draw.state.bias.shape[1])).all(), "A token is out of range.")
    own = draw._replace(logits=draw.logits[nan:], slots=draw.slots[nan:], pending=draw.pending[nan:])
    check_tokens("The choice of tokens", own, actual[nan:], tree[nan:])


def new_trees(rig: Rig) -> None:
    """The sampler is captured under one mask, and replayed under others."""
    arguments, mask = static = rig.put(_draw(rig, {"temperature": [0]}))
    graph = capture(rig, lambda: rig.ops.sample(*arguments, tree=mask))
    for _ in range(2):
        draw, tree = _draw(rig, MIXED, lead=3)
        rewrite(static, rig.put((draw, tree)))
        check_tokens("The replay's choice of tokens", draw, rig.get(graph.replay()), tree)


def _paths(rig: Rig, blocks: int, block_size: int, requests: int, nodes: int, count: int) -> tuple[Tensor, Tensor]:
    """Each request's accepted nodes move up behind its root. The first ends in the last block; the last is padding.

    So a source is often a later destination. Past a path's end, entries move onto themselves or within scratch.
    """
    need = nodes // block_size + 2
    ids = torch.cat([torch.tensor([blocks - 1]), rig.shuffled(blocks - 2) + 1])
    places, moves = torch.arange(count), torch.zeros(2, requests, count, dtype=torch.int64)
    for request, table in enumerate(ids.split(need)[: requests - 1]):
        slots = (table.flip(0)[:, None] * block_size + torch.arange(block_size)).flatten()
        slots = slots[block_size - 1 - request % block_size :]
        accepted = count - request % (count + 1)
        path = torch.cat([rig.shuffled(nodes - 1)[:accepted].sort().values + 1, places[accepted:]])
        moves[:, request] = torch.stack([slots[path], slots[places]]) * ((places < accepted) | bool(request % 2))
    return moves[0].clone(), moves[1].clone()


def _pages(rig: Rig, kinds: Sequence[str], blocks: int, block_size: int, entry: tuple[int, int]) -> list[Tensor]:
    """The tensors of a cache of each kind, as the backend lays them out, holding random whole numbers."""
    device, pages = rig.backend.device, list[Tensor]()
    for kind in kinds:
        if kind == "latent":
            rows = rig.ops.new_latent_cache((blocks, block_size, 80), rig.dtype, device)
            pages += [rows] if isinstance(rows, Tensor) else rows
        elif kind == "odd":
            pages.append(torch.zeros(blocks, block_size, 3, dtype=rig.dtype, device=device))
        else:
            dtype = torch.float8_e4m3fn if kind == "fp8" else rig.dtype
            cache = rig.ops.new_cache((blocks, block_size, *entry), dtype, device)
            pages += [cache.keys, cache.values]
    for each in pages:
        values = torch.randint(-120, 120, each.shape, generator=rig.generator, dtype=torch.int8)
        each.copy_(rig.put(values.to(each.dtype)))
    return pages


def _check_move(rig: Rig, pages: list[Tensor], move: Callable[[], object], sources: Tensor, to: Tensor) -> None:
    def by_slot(each: Tensor) -> Tensor:
        return rig.get(each).flatten(0, 1).to(rig.dtype)

    before = [by_slot(each) for each in pages]
    move()
    for at, (each, expected) in enumerate(zip(pages, before, strict=True)):
        expected[to] = expected[sources]
        actual, scratch = by_slot(each), each.shape[1]
        require(actual[:scratch].isfinite().all(), f"The scratch block of tensor {at} is not finite.")
        actual[:scratch] = expected[:scratch]
        rig.same(f"Tensor {at}, by cache slot,", actual, expected)


def move_entries(
    rig: Rig,
    kinds: Sequence[str],
    requests: int = 7,
    nodes: int = 9,
    count: int = 4,
    entry: tuple[int, int] = (2, 64),
    slots: int = 0,
    in_graph: bool = False,
) -> None:
    features = ("fp8_cache",) if "fp8" in kinds else ()
    block_size = rig.settle((2 * entry[0], *entry), 16, requests, LONGEST, int(in_graph), features)
    blocks = max(slots // block_size, requests * (nodes // block_size + 2)) + 2
    pages, paths = _pages(rig, kinds, blocks, block_size, entry), partial(_paths, rig, blocks, block_size, requests)
    if in_graph:
        static = rig.put(tuple(torch.zeros_like(each) for each in paths(nodes, count)))
        graph = capture(rig, lambda: rig.ops.move_entries(pages, *static))
        for moves in (paths(nodes, count), paths(nodes, count)):
            rewrite(static, rig.put(moves))
            _check_move(rig, pages, graph.replay, *moves)
    else:
        moves = paths(nodes, count)
        given = rig.put(moves)
        _check_move(rig, pages, lambda: rig.ops.move_entries(pages, *given), *moves)
        rig.same("The op changed its slots, which", torch.stack(rig.get(given)), torch.stack(moves))


_MIXED_PAGES = ["grouped", "latent", "odd", "grouped"]
CASES = [
    *small_cases("ops/sample", sample, "tree", {"tree": {"options": MIXED, "lead": 3, "bias": True}}),
    *variants(
        "ops/sample",
        sample,
        {
            "tree-noise": {"options": {"temperature": [1, 0.6, 2]}},
            "tree-penalties": {"options": _PENALTIES, "lead": 4},
            "tree-min-tokens": {"options": {"temperature": [0], "min_tokens": [4, 5, 6]}, "lead": 4},
            "tree-ties": {"options": {"temperature": [0]}, "tied": True},
            "tree-nan": {"options": MIXED, "lead": 3, "nan": True},
            "tree-root-alone": {"options": MIXED, "rows": 1, "pending": 0, "lead": 3},
            "tree-draft": {"options": MIXED, "rows": 3, "pending": 70, "columns": 77, "lead": 3, "bias": True},
        },
        features=("tree",),
    ),
    *variants(
        "ops/sample",
        sample,
        {"tree-promised-greedy": {"options": {"temperature": [0]}, "promise": "greedy", "tied": True}},
        features=("tree", "greedy"),
    ),
    *variants(
        "ops/sample",
        sample,
        {"tree-promised-small-top-k": {"options": _SMALL_TOP_K, "promise": "small_top_k", "size": 3001}},
        features=("tree", "small_top_k"),
    ),
    *real_cases(
        "ops/sample",
        sample,
        "tree",
        {
            "tree": {"requests": 2, "rows": 5, "pending": 4, "size": QWEN, "lead": 12, "leaders": token_edges(QWEN)},
            "tree-129-nodes": {"requests": 3, "rows": 129, "pending": 128, "size": 503, "lead": 3},
        },
        options=MIXED,
    ),
    *small_cases(
        "ops/move_entries",
        move_entries,
        "tree",
        {
            "mixed-pages": {"kinds": _MIXED_PAGES},
            "one-entry": {"kinds": ["grouped"], "requests": 2, "count": 1},
            "long-paths": {"kinds": ["grouped"], "requests": 3, "nodes": 66, "count": 64},
        },
    ),
    *variants("ops/move_entries", move_entries, {"fp8": {"kinds": ["fp8", "grouped"]}}, features=("tree", "fp8_cache")),
    *real_cases(
        "ops/move_entries",
        move_entries,
        "tree",
        {
            "36-layers": {"kinds": ["grouped"] * 36, "requests": 2, "nodes": 33, "count": 15, "entry": (8, 128)},
            "260-requests": {"kinds": ["grouped"], "requests": 260},
            "far-slots": {"kinds": ["grouped"], "entry": (1, 64), "slots": FAR},
        },
    ),
    *map(guarded, variants("graphs/replay", new_trees, {"sample-tree": {}}, features=("tree",))),
    *map(
        guarded,
        variants(
            "graphs/replay", move_entries, {"move_entries": {"kinds": _MIXED_PAGES, "in_graph": True}}, False, ("tree",)
        ),
    ),
]
