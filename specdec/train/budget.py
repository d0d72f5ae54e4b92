"""The time that a run may take, over all of its attempts."""

import math
import time
from collections.abc import Callable

from specdec.errors import SpecdecError
from specdec.train.folder import Run
from specdec.train.world import World


class Budget:
    def __init__(self, run: Run, world: World, total: float, started: float, advance: Callable[[float], None]) -> None:
        """This attempt `started` at that reading of `time.monotonic`. `advance` is told of the seconds that pass."""
        self.total, self._run, self._last, self._advance = total, run, started, advance
        self._world = world
        advance(run.seconds)

    def spent(self) -> float:
        """Seconds so far by the leader's clock, so all ranks must ask. It also brings the run's figure up to date."""
        now = time.monotonic()
        passed = self._world.gather(now - self._last)[0]
        self._run.seconds += passed
        self._advance(passed)
        self._last = now
        return self._run.seconds

    def left(self) -> float:
        return self.total - self.spent()

    def too_short(self) -> SpecdecError:
        """For a run that has to end before its first training step."""
        run = self._run
        return SpecdecError(
            f"The time ran out before the first training step, so no head was trained. Loading and answering took "
            f"{run.answering_seconds:.0f} of the {run.seconds:.0f} s spent, and the answers so far ({run.answers}) are "
            f"kept. To go on, run the same command with a larger --minutes, such as {math.ceil(3 * run.seconds / 60)}."
        )

    def __str__(self) -> str:
        return f"[{self._run.seconds / 60:.1f} of {self.total / 60:g} min]"
