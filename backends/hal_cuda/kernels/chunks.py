"""How the recurrent kernels cut a ragged call into chunks, on a grid that depends on shapes alone.

Request b's chunks are numbered from `offsets[b] // CHUNK + b + 1`. That leaves room for any count, so a program finds
its chunk with no table. The rows before the first request and after the last are cut up as requests -1 and `requests`.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

# These vary from call to call, in value or in alignment, and must not cause a compile.
VARYING = ["offsets", "slots", "kept", "requests", "tokens"]
# Of products in float32. TF32 truncates, and over a chunk that adds up to more than float16's rounding.
PRECISION = {torch.bfloat16: "tf32", torch.float16: "tf32x3", torch.float32: "ieee"}
_SEARCHED = tl.constexpr(128)  # offsets at once
_FORGOTTEN = tl.constexpr(-100.0)  # the logarithm of a decay that leaves nothing


class Requests(NamedTuple):
    """Request b takes `kept[b]` rows from `offsets[b]` on, and advances the state in `slots[b]`."""

    offsets: Tensor
    slots: Tensor
    kept: Tensor
    gaps: bool = False  # some may keep fewer rows than they have

    def chunks(self, tokens: int, chunk: int) -> int:
        return tokens // chunk + len(self.slots) + 2

    def new_output(self, like: Tensor, columns: int) -> Tensor:
        """The kernels write nothing to a request's rows that are not kept."""
        return (like.new_zeros if self.gaps else like.new_empty)(len(like), columns)


@triton.jit
def find_chunk(chunk, offsets, kept, requests, tokens, CHUNK: tl.constexpr):
    """The chunk's request and whether that is one; the request's first row, the chunk's, and the request's end.

    A spare chunk's first row is at the end or past it.
    """
    begun = tl.zeros((_SEARCHED,), tl.int32)
    for some in range(0, requests + 1, _SEARCHED):
        each = some + tl.arange(0, _SEARCHED)
        firsts = tl.load(offsets + each, each <= requests, 0) // CHUNK + each + 1
        begun += ((each <= requests) & (firsts <= chunk)).to(tl.int32)
    request = tl.sum(begun) - 1
    owned = (request >= 0) & (request < requests)
    start = tl.load(offsets + request, request >= 0, 0)
    end = tl.load(offsets + request + 1, request < requests, tokens)
    end = tl.minimum(end, start + tl.load(kept + request, owned, tokens).to(tl.int32))
    return request, owned, start, start + (chunk - start // CHUNK - request - 1) * CHUNK, end


@triton.jit
def rows_of(request, offsets, kept):
    """The request's first row, and the end of those that it keeps."""
    start = tl.load(offsets + request)
    return start, tl.minimum(tl.load(offsets + request + 1), start + tl.load(kept + request).to(tl.int32))


@triton.jit
def summed_logs(logs, live):
    """The logarithms of a chunk's decays, summed along axis 0: through each token, after it, and over all.

    The first comes in a high and a low part, or a steep decay would swamp the slight ones that follow it.
    """
    logs = tl.where(live, tl.where(logs < _FORGOTTEN, _FORGOTTEN, logs), 0.0).to(tl.float64)
    sums, whole = tl.cumsum(logs, 0), tl.sum(logs, 0)
    high = sums.to(tl.float32)
    return high, (sums - high.to(tl.float64)).to(tl.float32), (whole - sums).to(tl.float32), whole.to(tl.float32)
