"""The second phase of a run: training on the stored answers until the budget ends."""

import logging
from dataclasses import replace
from itertools import islice

import torch

from specdec.errors import SpecdecError
from specdec.models.source import ModelSource
from specdec.train.acceptance import Acceptance, measure
from specdec.train.budget import Budget
from specdec.train.checkpoints import load_checkpoint, save_checkpoint
from specdec.train.distil import DRAFT_STEPS, Distiller, Tally
from specdec.train.export import export
from specdec.train.folder import Folder
from specdec.train.head import Batch, HeadShape
from specdec.train.initial import initial_student
from specdec.train.samples import Sample
from specdec.train.shards import Shards, grouped
from specdec.train.student import TargetTables

log = logging.getLogger(__name__)

MOST_PASSES = 16  # over the data: more would only overfit
_SAVE_EVERY = 60  # seconds, or this many times what saving takes:
_SAVE_RATIO = 25
_STEPS_A_PASS, _LEAST_BATCH, _MOST_BATCH_CHANNELS = 256, 900, 2**22
_INITIAL_TOKENS_PER_CHANNEL = 64


class Fitting:
    def __init__(
        self, folder: Folder, shards: Shards, budget: Budget, source: ModelSource, tables: TargetTables
    ) -> None:
        self._folder, self._shards, self._budget, self._source, self._tables = folder, shards, budget, source, tables
        most = _MOST_BATCH_CHANNELS // source.arch.hidden
        self._batch_tokens = max(_LEAST_BATCH, min(folder.run.tokens // _STEPS_A_PASS, most, 8192))
        stored = load_checkpoint(folder, tables)
        self._distiller = stored if stored and stored.tally.steps else self._new_distiller()
        self.tally = self._distiller.tally
        self._saving_takes = self._step_takes = 0.0

    def train(self) -> Acceptance:
        """Returns the held-out acceptance of the head that is saved last."""
        budget, tally = self._budget, self.tally
        groups = grouped(self._shards.endless(tally.steps), self._batch_tokens)
        if not tally.steps:  # an untrained head is never saved
            self._check_time()
            self._learn(next(groups), 0)
        acceptance = self._save()  # early, to know how much time the last save will need
        saved_steps, saved_at = tally.steps, budget.spent()
        for samples in groups:
            began = budget.spent()
            left = budget.total - began - 2 * (self._saving_takes + self._step_takes)
            passes = tally.tokens / self._folder.run.tokens
            if left <= 0 or passes >= MOST_PASSES:
                break
            self._learn(samples, max(tally.seconds / (tally.seconds + left), passes / MOST_PASSES))
            if began - saved_at > max(_SAVE_EVERY, _SAVE_RATIO * self._saving_takes):
                acceptance, saved_steps, saved_at = self._save(), tally.steps, budget.spent()
        return acceptance if saved_steps == tally.steps else self._save()

    def _learn(self, samples: list[Sample], done: float) -> None:
        began = self._folder.run.seconds
        self._distiller.learn(Batch(samples, self._tables.head.device), done)
        self._step_takes = self._budget.spent() - began
        self.tally.seconds += self._step_takes

    def _check_time(self) -> None:
        if self._budget.left() <= 0:
            self._folder.save_run()
            raise self._budget.too_short()

    def _new_distiller(self) -> Distiller:
        self._check_time()
        target, device = self._source.arch, self._tables.head.device
        shape = replace(HeadShape.for_target(target), taps=tuple(self._folder.run.taps))
        wanted = -(-_INITIAL_TOKENS_PER_CHANNEL * target.hidden // self._batch_tokens)
        batches = (
            Batch(each, device) for each in islice(grouped(self._shards.shuffled(0), self._batch_tokens), wanted)
        )
        student = initial_student(shape, self._tables, self._shards.token_counts(target.vocabulary), batches)
        return Distiller(student, self._tables, Tally())

    @torch.no_grad()
    def _save(self) -> Acceptance:
        """Write the checkpoint and the head, and measure the head as it is written: rounded to the target's type."""
        began, student, tables = self._budget.spent(), self._distiller.student, self._tables
        exact, ids = student.weights() | {"lm_head": student.lm_head(tables)}, student.fixed["vocabulary"]
        weights = {name: weight.to(self._source.arch.dtype) for name, weight in exact.items()}
        if not all(weight.isfinite().all() for weight in weights.values()):
            raise SpecdecError("The head's weights are no longer finite, so they were not saved. Run again to retry.")
        save_checkpoint(self._folder, self._distiller)
        # The embedding is the target's, but speculators leaves it random if the file lacks it.
        export(self._folder, student.shape, weights | {"embed_tokens": tables.embedding}, ids, self._source)
        rounded = {name: weight.float() for name, weight in weights.items()} | {"ids": ids}
        acceptance = measure(student.shape, rounded, tables.embedding, self._shards.held_out(), DRAFT_STEPS)
        self._saving_takes = self._budget.spent() - began
        self._folder.save_run()
        passes = self.tally.tokens / self._folder.run.tokens
        log.info("%s Step %d, pass %.1f. Held out: %s.", self._budget, self.tally.steps, passes, acceptance)
        return acceptance
