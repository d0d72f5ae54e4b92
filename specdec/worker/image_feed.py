"""Bringing prompts' images to the passes that read them, through static buffers, so that those can be graphs."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

import hal
from specdec.engine.plan import Chunk
from specdec.engine.prompt_image import PromptImage, overlapping, position_shift
from specdec.models.source import ModelSource
from specdec.models.vision.tower import Tower
from specdec.state.images import ImageRows
from specdec.worker.packing import Pass
from specdec.worker.settings import Settings


class ImageFeed:
    """An image is encoded when a chunk first needs it, and forgotten once its last token has been read."""

    def __init__(self, registry: hal.GraphRegistry, settings: Settings, source: ModelSource, tower: Tower) -> None:
        self._tower, self._preprocessor = tower, source.preprocessor
        tokens = settings.pass_tokens
        shape = tokens, tower.levels + 1, source.arch.hidden
        self._positions = registry.buffer("mrope_positions", (3, tokens), torch.int64, dim=-1, per_token=True)
        self._mask = registry.buffer("image_mask", (tokens, 2), torch.bool, per_token=True)
        self._features = registry.buffer("image_features", shape, settings.dtype, per_token=True)
        self.encoded: dict[bytes, Tensor] = {}  # by digest

    def write(self, each: Pass) -> None:
        """Fill the buffers for a pass over chunks."""
        tokens, features = each.layout.tokens, self._features.tensor
        places, mask = torch.zeros(3, tokens, dtype=torch.int64), torch.zeros(tokens, 2, dtype=torch.bool)
        for chunk, row in zip(each.chunks, each.offsets, strict=False):
            places[:, row : row + chunk.count] = positions(chunk.images, chunk.start, chunk.count)
            for ahead, levels in enumerate((slice(-1), slice(-1, None))):
                start, end = chunk.start + ahead, chunk.start + ahead + chunk.count
                for image in overlapping(chunk.images, start, end):
                    first, last = max(start, image.start), min(end, image.end)
                    rows, encoded = slice(row + first - start, row + last - start), self._encode(image)
                    mask[rows, ahead] = True
                    features[rows, levels] = encoded[first - image.start : last - image.start, : 1 if ahead else None]
        self._positions.write(places, tokens)
        self._mask.write(mask, tokens)

    def rows(self, first: int, count: int) -> ImageRows:
        end = first + count
        return ImageRows(
            self._positions.view(end)[:, first:], self._mask.view(end)[first:], self._features.view(end)[first:]
        )

    def release(self, chunks: Sequence[Chunk]) -> None:
        """After a step's chunks, keep only the images that their next tokens lie in."""
        ends = [(chunk.images, chunk.start + chunk.count) for chunk in chunks]
        unread = {image.digest for images, end in ends for image in overlapping(images, end, end + 1)}
        self.encoded = {digest: features for digest, features in self.encoded.items() if digest in unread}

    def lightened(self, chunk: Chunk) -> Chunk:
        """`chunk` with no pixels but those that the next step would encode for it."""
        touched = overlapping(chunk.images, chunk.start, chunk.start + chunk.count + 1)
        wanted = {image for image in touched if image.digest not in self.encoded}
        images = (image if image in wanted else replace(image, pixels=image.pixels[:0]) for image in chunk.images)
        return replace(chunk, images=tuple(images))

    def _encode(self, image: PromptImage) -> Tensor:
        if image.digest not in self.encoded:
            self.encoded[image.digest] = self._tower(*self._preprocessor.patches(image.pixels))
        return self.encoded[image.digest]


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


def image_bytes(source: ModelSource, settings: Settings) -> int:
    """The buffers, one step's features, which reach an image past it at each end, and the tower's working memory."""
    if (vision := source.family.vision) is None:
        return 0
    largest, item = min(source.preprocessor.most_tokens, settings.max_model_len), settings.dtype.itemsize
    rows = 2 * (settings.pass_tokens + largest)
    return rows * (vision.levels + 1) * source.arch.hidden * item + vision.working_bytes(largest, item)
