"""Bringing weights into the L2 cache while a kernel waits its turn, so that small kernels do not leave memory idle."""

import triton
import triton.language as tl
from torch import Tensor

_THREADS = tl.constexpr(128)
_MOST_BYTES = 4 * 2**20  # for one kernel. More would delay the small kernels' own reads.


def row_bytes(weight: Tensor, rows: int) -> int:
    """How much to ask for of each of the `rows` that a kernel will read. Requests go by 16 aligned bytes."""
    whole = weight.shape[-1] * weight.itemsize
    return 0 if whole % 16 or weight.data_ptr() % 16 else min(whole, _MOST_BYTES // rows // 128 * 128)


@triton.jit
def thread_numbers():
    """For a program of four warps. The threads that share an element of a shorter vector would each ask for it."""
    return tl.arange(0, _THREADS)


@triton.jit
def prefetch(starts, counts):
    """Ask for `counts` bytes at each pointer. It takes Hopper or later, as `CHAINED` does."""
    tl.inline_asm_elementwise(
        "{ .reg .pred some; setp.gt.s32 some, $2, 0; @some cp.async.bulk.prefetch.L2.global [$1], $2; mov.b32 $0, 0; }",
        "=r,l,r",
        [starts.to(tl.int64), counts],
        dtype=tl.int32,
        is_pure=False,
        pack=1,
    )
