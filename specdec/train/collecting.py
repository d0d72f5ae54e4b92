"""The first phase of a run: answering prompts for a share of the budget."""

import logging
import shutil
from collections.abc import Callable
from contextlib import closing
from functools import partial

from specdec.train.answering import Answerer
from specdec.train.budget import Budget
from specdec.train.folder import Folder
from specdec.train.questions import Questions
from specdec.train.shards import LEAST_ANSWERS, SHARD_BYTES, Shards
from specdec.worker.memory import size_text

log = logging.getLogger(__name__)

ANSWERING_SHARE = 0.55
_FLUSH_EVERY = _LOG_EVERY = 60  # seconds


class Collecting:
    def __init__(self, folder: Folder, shards: Shards, budget: Budget, most_bytes: int) -> None:
        self._run, self._shards, self._budget = folder.run, shards, budget
        self._most_bytes = min(most_bytes, (shutil.disk_usage(folder.path).free + folder.run.shard_bytes) // 2)
        self._other_seconds = folder.run.seconds - folder.run.answering_seconds
        self._logged = self._flushed = folder.run.seconds
        # Answering gets its share of the whole budget, but never more than that share of what earlier attempts left.
        self._deadline = min(
            self._other_seconds + ANSWERING_SHARE * budget.total,
            folder.run.seconds + ANSWERING_SHARE * (budget.total - folder.run.seconds),
        )

    def collect(self, questions: Questions, load: Callable[[], Answerer]) -> None:
        """The engine is loaded only if there is something for it to do."""
        run = self._run
        if run.exhausted or self._budget.left() <= 0 or (self._had_its_share() and run.answers >= LEAST_ANSWERS):
            return
        with closing(load()) as answerer:
            unasked = set(run.unanswered)  # those of an earlier attempt that this one has not come to yet

            def flush() -> None:
                run.unanswered = sorted({*answerer.unanswered, *(n for n in unasked if n > answerer.last_asked)})
                run.asked, run.exhausted = max(run.asked, answerer.last_asked), answerer.exhausted
                self._flush()

            asked = questions.remaining(run.asked, run.unanswered)
            for sample in answerer.answers(asked, partial(self._go_on, answerer)):
                self._shards.add(sample)
                if self._shards.waiting_bytes >= SHARD_BYTES or run.seconds - self._flushed > _FLUSH_EVERY:
                    flush()
            flush()
        self._log()

    def _go_on(self, answerer: Answerer) -> bool:
        """Past its share, answering takes only as long as it needs for the least that can be trained on."""
        if self._budget.left() <= 0:
            return False
        if not self._had_its_share():
            return True
        if self._run.answers + answerer.under_way >= LEAST_ANSWERS:
            return False
        answerer.hurry()
        return True

    def _had_its_share(self) -> bool:
        """Of the time or of the disk."""
        stored = self._run.shard_bytes + self._shards.waiting_bytes
        return self._run.seconds >= self._deadline or stored >= self._most_bytes

    def _flush(self) -> None:
        self._flushed = self._budget.spent()
        self._run.answering_seconds = self._flushed - self._other_seconds
        self._shards.flush()
        if self._flushed - self._logged > _LOG_EVERY:
            self._log()

    def _log(self) -> None:
        run, self._logged = self._run, self._run.seconds
        log.info("%s %d answers, %d tokens, %s.", self._budget, run.answers, run.tokens, size_text(run.shard_bytes))
