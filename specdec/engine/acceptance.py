"""How many tokens a step at each depth can be expected to give, from the drafts accepted so far."""

import math
from collections.abc import Mapping, Sequence

from specdec.engine.odds import Evidence
from specdec.engine.survival import Survival

# Drafts are accepted unevenly, so a batch ends with stragglers: about this loss for each doubling of its size.
_STRAGGLING = 0.006
_TREE_GAIN, _TREE_TRIALS = 1.5, 20.0  # what a tree does to a chain's odds, until steps show otherwise
_GAIN_KEPT = 0.99
_CHAINS = 0  # their kind. A tree's is its size.


class Acceptance:
    """It starts hopeful, so that a drafter gets its chance. A tree is a chain of its height, with better odds."""

    def __init__(self, chains: Sequence[int], trees: Mapping[int, int]) -> None:
        self._trees = trees
        self._runs = Survival([*chains, *trees.values()], Evidence(3, 1))
        self._gains = {kind: Evidence.worth(_TREE_TRIALS, _TREE_GAIN if kind else 1) for kind in (_CHAINS, *trees)}

    def add(self, depth: int, best: int, requests: int, accepted: Sequence[int]) -> None:
        """A step planned at `depth`, and how many drafts each unfinished request accepted.

        Steps of the kind that is `best` follow the text. The others are probes, and measure their kind against it.
        """
        height, gain = self._trees.get(depth, depth), self._gains[self._kind(depth)]
        if not depth:
            self._runs.age(requests)
        elif self._kind(depth) == self._kind(best):
            self._runs.add(accepted, height, gain.odds)
        else:
            gain.add(self._runs.compare(accepted, height), max(0.5, _GAIN_KEPT ** len(accepted)))

    @property
    def doubt(self) -> float:
        """The standard error in the tokens of a step at depth 1, as a share of them."""
        level = self._runs.level
        chance = (level.hits + 1) / (level.trials + 2)
        return math.sqrt(chance * (1 - chance) / (level.trials + 3)) / (1 + chance)

    def tokens(self, requests: int) -> dict[int, float]:
        """For each request in a step, by depth."""
        means = self._runs.means(self._gains[_CHAINS].odds)
        means |= {nodes: self._runs.means(self._gains[nodes].odds)[height] for nodes, height in self._trees.items()}
        share = 1 - _STRAGGLING * math.log2(requests)
        return {depth: (1 + mean) * share if depth else 1 for depth, mean in means.items()}

    def _kind(self, depth: int) -> int:
        return depth if depth in self._trees else _CHAINS
