"""How many tokens a step at each depth can be expected to give, from the drafts accepted so far."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

# Drafts are accepted unevenly, so a batch ends with stragglers: about this loss for each doubling of its size.
_STRAGGLING = 0.006


@dataclass
class _Rate:
    """A running rate. It starts hopeful, so that a drafter gets its chance."""

    hits: float = 3
    trials: float = 4

    def add(self, hits: int, trials: int) -> None:
        kept = max(0.5, 0.99**trials)
        self.hits, self.trials = self.hits * kept + hits, self.trials * kept + trials

    def age(self, requests: int) -> None:
        """Old evidence weighs less against the next probe's, even if it came from a far larger batch."""
        kept = min(self.trials, max(8, min(0.99 * self.trials, 100 * requests))) / self.trials
        self.hits, self.trials = self.hits * kept, self.trials * kept

    @property
    def value(self) -> float:
        return self.hits / self.trials


class Acceptance:
    """Two rates: of a step's first draft, and of a later one whose predecessor was accepted."""

    def __init__(self) -> None:
        self._first, self._later = _Rate(), _Rate()

    def add(self, depth: int, requests: int, accepted: Sequence[int]) -> None:
        """A step at `depth`, and how many drafts each unfinished request accepted. A rate that it did not test ages."""
        if depth:
            self._first.add(sum(count > 0 for count in accepted), len(accepted))
            later = sum(min(count, depth - 1) for count in accepted)
            self._later.add(sum(max(0, count - 1) for count in accepted), later)
        else:
            self._first.age(requests)
        if depth <= 1:
            self._later.age(requests)

    def tokens(self, depth: int, requests: int) -> float:
        """For each request in a step."""
        tokens = 1 + self._first.value * sum(self._later.value**at for at in range(depth))
        return tokens * (1 - _STRAGGLING * math.log2(requests)) if depth else tokens
