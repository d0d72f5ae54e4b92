"""Reading a tree's mask inside a kernel. `marks` is a vector of pointers, each to a row of `span` bytes."""

import torch
import triton
import triton.language as tl
from torch import Tensor


def mask_arguments(tree: Tensor | None) -> tuple[Tensor | None, int | None]:
    """The mask as bytes, and its span."""
    return (None, None) if tree is None else (tree.contiguous().view(torch.int8), tree.shape[2])


@triton.jit
def count_marked(marks, span):
    counts = tl.zeros(marks.shape, tl.int32)
    for start in range(0, span, 64):
        place = start + tl.arange(0, 64)[None, :]
        counts += tl.sum(tl.load(marks[:, None] + place, place < span, 0).to(tl.int32), 1)
    return counts


@triton.jit
def seen_bits(marks, span, first, horizon, KEYS: tl.constexpr):
    """For each row, a bit for each of the keys from place `first` on. A tile of bytes would spill registers.

    Keys before the mask have negative places, and a row sees those from its `horizon` on, or with None all of them.
    """
    tl.static_assert(KEYS <= 64)
    eighth = 8 * tl.arange(0, KEYS // 8)[None, :]
    bits = tl.zeros((marks.shape[0], KEYS // 8), tl.int32)
    for bit in tl.static_range(8):
        place = first + eighth + bit
        before = place < 0 if horizon is None else (place < 0) & (place >= horizon[:, None])
        bits |= tl.load(marks[:, None] + place, (place >= 0) & (place < span), before.to(tl.int8)).to(tl.int32) << bit
    return tl.sum(bits.to(tl.int64 if KEYS > 32 else tl.int32) << eighth, 1)


@triton.jit
def all_seen(marks, KEYS: tl.constexpr):
    return tl.full(marks.shape, -1, tl.int64 if KEYS > 32 else tl.int32)


@triton.jit
def hide_unseen(scores, bits):
    key = tl.arange(0, scores.shape[1])[None, :]
    return tl.where((bits[:, None] >> key) & 1 != 0, scores, -float("inf"))
