"""A quantized weight, in the one form that every format's reader gives. `hal.Quantization` describes the fields."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

import hal


@dataclass(frozen=True)
class Scheme:
    """What is known of a weight's codes before they are read."""

    kind: str
    group: int | None = None  # None is one scale for a whole row
    offsets: bool = False
    activations: bool = False


class Codes(NamedTuple):
    """Each tensor has a row for each output, whatever the file's own blocks."""

    codes: Tensor  # (..., outputs, inputs) int8
    scales: Tensor  # (..., outputs, groups) float32
    offsets: Tensor | None = None

    def quantization(self, scheme: Scheme, dtype: torch.dtype) -> hal.Quantization:
        inputs = self.codes.shape[-1]
        return hal.Quantization(
            kind=scheme.kind,
            group=min(scheme.group or inputs, inputs),
            scales=self.scales,
            offsets=self.offsets,
            dtype=dtype,
            activations=scheme.activations,
        )

    def expanded(self, scheme: Scheme, dtype: torch.dtype = torch.float32) -> Tensor:
        return self.quantization(scheme, dtype).expand(self.codes)

    def expanded_part(self, scheme: Scheme, index: tuple[slice, ...]) -> Tensor:
        """Only the groups that `index` touches are expanded."""
        index = (*index, *(slice(0, size) for size in self.codes.shape[len(index) :]))
        rows, inputs, group = index[:-1], index[-1], scheme.group or self.codes.shape[-1]
        first, last = inputs.start // group, -(-inputs.stop // group)
        groups = (*rows, slice(first, last))
        offsets = None if self.offsets is None else self.offsets[groups]
        part = Codes(self.codes[(*rows, slice(first * group, inputs.stop))], self.scales[groups], offsets)
        return part.expanded(scheme)[..., inputs.start - first * group :]


class StoredCodes(NamedTuple):
    scheme: Scheme
    read: Callable[[], Codes]
