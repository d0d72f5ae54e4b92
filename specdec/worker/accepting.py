"""Which of a request's drafts are the target's own samples."""

import torch
from torch import Tensor


def accept(drafts: Tensor, drafted: Tensor, sampled: Tensor) -> Tensor:
    """How many of a chain's leading drafts are accepted."""
    if drafts.shape[1] == 0:
        return drafted
    column = torch.arange(drafts.shape[1], device=drafts.device)
    return torch.minimum(drafted, torch.where(drafts == sampled[:, :-1], drafted[:, None], column).amin(1))


def accept_path(drafts: Tensor, drafted: Tensor, sampled: Tensor, tree: Tensor, height: int) -> tuple[Tensor, Tensor]:
    """How many drafts of a tree are accepted, and the rows on the path to the last, as (requests, 1 + height).

    Row 0 is the root, and row i is draft i - 1. Past its end a path holds each place's own number.
    """
    row = torch.arange(tree.shape[1], device=tree.device)
    parents = (tree.tril(-1) * row)[:, 1:].amax(2)
    wrong = (drafts != sampled.gather(1, parents)) | (row[1:] > drafted[:, None])
    rejected = (tree[:, :, 1:] & wrong[:, None]).any(2)
    accepted, last = (tree[:, :, 1:].sum(2) * ~rejected).max(1)
    passed = tree.gather(1, last[:, None, None].expand(-1, 1, len(row))).cumsum(2)
    place = row[: 1 + height]
    return accepted, torch.where(place <= accepted[:, None], (passed <= place[:, None]).sum(2), place)
