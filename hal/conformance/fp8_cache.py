"""Cases for a cache of 8-bit floats."""

from dataclasses import replace

import torch

from hal.conformance.case import real_variants, variants
from hal.conformance.masks import CAUSAL, PLAIN, Mask, Softmax
from hal.conformance.paged import GROUPED, Lengths, Shape, edges, held_entries, random_rotary
from hal.conformance.rig import REFERENCE, Rig, require, widened
from hal.ops.quantized import E4M3_MAX
from hal.ops.types import Batch, KVCache, Spans

_E4M3 = torch.float8_e4m3fn
_FEATURES = ("fp8_cache",)
_SCALES = 3 / 64, 5 / 256


def _scene(
    rig: Rig, shape: Shape, block_size: int, lengths: Lengths, width: int, ragged: bool
) -> tuple[KVCache, KVCache, Batch]:
    """The backend's cache, a float64 copy of its pages, and a batch. Every entry that no request holds is NaN."""
    block_size = rig.settle(shape, block_size, len(lengths(block_size)), max(lengths(block_size)), features=_FEATURES)
    held, batch = held_entries(rig, block_size, lengths(block_size), width, 0, False)
    if ragged:
        batch = replace(batch, spans=Spans(torch.arange(len(batch.lengths) + 1, dtype=torch.int32) * width, width))
    size = (held.shape[0], block_size, *shape[1:])
    cache, copies = replace(rig.ops.new_cache(size, _E4M3, rig.backend.device), scales=_SCALES), []
    for pages, scale in zip((cache.keys, cache.values), _SCALES, strict=True):
        require(pages.dtype == _E4M3, f"The new cache is {pages.dtype}.")
        entries = (rig.randn(*size) / scale).masked_fill(~held[..., None, None], torch.nan).to(_E4M3)
        pages.copy_(rig.put(entries))
        copies.append(entries.double())
    return cache, KVCache(*copies, scales=_SCALES), batch


def rope_cache(rig: Rig, shape: Shape, block_size: int, lengths: Lengths, width: int) -> None:
    """One value is too large for 8 bits, and must become the largest that they hold."""
    (heads, kv_heads, size), (cache, wanted, batch) = shape, _scene(rig, shape, block_size, lengths, width, False)
    qkv = rig.randn(len(batch.cache_slots), (heads + 2 * kv_heads) * size, scale=2)
    qkv[0, -1] = -3 * E4M3_MAX * _SCALES[1]
    rotary = random_rotary(rig, len(qkv), size)
    queries = rig.ops.rope_cache(rig.input(qkv), rig.input(rotary), cache, rig.input(batch))
    rig.close_to("The query tensor", rig.result(queries), REFERENCE.rope_cache(widened(qkv), rotary, wanted, batch))
    after = widened(rig.get(cache))
    for name, got, exact in (("keys", after.keys, wanted.keys), ("values", after.values, wanted.values)):
        # Half of e4m3's last place, and a little for what was rounded before.
        near = torch.isclose(got, exact, rtol=0.07, atol=0.5 if name == "keys" else 2**-9, equal_nan=True)
        require(near.all(), f"{int((~near).sum())} of the cached {name} are not the nearest 8-bit floats.")


def attention(
    rig: Rig,
    shape: Shape,
    block_size: int,
    lengths: Lengths,
    width: int,
    window: int | None = None,
    ragged: bool = False,
    mask: Mask = CAUSAL,
    softmax: Softmax = PLAIN,
) -> None:
    cache, contents, batch = _scene(rig, shape, block_size, lengths, width, ragged)
    queries = rig.randn(len(batch.cache_slots), shape[0], shape[2])
    seen = mask.draw(rig, len(batch.lengths), width) | softmax.keywords(queries)
    output = rig.ops.attention(rig.input(queries), cache, rig.input(batch), 1 / 8, window, **rig.input(seen))
    expected = REFERENCE.attention(widened(queries), contents, batch, 1 / 8, window, **widened(seen))
    rig.close_to("The output", rig.result(output), expected)


_VERIFY = {**GROUPED, "lengths": edges(4), "width": 4}
_CHUNKS = {**GROUPED, "lengths": lambda _: [90, 37], "width": 37, "ragged": True}
_REAL = {"shape": (32, 8, 128), "block_size": 16}

CASES = [
    *variants("ops/rope_cache", rope_cache, {"fp8": _VERIFY}, each_dtype=True, features=_FEATURES),
    *variants(
        "ops/attention",
        attention,
        {"fp8": _VERIFY, "fp8-window": {**GROUPED, "lengths": lambda _: [300, 6], "width": 1, "window": 200}},
        each_dtype=True,
        features=_FEATURES,
    ),
    *variants("ops/attention", attention, {"fp8-ragged": _CHUNKS}, each_dtype=True, features=(*_FEATURES, "ragged")),
    *real_variants(
        "ops/attention",
        attention,
        {
            "fp8": {**_REAL, "lengths": lambda _: [2100, 70], "width": 1},
            "fp8-40-requests": {**_REAL, "lengths": lambda _: [1 + 37 * at % 90 for at in range(40)], "width": 1},
        },
        _FEATURES,
    ),
    *real_variants(
        "ops/attention",
        attention,
        {"fp8-ragged": {**_REAL, "lengths": lambda _: [700], "width": 150, "ragged": True}},
        (*_FEATURES, "ragged"),
    ),
]
