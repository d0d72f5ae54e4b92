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
def sees(marks, span, places, horizon):
    """(rows, places). Keys before the mask have negative places, and a row sees those from its `horizon` on."""
    place = places[None, :]
    before = place < 0 if horizon is None else (place < 0) & (place >= horizon[:, None])
    return before | (tl.load(marks[:, None] + place, (place >= 0) & (place < span), 0) != 0)
