"""The prompts that a benchmark runs, as token ids, so that every contender reads the same."""

import logging
import random
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import cycle, islice

from PIL import Image

from specdec.common import checks
from specdec.errors import SpecdecError
from specdec.frontend.images import MAX_PIXELS
from specdec.frontend.inputs import Prompt
from specdec.frontend.preflight import Preflight
from specdec.frontend.promptfiles import as_chat, read_prompts
from specdec.sampling import SamplingParams

log = logging.getLogger(__name__)

_MOST_PIXELS = 2**29  # of all of a workload's pictures, which are held at once


@dataclass(frozen=True)
class Item:
    tokens: list[int]
    params: SamplingParams
    category: str | None = None
    illustrated: Prompt | None = None  # what `tokens` were expanded from, if they hold an image

    @property
    def prompt(self) -> Prompt:
        return self.illustrated or {"prompt_token_ids": self.tokens}


@dataclass(frozen=True)
class Workload:
    items: list[Item]
    one_batch: bool = False  # each concurrency takes only as many items as it runs at once
    bad_lines: tuple[int, ...] = ()

    def batches(self, size: int) -> Iterator[list[Item]]:
        """All are full: the last is made up from the first items."""
        for start in range(0, size if self.one_batch else len(self.items), size):
            yield [self.items[at % len(self.items)] for at in range(start, start + size)]


def synthetic(
    preflight: Preflight,
    params: SamplingParams,
    length: int,
    count: int,
    one_batch: bool,
    image_size: str | None = None,
    own_pictures: bool = False,
) -> Workload:
    """With `image_size`, as WxH, a picture of noise comes before each prompt's `length` tokens.

    It is the same one unless `own_pictures` is set. Prompts that are read together encode a shared picture only once.
    """
    generator, vision = random.Random(0), preflight.source.family.vision
    vocabulary = [
        token for token in range(preflight.source.arch.vocabulary) if not vision or token != vision.placeholder
    ]
    noise, items = [] if image_size is None else _noise(image_size, count if own_pictures else 1), []
    for at in range(count):
        pictures = [noise[at]] if noise and own_pictures else noise
        tokens = ([vision.placeholder] if vision and pictures else []) + generator.choices(vocabulary, k=length)
        prompt = {"prompt_token_ids": tokens, "multi_modal_data": {"image": pictures}}
        items.append(Item(preflight.encode(prompt), _reseeded(params, at), illustrated=prompt if pictures else None))
    return Workload(items, one_batch)


def from_file(preflight: Preflight, params: SamplingParams, path: str, chat: bool, count: int | None) -> Workload:
    """`count` takes prompts evenly from the whole file, since files such as Spec-Bench's are sorted by category."""
    items, bad = [], []
    for entry in read_prompts(path):
        try:
            if entry.prompt is None:
                raise SpecdecError(entry.error)
            tokens = preflight.encode(as_chat(entry.prompt) if chat and isinstance(entry.prompt, str) else entry.prompt)
        except SpecdecError as error:
            log.error("%s, line %d: %s", path, entry.line, error)
            bad.append(entry.line)
        else:
            items.append(Item(tokens, _reseeded(params, entry.line), entry.category))
    if not items:
        raise SpecdecError(f"No prompt in {path} can be run.")
    kept = min(count or len(items), len(items))
    return Workload([items[at * len(items) // kept] for at in range(kept)], bad_lines=tuple(bad))


def repeated(items: Sequence[Item], count: int) -> list[Item]:
    """`count` items, going round `items` as often as that takes."""
    return list(islice(cycle(items), count))


def _noise(size: str, count: int) -> list[Image.Image]:
    sides = re.fullmatch(r"(\d{1,8})x(\d{1,8})", size)
    width, height = map(int, sides.groups()) if sides else (0, 0)
    if not 0 < width * height <= MAX_PIXELS:
        raise checks.refuse(
            "--image-size", f"a width and height such as 640x480, of at most {MAX_PIXELS:,} pixels", size
        )
    if count * width * height > _MOST_PIXELS:
        raise SpecdecError(
            f"{count} pictures of {size} are over {_MOST_PIXELS:,} pixels in all. Lower --num-prompts or --image-size."
        )
    generator = random.Random(0)
    return [Image.frombytes("RGB", (width, height), generator.randbytes(3 * width * height)) for _ in range(count)]


def _reseeded(params: SamplingParams, offset: int) -> SamplingParams:
    """Each prompt samples in its own way, and in the same way for every drafter."""
    return replace(params, seed=((params.seed or 0) + offset) % 2**64)
