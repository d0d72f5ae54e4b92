"""Samples on disk. Only a few shards are in memory at once, however many there are."""

import random
from collections.abc import Iterator
from itertools import accumulate, count

import torch
from torch import Tensor

from specdec.train.folder import WORK, Folder
from specdec.train.samples import Sample, pack, unpack
from specdec.train.world import World

SHARD_BYTES = 32 * 2**20
LEAST_ANSWERS = 2  # the first is trained on, and the second is held out
_SHUFFLED_TOGETHER = 8  # shards
_HELD_OUT_EVERY, _MOST_HELD_OUT = 16, 128


class Shards:
    """Any rank may read any shard, whichever wrote it."""

    def __init__(self, folder: Folder, world: World) -> None:
        self._folder, self._run, self._world = folder, folder.run, world
        self.waiting: list[Sample] = []  # this rank's, not yet written
        self.waiting_bytes = 0

    def add(self, sample: Sample) -> None:
        self.waiting.append(sample)
        self.waiting_bytes += sample.states.nbytes + sample.tokens.nbytes

    def flush(self) -> None:
        """All ranks write their waiting samples, and then run.json names them."""
        run, own = self._run, [len(self.waiting), sum(map(len, self.waiting)), self.waiting_bytes]
        answers, tokens, sizes = zip(*self._world.gather(own), strict=True)
        firsts, shards = [*accumulate(answers, initial=run.answers)], dict(run.shards)
        for rank in range(self._world.size):
            kinds = [_kind(number) for number in range(firsts[rank], firsts[rank + 1])]
            for kind in dict.fromkeys(kinds):
                if rank == self._world.rank:
                    samples = [sample for sample, its in zip(self.waiting, kinds, strict=True) if its == kind]
                    self._folder.write_tensors(shard_name(kind, shards[kind]), pack(samples))
                shards[kind] += 1
        self._world.gather(None)
        run.shards, run.answers = shards, firsts[-1]
        run.tokens, run.shard_bytes = run.tokens + sum(tokens), run.shard_bytes + sum(sizes)
        self.waiting, self.waiting_bytes = [], 0
        self._folder.save_run()

    def held_out(self) -> Iterator[Sample]:
        """This rank's share."""
        for at in range(self._world.rank, self._run.shards["held-out"], self._world.size):
            yield from self._read("held-out", at)

    def shuffled(self, seed: int, rank: int = 0, ranks: int = 1) -> Iterator[Sample]:
        """One rank's share of one pass over the training samples. With too few shards, it is a whole pass."""
        total = self._run.shards["train"]
        order, chance = random.Random(seed).sample(range(total), total), random.Random(seed * ranks + rank)
        order = order[rank::ranks] if total >= ranks else order
        for start in range(0, len(order), _SHUFFLED_TOGETHER):
            samples = [each for at in order[start : start + _SHUFFLED_TOGETHER] for each in self._read("train", at)]
            yield from chance.sample(samples, len(samples))

    def endless(self, seed: int) -> Iterator[Sample]:
        """This rank's share of pass after pass."""
        for each in count(seed):
            yield from self.shuffled(each, self._world.rank, self._world.size)

    def dtype(self) -> torch.dtype:
        """The type that the target answered in."""
        return self._read("train", 0)[0].states.dtype

    def token_counts(self, vocabulary: int) -> Tensor:
        counts = torch.zeros(vocabulary, dtype=torch.int64)
        for at in range(self._run.shards["train"]):
            counts += self._folder.read_tensors(shard_name("train", at), "tokens")[0]["tokens"].bincount(
                None, vocabulary
            )
        return counts

    def _read(self, kind: str, at: int) -> list[Sample]:
        return unpack(self._folder.read_tensors(shard_name(kind, at), "tokens", "states", "spans")[0])


def _kind(answer: int) -> str:
    turn, place = divmod(answer, _HELD_OUT_EVERY)
    return "held-out" if place == 1 and turn < _MOST_HELD_OUT else "train"


def shard_name(kind: str, at: int) -> str:
    return f"{WORK}/{kind}-{at:06d}.safetensors"
