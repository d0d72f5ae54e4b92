"""Samples on disk. Only a few shards are in memory at once, however many there are."""

import random
from collections.abc import Iterable, Iterator
from itertools import count

import torch
from torch import Tensor

from specdec.train.folder import WORK, Folder
from specdec.train.samples import Sample, pack, unpack

SHARD_BYTES = 32 * 2**20
LEAST_ANSWERS = 2  # the first is trained on, and the second is held out
_SHUFFLED_TOGETHER = 8  # shards
_HELD_OUT_EVERY, _MOST_HELD_OUT = 16, 128


class Shards:
    def __init__(self, folder: Folder) -> None:
        self._folder, self._run = folder, folder.run
        self._waiting: dict[str, list[Sample]] = {"train": [], "held-out": []}
        self.waiting_bytes = 0

    def add(self, sample: Sample) -> None:
        turn, place = divmod(self._run.answers, _HELD_OUT_EVERY)
        self._waiting["held-out" if place == 1 and turn < _MOST_HELD_OUT else "train"].append(sample)
        self._run.answers += 1
        self._run.tokens += len(sample)
        self.waiting_bytes += sample.states.nbytes + sample.tokens.nbytes

    def flush(self) -> None:
        """Write the waiting samples, and then run.json."""
        for kind, samples in self._waiting.items():
            if samples:
                self._folder.write_tensors(_name(kind, self._run.shards[kind]), pack(samples))
                self._run.shards[kind] += 1
                samples.clear()
        self._run.shard_bytes += self.waiting_bytes
        self.waiting_bytes = 0
        self._folder.save_run()

    def held_out(self) -> Iterator[Sample]:
        for at in range(self._run.shards["held-out"]):
            yield from self._read("held-out", at)

    def shuffled(self, seed: int) -> Iterator[Sample]:
        """One pass over the training samples."""
        chance, total = random.Random(seed), self._run.shards["train"]
        order = chance.sample(range(total), total)
        for start in range(0, total, _SHUFFLED_TOGETHER):
            samples = [each for at in order[start : start + _SHUFFLED_TOGETHER] for each in self._read("train", at)]
            yield from chance.sample(samples, len(samples))

    def endless(self, seed: int) -> Iterator[Sample]:
        for each in count(seed):
            yield from self.shuffled(each)

    def token_counts(self, vocabulary: int) -> Tensor:
        counts = torch.zeros(vocabulary, dtype=torch.int64)
        for at in range(self._run.shards["train"]):
            counts += self._folder.read_tensors(_name("train", at), "tokens")[0]["tokens"].bincount(None, vocabulary)
        return counts

    def _read(self, kind: str, at: int) -> list[Sample]:
        return unpack(self._folder.read_tensors(_name(kind, at), "tokens", "states", "spans")[0])


def grouped(samples: Iterable[Sample], tokens: int) -> Iterator[list[Sample]]:
    """Groups that reach `tokens`, and what is left over."""
    group, size = [], 0
    for sample in samples:
        group.append(sample)
        size += len(sample)
        if size >= tokens:
            yield group
            group, size = [], 0
    if group:
        yield group


def _name(kind: str, at: int) -> str:
    return f"{WORK}/{kind}-{at:06d}.safetensors"
