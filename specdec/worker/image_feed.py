"""Bringing prompts' images to the passes that read them, through static buffers, so that those can be graphs."""

from collections.abc import Sequence

import torch
from torch import Tensor

import hal
from specdec.engine.plan import Chunk
from specdec.engine.prompt_image import PromptImage, overlapping, position_shift
from specdec.models.source import ModelSource
from specdec.models.vision.tower import Tower
from specdec.state.batch import ImageRows
from specdec.worker.settings import Settings


class ImageFeed:
    """An image is encoded when a chunk first needs it, and forgotten once its last token has been read."""

    def __init__(self, registry: hal.GraphRegistry, settings: Settings, source: ModelSource, tower: Tower) -> None:
        self._tower, self._preprocessor = tower, source.preprocessor
        tokens, rows = _most_tokens(settings), _most_tokens(settings) + settings.max_num_seqs
        shape = rows, tower.levels, source.arch.hidden
        self._positions = registry.buffer("mrope_positions", (3, tokens), torch.int64, dim=-1, per_token=True)
        self._mask = registry.buffer("image_mask", (rows,), torch.bool, per_token=True)
        self._features = registry.buffer("image_features", shape, settings.dtype, per_token=True)
        self.encoded: dict[bytes, Tensor] = {}  # by digest

    def write(self, chunks: Sequence[Chunk], width: int) -> None:
        """Fill the buffers for a pass over these chunks."""
        requests = len(chunks)
        places = [positions(chunk.images, chunk.start, width) for chunk in chunks]
        self._positions.write(torch.cat(places, 1), requests * width)
        mask, features = torch.zeros(requests, width + 1, dtype=torch.bool), self.rows(requests, width).features
        for row, chunk in enumerate(chunks):
            start, end = chunk.start, chunk.start + chunk.count + 1
            for image in overlapping(chunk.images, start, end):
                first, last = max(start, image.start), min(end, image.end)
                columns = slice(first - start, last - start)
                mask[row, columns] = True
                features[row, columns] = self._encode(image)[first - image.start : last - image.start]
        self._mask.write(mask.flatten(), mask.numel())

    def rows(self, requests: int, width: int) -> ImageRows:
        shape, count = (requests, width + 1), requests * (width + 1)
        mask, features = self._mask.view(count).view(*shape, 1), self._features.view(count).unflatten(0, shape)
        return ImageRows(self._positions.view(requests * width), mask, features)

    def release(self, chunks: Sequence[Chunk]) -> None:
        """After a step's chunks, keep only the images that their next tokens lie in."""
        ends = [(chunk.images, chunk.start + chunk.count) for chunk in chunks]
        unread = {image.digest for images, end in ends for image in overlapping(images, end, end + 1)}
        self.encoded = {digest: features for digest, features in self.encoded.items() if digest in unread}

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
    rows = 2 * (_most_tokens(settings) + largest) + settings.max_num_seqs
    return rows * vision.levels * source.arch.hidden * item + vision.working_bytes(largest, item)


def _most_tokens(settings: Settings) -> int:
    return min(settings.token_budget, settings.max_num_seqs * settings.capacity)
