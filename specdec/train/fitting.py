"""The second phase of a run: training on the stored answers until the budget ends."""

import logging
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice

import torch

import hal
from specdec.errors import SpecdecError
from specdec.models.context import BuildContext
from specdec.models.source import ModelSource
from specdec.train.acceptance import Acceptance, measure
from specdec.train.arithmetic import Arithmetic
from specdec.train.batch import Batch
from specdec.train.budget import Budget
from specdec.train.checkpoints import load_checkpoint, save_checkpoint
from specdec.train.distil import Distiller, Tally
from specdec.train.export import export
from specdec.train.folder import Folder
from specdec.train.methods import METHODS
from specdec.train.samples import Sample, grouped
from specdec.train.shards import Shards
from specdec.train.student import TargetTables
from specdec.train.world import World

log = logging.getLogger(__name__)

MOST_PASSES = 16  # over the data: more would only overfit
_SAVE_EVERY = 60  # seconds, or this many times what saving takes:
_SAVE_RATIO = 25
_STEPS_A_PASS, _LEAST_BATCH, _MOST_BATCH = 256, 900, 8192
_BYTES_A_CHANNEL, _BATCH_BYTES = 1024, 2**32  # for each token of a batch; for a batch, if free memory is unknown
_INITIAL_TOKENS_PER_CHANNEL = 64


class Fitting:
    def __init__(
        self, folder: Folder, shards: Shards, budget: Budget, world: World, source: ModelSource, backend: hal.Backend
    ) -> None:
        self._folder, self._shards, self._budget, self._world, self._source = folder, shards, budget, world, source
        context = BuildContext(hal.Ops(), backend.device, source.arch.dtype, 0, lambda count: None)
        self._tables, self.arithmetic = TargetTables.read(source, context), Arithmetic.on(backend, shards.dtype())
        memory = backend.memory()
        most = (memory.free // 2 if memory else _BATCH_BYTES) // (_BYTES_A_CHANNEL * source.arch.hidden)
        wanted = folder.run.tokens // (_STEPS_A_PASS * world.size)
        self._batch_tokens = max(_LEAST_BATCH, min(wanted, *world.gather(most), _MOST_BATCH))  # on each rank
        stored = load_checkpoint(folder, self._tables, self.arithmetic, world)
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
        run, target = self._folder.run, self._source.arch
        method, counts = METHODS[run.method], self._shards.token_counts(target.vocabulary)
        shape = replace(method.shape_for(target, run.tokens), taps=tuple(run.taps))
        student = method.initial(shape, self._tables, counts, self._first_batches)
        for tensor in student.fixed.values():  # devices may round differently, and axes may then differ in sign
            self._world.copy_from_leader(tensor)
        student = method(shape, self._tables, student.parameters, student.fixed)
        return Distiller(student, Tally(), self.arithmetic, self._world)

    def _first_batches(self) -> Iterator[Batch]:
        count = -(-_INITIAL_TOKENS_PER_CHANNEL * self._source.arch.hidden // self._batch_tokens)
        for samples in islice(grouped(self._shards.shuffled(0), self._batch_tokens), count):
            yield Batch(samples, self._tables.head.device)

    @torch.no_grad()
    def _save(self) -> Acceptance:
        """Write the checkpoint and the head, and measure the head as it is written: rounded to the target's type."""
        began, student = self._budget.spent(), self._distiller.student
        weights = {name: weight.to(self._source.arch.dtype) for name, weight in student.whole_weights().items()}
        if not all(weight.isfinite().all() for weight in weights.values()):
            raise SpecdecError("The head's weights are no longer finite, so they were not saved. Run again to retry.")
        if self._world.leads:
            save_checkpoint(self._folder, self._distiller)
            export(self._folder, student, weights, self._source)
        own = measure(student, weights, self._shards.held_out())
        steps, *accepted = map(sum, zip(*self._world.gather([own.steps, *own.accepted_per_position]), strict=True))
        acceptance = Acceptance(steps, accepted)
        self._saving_takes = self._budget.spent() - began
        self._folder.save_run()
        passes = self.tally.tokens / self._folder.run.tokens
        log.info("%s Step %d, pass %.1f. Held out: %s.", self._budget, self.tally.steps, passes, acceptance)
        return acceptance
