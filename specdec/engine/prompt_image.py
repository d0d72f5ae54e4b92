"""A prompt's images: where they lie among its tokens."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np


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
