"""Random weights, seeded by name and alike on every device."""

import math
import zlib

import torch
from torch import Tensor

from specdec.models.checkpoint.tensors import Index, Stored

_PERIOD = 262_139  # a prime, so that no two rows of a real-sized matrix repeat


def dummy(name: str, shape: tuple[int, ...], std: float, device: torch.device, dtype: torch.dtype) -> Stored:
    """It is read onto `device`, and a part makes only its own run of the first dimension."""
    generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
    noise = torch.randn(min(math.prod(shape), _PERIOD), generator=generator) * std + ("norm" in name)
    period, inner = noise.to(device, dtype), math.prod(shape[1:])

    def read(index: Index) -> Tensor:
        rows = range(shape[0])[index[0]]
        start, count = rows.start * inner % len(period), len(rows) * inner
        values = period.repeat(-(-(start + count) // len(period)))[start : start + count]
        return values.view(-1, *shape[1:])[:, *index[1:]]

    return Stored(shape, "F32", lambda: read((slice(None),)), read)
