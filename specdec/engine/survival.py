"""How far runs go, such as a step's accepted drafts, learnt from runs that were cut off at various limits."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise

from specdec.engine.odds import Evidence, Level

_LEVEL_KEPT, _SHAPE_KEPT = 0.995, 0.998  # of the evidence, at each trial
_INHERITED = 4.0  # trials' worth: a band is taken to be like the one before it


class Survival:
    """The odds that a run passes one more place are a level, which moves fast, times a slow shape for that place.

    So a change that shows in the first places carries over to those that have not been tried since.
    The places between two of the `limits` are a band, and have one shape. The first band's is 1.
    """

    def __init__(self, limits: Iterable[int], prior: Evidence) -> None:
        self._bands = list(pairwise(sorted({0, *limits})))
        self._level = Level(prior)
        self._evidence = [Evidence() for _ in self._bands[1:]]
        self._shapes = [1.0] * len(self._bands)

    def add(self, runs: Sequence[int], limit: int, factor: float = 1) -> None:
        """`runs` could not pass `limit`, and their odds were `factor` times the usual."""
        level, step, trials, surplus, variance = self.level.odds, Evidence(), 0, 0.0, 0.0
        for band, hits, misses in self._outcomes(runs, limit):
            others = factor * self._shapes[band]
            step.add(Evidence.of(hits, misses, others))
            chance, tried = 1 - 1 / (1 + level * others), hits + misses
            trials, surplus = trials + tried, surplus + hits - tried * chance
            variance += tried * chance * (1 - chance)
            if band:
                self._evidence[band - 1].add(Evidence.of(hits, misses, factor * level), max(0.8, _SHAPE_KEPT**tried))
        self._level.add(step, max(0.5, _LEVEL_KEPT**trials), surplus, variance)
        for band, own in enumerate(self._evidence):
            inherited = _INHERITED / (1 + self._shapes[band])
            self._shapes[band + 1] = (own.hits + inherited * self._shapes[band]) / (own.misses + inherited)

    def compare(self, runs: Sequence[int], limit: int) -> Evidence:
        """What `runs` say of their own factor. Nothing is learnt from them."""
        evidence, level = Evidence(), self.level.odds
        for band, hits, misses in self._outcomes(runs, limit):
            evidence.add(Evidence.of(hits, misses, level * self._shapes[band]))
        return evidence

    def age(self, requests: int) -> None:
        """A step with no trial. Old evidence weighs less against the next, even if it came from a far larger batch."""
        self.level.shrink(max(8, min(0.99 * self.level.trials, 100 * requests)))

    @property
    def level(self) -> Evidence:
        return self._level.evidence

    def means(self, factor: float = 1) -> dict[int, float]:
        """A run's expected length at each limit."""
        level, going, mean, means = factor * self.level.odds, 1.0, 0.0, {0: 0.0}
        for (start, end), shape in zip(self._bands, self._shapes, strict=True):
            odds = level * shape
            passing = (odds / (1 + odds)) ** (end - start)
            means[end] = mean = mean + going * odds * (1 - passing)
            going *= passing
        return means

    def _outcomes(self, runs: Sequence[int], limit: int) -> Iterator[tuple[int, int, int]]:
        """Each band that was tried, the places passed in it, and the runs that ended in it."""
        ordered, first = sorted(runs), 0
        for band, (start, end) in enumerate(self._bands):
            if start >= limit or first == len(ordered):
                return
            past = bisect_left(ordered, end, first)
            hits = sum(ordered[first:past]) - start * (past - first) + (end - start) * (len(ordered) - past)
            yield band, hits, past - first
            first = past
