"""Choosing how many tokens to draft in each step, from measured step times and running acceptance."""

import math
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import median_low

from specdec.engine.costs import StepCosts, size_class

DEPTHS = (0, 1, 2, 3, 5, 7)

_MARGIN = 1.02  # a change of depth must promise this much
_MARGIN_TO_STOP = 1.04  # plain decoding learns nothing of the drafter, so a mistake there lasts
# Drafts are accepted unevenly, so a batch ends with stragglers: about this loss for each doubling of its size.
_STRAGGLING = 0.006
_PROBE_STEPS = 3  # the most that trying a depth takes, unless it goes well
_PAYING = 1.1
_PASS_TOKENS = 128
_SLOWEST_CATCH_UP = 64  # a longer catch-up was compiling a kernel, which will not happen again
# The share of decoding time that may be lost to trying a neighbour of the best depth, and to any other.
_PROBE_SHARE = 0.008, 0.001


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


class DepthChooser:
    """Takes the depth with the most tokens a second, and tries the others as often as they are cheap to try.

    `floors` maps each depth to the bytes that its step reads.
    """

    def __init__(self, floors: Mapping[int, float], first: int) -> None:
        self._floors, self._best = floors, first
        self._first_draft, self._later_drafts = _Rate(), _Rate()
        self._costs = StepCosts(floors)
        self._clock = 0.0  # decoding time so far
        self._last_run = dict.fromkeys(floors, 0.0)
        self._catch_up_ratios = deque([1.0], maxlen=3)  # what recent catch-ups cost, over what `_catch_up` expected
        self._probe: tuple[int, int] | None = None  # a depth on trial, and the steps that it has left
        self._probed_size = 0  # the batch class at which that trial was priced

    def choose(self, requests: int, allowed: Sequence[int], behind: int = 0, ahead: float = math.inf) -> int:
        """`allowed` is in rising order.

        The drafter must read `behind` tokens before it can draft again, and that must pay off within `ahead` more.
        """
        self._best = min(allowed, key=lambda depth: abs(depth - self._best))
        if len(allowed) == 1 or not self._costs:
            return self._best
        size = size_class(requests)
        costs = {depth: self._costs.seconds(size, depth) for depth in allowed}
        rates = {depth: self._tokens(depth, requests) / costs[depth] for depth in allowed}
        catch_up = median_low(self._catch_up_ratios) * self._catch_up(requests, behind) if 0 in allowed else 0
        leader = max(allowed, key=rates.__getitem__)
        if self._best == 0:
            saving = ahead / requests * (1 / rates[0] - 1 / rates[leader]) if leader else 0
            self._best = leader if not behind or saving > catch_up else 0
        elif rates[leader] > (_MARGIN if leader else _MARGIN_TO_STOP) * rates[self._best]:
            self._best = leader
        if self._probe and self._probe[0] in allowed and self._probe[0] != self._best and size <= self._probed_size + 1:
            return self._probe[0]
        self._probe = None
        for depth in allowed:
            if distance := abs(allowed.index(depth) - allowed.index(self._best)):
                loss = _PROBE_STEPS * costs[depth] * max(0.05, 1 - rates[depth] / rates[self._best])
                if 0 in (depth, self._best):
                    loss += catch_up
                if (self._clock - self._last_run[depth]) * _PROBE_SHARE[distance > 1] > loss:
                    self._probe, self._probed_size = (depth, _PROBE_STEPS), size
                    return depth
        return self._best

    def observe(
        self, depth: int, requests: int, accepted: Sequence[int], seconds: float | None, caught_up: int
    ) -> None:
        """A finished step. `seconds` is None if it did more than decode; the drafter caught up on `caught_up` tokens."""
        if depth:
            self._first_draft.add(sum(count > 0 for count in accepted), len(accepted))
            later = sum(min(count, depth - 1) for count in accepted)
            self._later_drafts.add(sum(max(0, count - 1) for count in accepted), later)
        else:
            self._first_draft.age(requests)
        if depth <= 1:
            self._later_drafts.age(requests)

        size, timed = size_class(requests), seconds is not None and not caught_up
        if seconds is not None and timed:
            self._costs.add(size, depth, seconds)
        cost = self._costs.seconds(size, depth) if self._costs else 0
        if seconds is not None and caught_up and self._costs:
            # Never under 1: with a step in flight, the host's share of a catch-up shows in the step before it.
            self._catch_up_ratios.append(
                min(max(1, (seconds - cost) / self._catch_up(requests, caught_up)), _SLOWEST_CATCH_UP)
            )
        self._clock += cost
        self._last_run[depth] = self._clock
        if self._probe and self._probe[0] == depth:
            # From plain decoding, a probe that pays for itself goes on, so that recovery does not wait for the next.
            gained = (requests + sum(accepted)) * self._costs.seconds(size, 0) if self._best == 0 else 0
            paid = gained > _PAYING * requests * cost
            left = _PROBE_STEPS if paid else 0 if timed else self._probe[1] - 1
            self._probe = (depth, left) if left else None

    def _tokens(self, depth: int, requests: int) -> float:
        tokens = 1 + self._first_draft.value * sum(self._later_drafts.value**at for at in range(depth))
        return tokens * (1 - _STRAGGLING * math.log2(requests)) if depth else tokens

    def _catch_up(self, requests: int, tokens: int) -> float:
        """A first guess at its seconds: one draft pass, and another for each `_PASS_TOKENS`."""
        share = max(0.001, self._floors.get(1, 0) / self._floors[0] - 1)
        one_pass = share * self._costs.seconds(size_class(requests), 0)
        return one_pass * (1 + tokens / _PASS_TOKENS)
