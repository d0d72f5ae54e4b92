"""What a decode step costs at each batch size and depth, learnt from the steps that ran."""

import math
from collections import defaultdict, deque
from collections.abc import Mapping
from statistics import median_low

_SAMPLES = 5  # kept for each batch class and depth
_SETTLING = 2  # steps after a change of depth or class that time the depth; later ones time the pace
_PACES = 3  # so that one stall is outvoted


def size_class(requests: int) -> int:
    """Batches of one class differ by under a quarter."""
    return round(3 * math.log2(requests))


class StepCosts:
    """False until a step has been timed.

    Steps drift: contexts grow, a card throttles, a neighbour takes a core. A change within a run of like steps is
    put down to their batch class's pace, which moves every depth, so one that has not run for a while stays comparable.

    `floors` maps each depth to the bytes that its step reads, which bounds how cheap an untried depth can be.
    """

    def __init__(self, floors: Mapping[int, float]) -> None:
        self._floors = floors
        self._times: dict[int, dict[int, deque[float]]] = defaultdict(dict)  # class -> depth -> seconds at a pace of 1
        self._paces: dict[int, deque[float]] = defaultdict(lambda: deque([1.0] * _PACES, maxlen=_PACES))
        self._last, self._run = (-1, -1), 0  # the latest step's class and depth, and how many in a row had them

    def __bool__(self) -> bool:
        return bool(self._times)

    def add(self, size: int, depth: int, seconds: float) -> None:
        self._last, self._run = (size, depth), 1 + self._run * (self._last == (size, depth))
        times, paces = self._times[size].setdefault(depth, deque(maxlen=_SAMPLES)), self._paces[size]
        if self._run <= _SETTLING:
            times.append(seconds / median_low(paces))
        else:
            paces.append(seconds / median_low(times))

    def seconds(self, size: int, depth: int) -> float:
        """Measured; else scaled as at a nearby batch size; else as low as it could be, so that it gets tried."""
        if size not in self._times:
            size = min(self._times, key=lambda other: abs(other - size))
        known = self._times[size]
        anchor = min(known, key=lambda other: abs(other - depth))
        return median_low(self._paces[size]) * median_low(known[anchor]) * self._ratio(size, depth, anchor)

    def _ratio(self, size: int, depth: int, anchor: int) -> float:
        if depth == anchor:
            return 1
        for other in (size - 1, size + 1, size - 2, size + 2, size - 3, size + 3):
            if (near := self._times.get(other, {})).keys() >= {depth, anchor}:
                return median_low(near[depth]) / median_low(near[anchor])
        ratio = self._floors[depth] / self._floors[anchor]
        return ratio if depth > anchor else min(ratio, (1 + depth) / (1 + anchor))
