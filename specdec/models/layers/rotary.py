"""Looking up each token's rotation, by one position or, with M-RoPE, by three."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

import hal
from specdec.common import checks
from specdec.errors import SpecdecError
from specdec.models.architecture import Architecture
from specdec.models.context import BuildContext
from specdec.state.batch import ForwardBatch, Segment


class Rotation(NamedTuple):
    """What every layer of one pass hands to `rope_cache` or `latent_cache`."""

    cos_sin: Tensor  # (tokens, [cos ; sin])
    prepared: dict[int, tuple[Tensor, ...]]  # by a backend that has that feature, under the id of each `hal.Batch`

    def keywords(self, paged: hal.Batch) -> dict[str, Any]:
        return {"prepared": self.prepared[id(paged)]} if self.prepared else {}


class Rotary:
    def __init__(self, context: BuildContext, arch: Architecture) -> None:
        self._table, axes = context.rotary_table(arch), arch.rotary_axes
        self._axes = None if axes is None else axes.repeat(2).to(context.device)
        self._context, self._prepares = context, context.features.offers("prepared_rope")

    def __call__(self, batch: ForwardBatch) -> Rotation:
        context, cos_sin, prepared = self._context, batch.each(self._look_up), {}
        if self._prepares:
            for segment, rows in zip(batch.writer.segments, batch.writer.rows, strict=True):
                for paged in segment.paged:
                    prepared[id(paged)] = context.ops.prepare_rope(cos_sin[rows], paged, context.dtype)
        return Rotation(cos_sin, prepared)

    def _look_up(self, batch: Segment) -> Tensor:
        """Without M-RoPE, a token's position is its index even after an image."""
        if self._axes is None or batch.shifts is None:
            return self._table[batch.index.flatten()]
        if batch.images is None:
            return self._table[(batch.index + batch.shifts[:, None]).flatten()]
        return self._table.gather(0, batch.images.positions.T.index_select(1, self._axes))


def rotary_axes(arch: Architecture, section: Any, interleaved: bool) -> Tensor:
    """For each frequency, which of (time, row, column) turns it. `section` says how many each of them has."""
    count = len(arch.frequencies)
    shares = [checks.integer("mrope_section", each, 0, 2**24) for each in checks.sequence("mrope_section", section, 3)]
    if len(shares) != 3 or (sum(shares) != count and not interleaved):
        raise SpecdecError(f"mrope_section {shares} does not share {count} rotary frequencies among three axes.")
    if interleaved:
        return torch.tensor([at % 3 if at < 3 * shares[at % 3] else 0 for at in range(count)])
    return torch.tensor([axis for axis, share in enumerate(shares) for _ in range(share)])
