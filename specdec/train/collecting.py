"""The first phase of a run: answering prompts for a share of the budget."""

import logging
import shutil
from collections.abc import Callable
from contextlib import closing
from typing import NamedTuple

from specdec.train.answering import Answerer
from specdec.train.budget import Budget
from specdec.train.folder import Folder
from specdec.train.questions import Questions
from specdec.train.shards import LEAST_ANSWERS, SHARD_BYTES, Shards
from specdec.train.world import World
from specdec.worker.memory import size_text

log = logging.getLogger(__name__)

ANSWERING_SHARE = 0.55
_FLUSH_EVERY = _LOG_EVERY = 60  # seconds


class _Standing(NamedTuple):
    """What a rank tells the others before each of its engine's steps."""

    waiting: int  # answers that are not on disk yet
    waiting_bytes: int
    under_way: int
    idle: bool


class Collecting:
    """Each rank answers its own share of the prompts. They stop, and write shards, together."""

    def __init__(self, folder: Folder, shards: Shards, budget: Budget, world: World, most_bytes: int) -> None:
        self._run, self._shards, self._budget, self._world = folder.run, shards, budget, world
        room = min(world.gather(shutil.disk_usage(folder.path).free)) + folder.run.shard_bytes
        self._most_bytes, self._stopped = min(most_bytes, room // 2), False
        self._asked_before, self._unanswered_before = folder.run.asked, folder.run.unanswered
        self._other_seconds = folder.run.seconds - folder.run.answering_seconds
        self._logged = self._flushed = folder.run.seconds
        # Answering gets its share of the whole budget, but never more than that share of what earlier attempts left.
        self._deadline = min(
            self._other_seconds + ANSWERING_SHARE * budget.total,
            folder.run.seconds + ANSWERING_SHARE * (budget.total - folder.run.seconds),
        )

    def collect(self, questions: Questions, load: Callable[[], Answerer]) -> None:
        """The engine is loaded only if there is something for it to do."""
        run, world = self._run, self._world
        if run.exhausted or self._budget.left() <= 0 or (self._had_its_share(0) and run.answers >= LEAST_ANSWERS):
            return
        with closing(load()) as answerer:
            asked = questions.remaining(run.asked, run.unanswered, world.rank, world.size)
            for sample in answerer.answers(asked, lambda: self._go_on(answerer, idle=False)):
                self._shards.add(sample)
            while not self._stopped:  # this rank has run out of prompts, and others may not have
                self._go_on(answerer, idle=True)
            self._flush(answerer)
        self._log()

    def _go_on(self, answerer: Answerer, idle: bool) -> bool:
        own = _Standing(len(self._shards.waiting), self._shards.waiting_bytes, answerer.under_way, idle)
        ranks = [_Standing(*each) for each in self._world.gather(own)]
        self._stopped = all(rank.idle for rank in ranks) or not self._is_wanted(answerer, ranks)
        most = max(rank.waiting_bytes for rank in ranks)
        if most >= SHARD_BYTES or (most and self._run.seconds - self._flushed > _FLUSH_EVERY):
            self._flush(answerer)
        return not self._stopped

    def _is_wanted(self, answerer: Answerer, ranks: list[_Standing]) -> bool:
        """Past its share, answering takes only as long as it needs for the least that can be trained on."""
        if self._budget.left() <= 0:
            return False
        if not self._had_its_share(sum(rank.waiting_bytes for rank in ranks)):
            return True
        if self._run.answers + sum(rank.waiting + rank.under_way for rank in ranks) >= LEAST_ANSWERS:
            return False
        answerer.hurry()
        return True

    def _had_its_share(self, waiting_bytes: int) -> bool:
        """Of the time or of the disk."""
        return self._run.seconds >= self._deadline or self._run.shard_bytes + waiting_bytes >= self._most_bytes

    def _flush(self, answerer: Answerer) -> None:
        """run.json keeps no trace of the ranks, so that any number of them can resume."""
        run, world = self._run, self._world
        run.asked = max(run.asked, *world.gather(answerer.last_asked))
        since = range(max(self._asked_before, answerer.last_asked) + 1, run.asked + 1)
        unasked = [n for n in (*self._unanswered_before, *since) if n > answerer.last_asked]
        left = (
            [] if answerer.exhausted else [*answerer.unanswered, *(n for n in unasked if n % world.size == world.rank)]
        )
        run.unanswered = sorted({number for each in world.gather(left) for number in each})
        run.exhausted = all(world.gather(answerer.exhausted))
        self._flushed = self._budget.spent()
        self._run.answering_seconds = self._flushed - self._other_seconds
        self._shards.flush()
        if self._flushed - self._logged > _LOG_EVERY:
            self._log()

    def _log(self) -> None:
        run, self._logged = self._run, self._run.seconds
        log.info("%s %d answers, %d tokens, %s.", self._budget, run.answers, run.tokens, size_text(run.shard_bytes))
