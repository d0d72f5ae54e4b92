"""Cases for `rope_cache` and `attention`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from hal.conformance.case import variants
from hal.conformance.dense import random_norm
from hal.conformance.masks import CAUSAL, PLAIN, Mask, Softmax
from hal.conformance.rig import REFERENCE, Rig, require, widened
from hal.ops.reference import Ops
from hal.ops.types import Batch, KVCache

Shape = tuple[int, int, int]  # heads, KV heads, head size
Lengths = Callable[[int], list[int]]  # of the block size that the backend settles on

LONGEST = 320


def batch_of(
    tables: Sequence[Sequence[int]], lengths: Sequence[int], width: int, block_size: int, columns: int
) -> Batch:
    """A batch on the host. An empty table makes a row of padding."""
    table = torch.tensor([[*blocks, *[0] * (columns - len(blocks))] for blocks in tables])
    index = torch.tensor(lengths)[:, None] - width + torch.arange(width)
    slots = table.gather(1, index // block_size) * block_size + index % block_size
    counted = torch.tensor(lengths, dtype=torch.int32)
    return Batch(width, table.to(torch.int32), counted, slots.flatten(), mirror=counted.clone())


def random_rotary(rig: Rig, tokens: int, size: int) -> Tensor:
    angles = rig.randn(tokens, size // 2, scale=3).float()
    return torch.cat([angles.cos(), angles.sin()], -1)


def prepare(ops: Ops, wanted: bool, rotary: Tensor, batch: Batch, dtype: torch.dtype) -> dict[str, Any]:
    """The keywords that hand an op the result of `prepare_rope`, if that is `wanted`."""
    return {"prepared": ops.prepare_rope(rotary, batch, dtype)} if wanted else {}


def _scene(
    rig: Rig, shape: Shape, block_size: int, lengths: Lengths, width: int, padding: int, shared: bool = False
) -> tuple[KVCache, Batch]:
    """Every entry that no request holds is NaN."""
    block_size = rig.settle(shape, block_size, len(lengths(block_size)) + padding, LONGEST)
    held, batch = held_entries(rig, block_size, lengths(block_size), width, padding, shared)
    pages = (rig.randn(*held.shape, *shape[1:]).masked_fill(~held[..., None, None], torch.nan) for _ in range(2))
    return KVCache(*pages), batch


def held_entries(
    rig: Rig, block_size: int, real: list[int], width: int, padding: int, shared: bool
) -> tuple[Tensor, Batch]:
    """Requests of the `real` lengths in shuffled blocks, then padding, and which (block, offset) they hold."""
    needs = [-(-length // block_size) for length in real]
    columns, rows = max(needs) + 1, len(real) + padding
    tight = shared and rig.backend.capabilities.oversubscribed_blocks
    blocks = 1 + (sum(needs) - (len(real) - 1) if tight else rows * columns)
    # The cache's last block is always a live one, which is where an index of -1 lands.
    free = iter([blocks - 1, *(rig.shuffled(blocks - 2) + 1).tolist()])
    prefix = [next(free)] if shared else []
    tables = [[*prefix, *(next(free) for _ in range(need - len(prefix)))] for need in needs]
    batch = batch_of([*tables, *[[]] * padding], [*real, *[width] * padding], width, block_size, columns)

    held = torch.zeros(blocks, block_size, dtype=torch.bool)
    for table, length in zip(batch.block_table.long(), batch.host_lengths(), strict=True):
        index = torch.arange(length)
        held[table[index // block_size], index % block_size] = True
    return held, batch


def rope_cache(
    rig: Rig,
    shape: Shape,
    block_size: int,
    lengths: Lengths,
    width: int,
    padding: int = 0,
    turning: int | None = None,
    normed: bool = False,
    prepared: bool = False,
) -> None:
    heads, kv_heads, size = shape
    before, batch = _scene(rig, shape, block_size, lengths, width, padding)
    tokens, real = len(batch.cache_slots), len(batch.cache_slots) - padding * width
    qkv = rig.randn(tokens, (heads + 2 * kv_heads) * size, scale=2)
    rotary = random_rotary(rig, tokens, size if turning is None else turning)
    norms = (random_norm(rig, size), random_norm(rig, size, eps=0.5)) if normed else None

    cache, wanted = rig.cache(before), widened(before)
    angles, where = rig.input((rotary, batch))
    keywords = prepare(rig.ops, prepared, angles, where, rig.dtype)
    for _ in range(1 + prepared):  # What was prepared must serve a second layer too.
        queries = rig.ops.rope_cache(rig.input(qkv), angles, cache, where, rig.input(norms), **keywords)
    expected = REFERENCE.rope_cache(widened(qkv), rotary, wanted, batch, widened(norms))
    rig.close_to("The query tensor", rig.result(queries), expected)

    written = batch.cache_slots[:real]
    spared = torch.ones(before.keys.shape[:2], dtype=torch.bool)
    spared[0] = False
    spared.view(-1)[written] = False
    after = rig.get(cache)
    for name in ("keys", "values"):
        got, old, new = (getattr(pages, name).flatten(0, 1) for pages in (after, before, wanted))
        rig.same(f"The cache of {name} outside the written slots", got[spared.flatten()], old[spared.flatten()])
        rig.close_to(f"The cache of {name} at the written slots", got[written], new[written])


def attention(
    rig: Rig,
    shape: Shape,
    block_size: int,
    lengths: Lengths,
    width: int,
    padding: int = 0,
    window: int | None = None,
    shared: bool = False,
    sharpness: float = 1.5,
    mask: Mask = CAUSAL,
    softmax: Softmax = PLAIN,
) -> None:
    contents, batch = _scene(rig, shape, block_size, lengths, width, padding, shared)
    tokens, real = len(batch.cache_slots), len(batch.cache_slots) - padding * width
    queries = rig.randn(tokens, shape[0], shape[2])
    scale = torch.tensor(sharpness * shape[2] ** -0.5).item()  # exact in float32, as kernels may take it

    cache, seen = rig.cache(contents), mask.draw(rig, len(batch.lengths), width) | softmax.keywords(queries)
    output = rig.ops.attention(rig.input(queries), cache, rig.input(batch), scale, window, **rig.input(seen))
    actual = rig.result(output)
    expected = REFERENCE.attention(widened(queries), widened(contents), batch, scale, window, **widened(seen))
    require(len(actual) == tokens, f"The output has {len(actual)} rows, not {tokens}.")
    for request, length in enumerate(batch.host_lengths()[: real // width]):
        rows = slice(request * width, (request + 1) * width)
        rig.close_to(f"The output of request {request}, of length {length},", actual[rows], expected[rows])
    require(actual[real:].isfinite().all(), "The output of a padding row is not finite.")
    fetched = rig.get(cache)
    for name, pages in (("keys", fetched.keys), ("values", fetched.values)):
        rig.same(f"Attention changed the cache of {name}, which", pages, getattr(contents, name))


def edges(width: int) -> Lengths:
    """The shortest sequence, one that fills a block, and one whose last token opens the next."""
    return lambda block: [width, -(-width // block) * block, -(-width // block) * block + 1]


def past_one_block(block: int) -> list[int]:
    return [block + 4, 2 * block + 2, block + 7]


GROUPED: dict[str, object] = {"shape": (4, 2, 64), "block_size": 16}
CASES = [
    *variants(
        "ops/rope_cache",
        rope_cache,
        {
            "decode-one": {**GROUPED, "lengths": lambda block: [block], "width": 1},
            "verify-padded": {**GROUPED, "lengths": edges(4), "width": 4, "padding": 2},
            "prompt-qk-norm": {
                "shape": (3, 1, 128),
                "block_size": 32,
                "lengths": lambda block: [max(block, 17) + 20],
                "width": 37,
                "normed": True,
            },
            "partial-rotary": {**GROUPED, "lengths": edges(1), "width": 1, "turning": 16, "normed": True},
            "no-rotary": {**GROUPED, "lengths": edges(1), "width": 1, "turning": 0},
            "odd-head-size": {"shape": (3, 3, 24), "block_size": 4, "lengths": edges(3), "width": 3},
        },
        each_dtype=True,
    ),
    *variants(
        "ops/attention",
        attention,
        {
            "decode": {**GROUPED, "lengths": edges(1), "width": 1},
            "decode-long": {**GROUPED, "lengths": lambda _: [300], "width": 1, "sharpness": 3},
            "verify-padded": {**GROUPED, "lengths": edges(4), "width": 4, "padding": 2},
            "shared-blocks": {**GROUPED, "lengths": past_one_block, "width": 4, "shared": True},
            "window": {**GROUPED, "lengths": lambda block: [4, 7, 2 * block + 3], "width": 4, "window": 5},
            "decode-window": {**GROUPED, "lengths": lambda block: [1, 6, block + 2], "width": 1, "window": 5},
            "prompt": {"shape": (3, 1, 128), "block_size": 32, "lengths": lambda block: [37, block + 45], "width": 37},
            "prompt-window": {
                "shape": (2, 2, 64),
                "block_size": 16,
                "lengths": lambda _: [90],
                "width": 70,
                "window": 9,
            },
            "odd-head-size": {"shape": (7, 1, 24), "block_size": 4, "lengths": edges(3), "width": 3},
        },
        each_dtype=True,
    ),
]
