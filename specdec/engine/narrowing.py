"""How deep the steps of a plan are verified, where the worker leaves out the drafts that are not worth it."""

from bisect import bisect_left
from collections.abc import Sequence
from itertools import pairwise

from specdec.engine.odds import Evidence
from specdec.engine.survival import Survival


class Narrowing:
    """The depth that a step calls for is a run up the list of `chains`, which the planned depth cuts off."""

    def __init__(self, chains: Sequence[int]) -> None:
        self._chains = sorted({0, *chains})
        self._runs: Survival | None = None  # until a step is narrowed

    def add(self, planned: int, verified: int) -> None:
        if self._runs is None and verified < planned:
            self._runs = Survival(range(len(self._chains)), Evidence(3, 1))
        if self._runs and planned:
            self._runs.add([bisect_left(self._chains, verified)], bisect_left(self._chains, planned))
        elif self._runs:
            self._runs.age(1)

    def shares(self) -> list[tuple[int, float]]:
        """The share of steps that call for each depth and no more, rising. The rest call for the deepest."""
        if self._runs is None:
            return []
        reaching = [1.0, *(high - low for low, high in pairwise(self._runs.means().values()))]
        return [(depth, here - on) for depth, (here, on) in zip(self._chains, pairwise(reaching), strict=False)]
