"""Trying depths other than the best now and then, since only a step at a depth can correct its estimates."""

from collections.abc import Iterable, Mapping

_STEPS = 3  # the most that a probe takes, unless it pays for itself
# The share of decoding time that may be lost to probing a neighbour of the best depth, and any other depth.
_NEAR_SHARE, _FAR_SHARE = 0.008, 0.001
_LEAST_LOSS = 0.05  # of a probe's time, or depths that are nearly as good would be probed all the time


class Prober:
    """A depth is due once what probing it would lose is a small enough share of the time since it last ran."""

    def __init__(self, depths: Iterable[int]) -> None:
        self._clock = 0.0  # decoding time so far
        self._last_run = dict.fromkeys(depths, 0.0)
        self.depth: int | None = None  # the one being probed
        self._steps_left = 0
        self._size = 0  # the batch class at which that probe was priced

    def choose(
        self, best: int, size: int, seconds: Mapping[int, float], rates: Mapping[int, float], catch_up: float
    ) -> int:
        """The depth to run: one to probe, or else `best`.

        `seconds` and `rates` give a step's time and its tokens a second at each allowed depth, in rising order.
        `catch_up` is the time that going from depth 0 to drafting costs.
        """
        if self.depth is not None and self.depth in rates and self.depth != best and size <= self._size + 1:
            return self.depth
        self.depth, allowed = None, list(rates)
        for depth in allowed:
            if distance := abs(allowed.index(depth) - allowed.index(best)):
                loss = _STEPS * seconds[depth] * max(_LEAST_LOSS, 1 - rates[depth] / rates[best])
                loss += catch_up if 0 in (depth, best) else 0
                if (self._clock - self._last_run[depth]) * (_NEAR_SHARE if distance == 1 else _FAR_SHARE) > loss:
                    self.depth, self._steps_left, self._size = depth, _STEPS, size
                    return depth
        return best

    def ran(self, depth: int, seconds: float) -> None:
        """Any decode step."""
        self._clock += seconds
        self._last_run[depth] = self._clock

    def probed(self, timed: bool, paid: bool) -> None:
        """A step of the probe. One that gave a clean time ends it, unless it `paid` for itself."""
        self._steps_left = _STEPS if paid else 0 if timed else self._steps_left - 1
        if not self._steps_left:
            self.depth = None
