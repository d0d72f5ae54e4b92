"""Reading one rank's share of a stored tensor."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from specdec.models.checkpoint.codes import Codes, Scheme
from specdec.models.checkpoint.tensors import Index, Stored
from specdec.models.matrices.matrix import fused_codes, mapped
from specdec.models.matrices.quantizers import quantize
from specdec.models.sharding import Share

_EXPERT_WEIGHTS_AT_ONCE = 2**26


def read_values(stored: Stored, shares: Sequence[Share]) -> Tensor:
    """A whole tensor may be a view of the file."""
    if stored.read_part and any(share.partial for share in shares):
        return _gathered(stored.read_part, shares)
    return _cut(stored.read(), shares)


def read_codes(stored: Stored, shares: Sequence[Share], scheme: Scheme, device: torch.device) -> Codes:
    """Its own codes, or else those of its floats, rounded in whole rows on `device`."""
    *rows, inputs = shares
    if stored.codes:
        codes = mapped(partial(_cut, shares=rows), stored.codes.read())
    else:
        runs = [[*own, Share.of(inputs.whole)] for own in _by_experts(rows, inputs.whole)]
        codes = fused_codes([quantize(read_values(stored, run).to(device), scheme) for run in runs])
    whole = [Share.of(len(share)) for share in rows]
    groups = partial(_cut, shares=[*whole, inputs.groups(scheme.group or inputs.whole)])
    offsets = None if codes.offsets is None else groups(codes.offsets)
    own = Codes(_cut(codes.codes, [*whole, inputs]), groups(codes.scales), offsets)
    return mapped(partial(_owned, device=device), own)


def _owned(tensor: Tensor, device: torch.device) -> Tensor:
    """A backend may keep it, so it must be no view of the file."""
    return tensor.contiguous().to(device, copy=tensor.untyped_storage().nbytes() > tensor.nbytes)


def _by_experts(rows: Sequence[Share], inputs: int) -> list[Sequence[Share]]:
    """A stack in runs of a few experts, so that its floats are never all in memory."""
    if len(rows) == 1:
        return [rows]
    experts, outputs = rows
    step = max(1, _EXPERT_WEIGHTS_AT_ONCE // (outputs.whole * inputs))
    every = range(experts.whole)
    return [[Share(experts.whole, (every[at : at + step],)), outputs] for at in every[::step]]


def _cut(tensor: Tensor, shares: Sequence[Share]) -> Tensor:
    return _gathered(tensor.__getitem__, shares) if any(share.partial for share in shares) else tensor


def _gathered(read: Callable[[Index], Tensor], shares: Sequence[Share]) -> Tensor:
    """A copy. Only one dimension may have several runs."""
    dim = max(range(len(shares)), key=lambda at: len(shares[at].runs) if shares[at].partial else 0)
    bounds = [slice(share.runs[0].start, share.runs[-1].stop) for share in shares]
    return torch.cat(
        [read((*bounds[:dim], slice(run.start, run.stop), *bounds[dim + 1 :])) for run in shares[dim].runs], dim
    )
