"""Running estimates of odds: one that averages, and one that also starts afresh when the odds have changed."""

import math
from dataclasses import dataclass, field

_JUMP = math.log(4)  # the change in log odds that is watched for, up and down
# The log likelihood ratio at which a change is believed. A false rise brings more trials, which soon correct it.
_PROOF_OF_RISE, _PROOF_OF_FALL = 3.0, 5.0
_CARRIED = 4.0  # trials' worth of the old odds that a fresh start keeps
_LEAST = 0.1  # hits and misses that there always are, so that odds stay finite


@dataclass
class Evidence:
    """On one factor of the odds of a hit. `hits / misses` estimates it (Mantel and Haenszel's odds ratio)."""

    hits: float = 0
    misses: float = 0

    @classmethod
    def worth(cls, trials: float, odds: float) -> "Evidence":
        return cls(trials * odds / (1 + odds), trials / (1 + odds))

    @classmethod
    def of(cls, hits: int, misses: int, others: float) -> "Evidence":
        """From trials in which the other factors came to `others`."""
        return cls(2 * hits / (1 + others), 2 * misses * others / (1 + others))

    def add(self, other: "Evidence", kept: float = 1) -> None:
        self.hits, self.misses = kept * self.hits + other.hits, kept * self.misses + other.misses

    def shrink(self, trials: float) -> None:
        """Be worth at most that many."""
        if self.trials > trials:
            self.add(Evidence(), trials / self.trials)

    @property
    def trials(self) -> float:
        return self.hits + self.misses

    @property
    def odds(self) -> float:
        return (self.hits + _LEAST) / (self.misses + _LEAST)


@dataclass
class _Suspicion:
    """Page's CUSUM test for a `jump` in the log odds, and the evidence since the jump would have come."""

    jump: float
    needed: float
    proof: float = 0
    since: Evidence = field(default_factory=Evidence)


class Level:
    """A long average while nothing changes, so that luck does not move it, and a short one just after a change."""

    def __init__(self, prior: Evidence) -> None:
        self.evidence = prior
        self._suspicions = _Suspicion(_JUMP, _PROOF_OF_RISE), _Suspicion(-_JUMP, _PROOF_OF_FALL)

    def add(self, step: Evidence, kept: float, surplus: float, variance: float) -> None:
        """`surplus` is the step's hits less those expected, and `variance` is that of its hits."""
        before = self.evidence.odds
        self.evidence.add(step, kept)
        for each in self._suspicions:
            each.proof += each.jump * (surplus - each.jump * variance / 2)
            each.since.add(step)
            if each.proof > each.needed:
                self.evidence = Evidence.worth(_CARRIED, before)
                self.evidence.add(each.since)
            if not 0 < each.proof <= each.needed:
                each.proof, each.since = 0, Evidence()
