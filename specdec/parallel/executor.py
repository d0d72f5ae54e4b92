"""Running plans on several ranks. Rank 0 makes every decision, and the others queue the plans that it sends."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from hal.interrupts import defer_interrupts
from specdec.engine.plan import StepPlan, StepResult
from specdec.parallel.ranks import Ranks
from specdec.worker.results import QueuedStep
from specdec.worker.worker import LocalExecutor, Worker


class ParallelExecutor(LocalExecutor):
    def __init__(self, worker: Worker, ranks: Ranks) -> None:
        super().__init__(worker)
        self._ranks = ranks

    def submit(self, plan: StepPlan) -> Callable[[], StepResult]:
        # Ctrl-C takes effect afterwards, when rank 0 has queued all that the others have.
        with defer_interrupts(), self._ranks.together():
            self._ranks.send(self._for_others(plan))
            return partial(self._checked, super().submit(plan))

    def follow(self) -> None:
        """On a rank other than 0: queue its plans until it closes."""
        earlier: QueuedStep | None = None
        with self._ranks.together():
            while plan := self._ranks.receive():
                step: QueuedStep | None = self.worker.runner.submit(plan)
                if self.spec.overlap:
                    step, earlier = earlier, step
                if step:
                    step.wait()

    def check(self) -> None:
        self._ranks.check()

    def on_loss(self, callback: Callable[[], None]) -> None:
        self._ranks.on_loss(callback)

    def _for_others(self, plan: StepPlan) -> StepPlan:
        """Only rank 0's tokens and results count. Every rank has a tower, and holds the same images encoded."""
        feed = self.worker.runner.step.images
        prefills = [feed.lightened(chunk) for chunk in plan.prefills] if feed else plan.prefills
        return replace(plan, logprobs={}, guide=None, prefills=prefills)

    def _checked(self, wait: Callable[[], StepResult]) -> StepResult:
        result = wait()
        self.check()  # An aborted collective lets the step finish, with wrong results.
        return result
