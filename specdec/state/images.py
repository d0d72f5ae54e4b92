"""A prompt's images: where they lie among its tokens, and the three-axis positions that follow from that."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor


@dataclass(frozen=True, eq=False)
class PromptImage:
    """`rows` x `columns` tokens from `start`, in row-major order."""

    start: int
    rows: int
    columns: int
    pixels: np.ndarray  # (height, width, 3) bytes, at the size that the tower reads
    digest: bytes  # of the pixels and their shape

    @property
    def end(self) -> int:
        return self.start + self.rows * self.columns


def overlapping(images: Sequence[PromptImage], start: int, end: int) -> list[PromptImage]:
    return [image for image in images if image.start < end and start < image.end]


def position_shift(images: Sequence[PromptImage]) -> int:
    """Position minus index, for the text after these images. An image uses as many positions as its longer side."""
    return sum(max(image.rows, image.columns) - image.rows * image.columns for image in images)


def positions(images: Sequence[PromptImage], start: int, count: int) -> Tensor:
    """(time, row, column) for the `count` tokens from `start`, on the host."""
    index = torch.arange(start, start + count)
    found = index.repeat(3, 1) + position_shift([image for image in images if image.end <= start])
    for image in overlapping(images, start, start + count):
        first, last = max(image.start - start, 0), image.end - start
        cell = index[first:last] - image.start
        corner = found[0, first] - cell[0]
        found[:, first:last] = corner + torch.stack([cell * 0, cell // image.columns, cell % image.columns])
        found[:, last:] += position_shift([image])
    return found


@dataclass(frozen=True)
class ImageRows:
    """What images bring to a pass over prompts. Each request has one row more than the pass: its next token's."""

    positions: Tensor  # (3, requests * width)
    mask: Tensor  # (requests, width + 1, 1): which rows are an image's
    features: Tensor  # (requests, width + 1, levels, hidden); anything, even NaN, outside the mask

    def embed(self, embedded: Tensor, following: bool = False) -> Tensor:
        """`embedded` tokens with features in place of placeholders. They are the pass's or, if `following`, one on."""
        return self._fill(embedded, 0, slice(1, None) if following else slice(-1), add=False)

    def deepen(self, x: Tensor, layer: int) -> Tensor:
        """`layer`'s output, plus the features that the tower makes for that depth, if any."""
        return self._fill(x, layer + 1, slice(-1), add=True) if layer + 1 < self.features.shape[2] else x

    def _fill(self, x: Tensor, level: int, rows: slice, add: bool) -> Tensor:
        features = self.features[:, rows, level]
        x = x.view(features.shape)
        return torch.where(self.mask[:, rows], x + features if add else features, x).flatten(0, 1)
