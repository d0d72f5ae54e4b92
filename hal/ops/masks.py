"""Which keys each token of a rectangle attends to."""

import torch
from torch import Tensor

from hal.ops.types import Batch


def unseen(
    batch: Batch,
    rows: slice,
    at: Tensor,
    window: int | None = None,
    bidirectional: bool = False,
    tree: Tensor | None = None,
) -> Tensor:
    """(requests, tokens, keys): whether each request's `rows` do not see the keys at the indices `at`.

    The other arguments are those of `Ops.attention`.
    """
    lengths = batch.lengths[:, None, None]
    if tree is None:
        own = lengths - batch.width + torch.arange(batch.width, device=at.device)[rows, None]
        hidden = at >= lengths if bidirectional else at > own
        return hidden if window is None else hidden | ((at - own).abs() >= window)
    tree, span = tree[:, rows], tree.shape[2]
    place = at - (lengths - span)  # in the mask
    marked = tree.gather(2, place.clamp(0, span - 1).expand(-1, tree.shape[1], -1)) & (place < span)
    before = place < 0
    if window is not None:
        before = before & (place >= tree.sum(2, keepdim=True) - window)
    return ~torch.where(place < 0, before, marked)
