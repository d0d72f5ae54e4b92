"""The prompts that a benchmark runs, as token ids, so that every contender reads the same."""

import logging
import random
from collections.abc import Iterator
from dataclasses import dataclass, replace

from specdec.errors import SpecdecError
from specdec.preflight import Preflight
from specdec.promptfiles import as_chat, read_prompts
from specdec.sampling import SamplingParams

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Item:
    tokens: list[int]
    params: SamplingParams
    category: str | None = None


@dataclass(frozen=True)
class Workload:
    items: list[Item]
    one_batch: bool = False  # each concurrency takes only as many items as it runs at once
    bad_lines: tuple[int, ...] = ()

    def batches(self, size: int) -> Iterator[list[Item]]:
        """All are full: the last is made up from the first items."""
        for start in range(0, size if self.one_batch else len(self.items), size):
            yield [self.items[at % len(self.items)] for at in range(start, start + size)]


def synthetic(preflight: Preflight, params: SamplingParams, length: int, count: int, one_batch: bool) -> Workload:
    generator, vocabulary = random.Random(0), range(preflight.source.shape.vocabulary)
    prompts = [preflight.encode({"prompt_token_ids": generator.choices(vocabulary, k=length)}) for _ in range(count)]
    return Workload([Item(tokens, _reseeded(params, at)) for at, tokens in enumerate(prompts)], one_batch)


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


def _reseeded(params: SamplingParams, offset: int) -> SamplingParams:
    """Each prompt samples in its own way, and in the same way for every drafter."""
    return replace(params, seed=((params.seed or 0) + offset) % 2**64)
