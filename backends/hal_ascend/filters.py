"""Min-p, top-k and top-p, without sorting the vocabulary. Each cuts a row of scores at some score.

A sorted sample of the row gives pivots that are about `_GAP` tokens apart. Bisection finds the last pivot above the
cut, and the `_WINDOW` best scores under that pivot then hold the cut itself. A gap outgrows the window with a chance
under 1e-11, and the cut would then be a little high.
"""

import itertools
import math
from collections.abc import Callable

import torch
from torch import Tensor

_WINDOW, _GAP = 4096, 2400
_SAMPLES_PER_PIVOT = 128
_GOLDEN = 0.6180339887  # steps of this share of a row spread evenly over it, and follow no short period


def filtered(scores: Tensor, min_p: Tensor, top_k: Tensor, top_p: Tensor) -> Tensor:
    """`scores`, with -inf for each that the reference sampler would drop."""
    best, pivots = scores.amax(-1, keepdim=True), _pivots(scores)
    count = torch.where(top_k > 0, top_k.float(), torch.inf)
    kth = _lowest_kept(scores, pivots, count, lambda kept: kept.sum(-1, True, dtype=torch.float32), torch.ones_like)
    floor = torch.maximum(best + min_p.log(), kth)

    def mass_of(some: Tensor) -> Tensor:
        return torch.where(some < floor, 0, (some - best).exp())

    mass = mass_of(scores)
    budget = top_p * mass.sum(-1, True)
    nucleus = _lowest_kept(scores, pivots, budget, lambda kept: torch.where(kept, mass, 0).sum(-1, True), mass_of)
    return scores.masked_fill(scores < torch.where(top_p < 1, torch.maximum(floor, nucleus), floor), -torch.inf)


def _pivots(scores: Tensor) -> Tensor:
    """Falling from infinity, and a power of two of them."""
    size = scores.shape[-1]
    samples = _SAMPLES_PER_PIVOT << ((size - 1) // _GAP).bit_length()
    step = next(step for step in itertools.count(int(size * _GOLDEN) + 1) if math.gcd(step, size) == 1)
    columns = torch.arange(0, samples * step, step, device=scores.device) % size
    pivots = scores.index_select(-1, columns).sort(-1, descending=True).values[..., ::_SAMPLES_PER_PIVOT].contiguous()
    pivots[..., 0].fill_(torch.inf)
    return pivots


def _lowest_kept(
    scores: Tensor,
    pivots: Tensor,
    budget: Tensor,
    total: Callable[[Tensor], Tensor],
    weights: Callable[[Tensor], Tensor],
) -> Tensor:
    """The lowest score that has less than `budget` of weight above it.

    `total` sums the weights under a mask over the row, and `weights` gives those of some of its scores.
    """
    while pivots.shape[-1] > 1:
        higher, lower = pivots.chunk(2, -1)
        pivots = torch.where(total(scores >= lower[..., :1]) < budget, lower, higher)
    kept = scores >= pivots
    window = scores.masked_fill(kept, -torch.inf).topk(min(_WINDOW, scores.shape[-1])).values
    within = weights(window).cumsum(-1) < budget - total(kept)
    return window.gather(-1, within[..., :-1].sum(-1, True))
