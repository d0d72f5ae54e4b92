"""cuDNN's attention for a block of tokens that all see a block of keys.

torch builds a plan for each shape, which takes far longer than a step, and keeps it for the calling thread alone. So
there is one shape, and one thread makes every call.
"""

from concurrent.futures import ThreadPoolExecutor

import torch
import triton
import triton.language as tl
from torch import Tensor

from hal_cuda.kernels.card import Card, take_turn
from hal_cuda.kernels.dense import Keys, Rows

TOKENS, KEYS = 4096, 4096
_ELEMENTS_AT_ONCE = 2048
_caller = ThreadPoolExecutor(1, "cudnn")


def workspace_bytes(heads: int, size: int) -> int:
    return TOKENS * heads * (2 * size + 4)


def attend_block(card: Card, rows: Rows, keys: Keys, begin: int, low: int) -> None:
    """Add `KEYS` keys from index `low` on to the results of the `TOKENS` tokens from `begin` on."""
    own, (_, heads, size) = slice(begin, begin + TOKENS), rows.out.shape
    part, masses = _attended(rows.queries[own], keys, rows.scale)
    at_once = _ELEMENTS_AT_ONCE // size
    card.launch(
        _add_part,
        (TOKENS * heads // at_once,),
        *(part.contiguous(), masses.contiguous(), rows.out[own], rows.masses[own], low),
        TOKENS=TOKENS,
        HEADS=heads,
        SIZE=size,
        ROWS=at_once,
    )


def _attended(queries: Tensor, keys: Keys, scale: float) -> tuple[Tensor, Tensor]:
    """-> (tokens, heads, size), and (heads, tokens) natural logarithms of the softmax's sums."""
    stream, given = torch.cuda.current_stream(queries.device), (queries, keys.keys, keys.values)

    def call() -> tuple[Tensor, Tensor]:
        with torch.inference_mode(), torch.cuda.device(queries.device), torch.cuda.stream(stream):
            by_head = (each[None].transpose(1, 2) for each in given)
            out, masses, *_ = torch.ops.aten._scaled_dot_product_cudnn_attention(*by_head, None, True, scale=scale)
            return out[0].transpose(0, 1), masses.reshape(-1, len(queries))

    return _caller.submit(call).result()


@triton.jit(do_not_specialize=["masses", "low"])
def _add_part(
    part, part_masses, out, masses, low,
    TOKENS: tl.constexpr, HEADS: tl.constexpr, SIZE: tl.constexpr, ROWS: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    take_turn(CHAINED)
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None]
    at = row * SIZE + tl.arange(0, SIZE)[None, :]
    old = tl.load(masses + row, low > 0, -1e30)
    new = tl.load(part_masses + row % HEADS * TOKENS + row // HEADS) * 1.4426950408889634  # to base 2
    top = tl.maximum(old, new)
    fade, weight = tl.exp2(old - top), tl.exp2(new - top)
    mixed = tl.load(out + at, low > 0, 0.0).to(tl.float32) * fade + tl.load(part + at).to(tl.float32) * weight
    tl.store(out + at, mixed / (fade + weight))
    tl.debug_barrier()  # Every thread has read the old mass.
    tl.store(masses + row, top + tl.log2(fade + weight))
