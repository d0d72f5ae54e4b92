"""Choosing how many tokens to draft in each step.

The objective is the most tokens a second: a step's expected tokens (`Acceptance`) over its time (`StepCosts`).
`Prober` keeps the estimates of the other depths fresh.
"""

import math
from collections import deque
from collections.abc import Mapping, Sequence
from statistics import median_low

from specdec.engine.acceptance import Acceptance
from specdec.engine.costs import StepCosts, size_class
from specdec.engine.probing import Prober

DEPTHS = (0, 1, 2, 3, 5, 7)

_MARGIN = 1.02  # a change of depth must promise this much
_MARGIN_TO_STOP = 1.04  # plain decoding learns nothing of the drafter, so a mistake there lasts
_PAYING = 1.1  # a probe this much faster than plain decoding pays for itself
_PASS_TOKENS = 128  # a catch-up on this many tokens takes about as long as one more draft pass
_SLOWEST_CATCH_UP = 64  # times the guess; a slower one was compiling a kernel, which will not happen again


class DepthChooser:
    """`floors` maps each depth to the bytes that its step reads."""

    def __init__(self, floors: Mapping[int, float], first: int, trees: Mapping[int, int] | None = None) -> None:
        self._trees = trees or {}
        self._floors, self._best = floors, first
        self._acceptance, self._costs, self._prober = Acceptance(), StepCosts(floors), Prober(floors)
        self._catch_up_ratios = deque([1.0], maxlen=3)  # what recent catch-ups cost, over `_catch_up_guess`

    def choose(self, requests: int, allowed: Sequence[int], behind: int = 0, ahead: float = math.inf) -> int:
        """`allowed` is in rising order.

        The drafter must read `behind` tokens before it can draft again, and that must pay off within `ahead` more.
        """
        self._best = min(allowed, key=lambda depth: abs(depth - self._best))
        if len(allowed) == 1 or not self._costs:
            return self._best
        size = size_class(requests)
        seconds = {depth: self._costs.seconds(size, depth) for depth in allowed}
        rates = {depth: self._acceptance.tokens(depth, requests) / seconds[depth] for depth in allowed}
        catch_up = median_low(self._catch_up_ratios) * self._catch_up_guess(requests, behind) if 0 in allowed else 0
        leader = max(allowed, key=rates.__getitem__)
        if self._best == 0:
            saving = ahead / requests * (1 / rates[0] - 1 / rates[leader]) if leader else 0
            self._best = leader if not behind or saving > catch_up else 0
        elif rates[leader] > (_MARGIN if leader else _MARGIN_TO_STOP) * rates[self._best]:
            self._best = leader
        return self._prober.choose(self._best, size, seconds, rates, catch_up)

    def observe(
        self,
        depth: int,
        requests: int,
        accepted: Sequence[int],
        seconds: float | None,
        caught_up: int,
        planned: int | None = None,
    ) -> None:
        """A finished step. `seconds` is None if it read prompts. The drafter first read `caught_up` tokens."""
        self._acceptance.add(depth, requests, accepted)
        size, timed = size_class(requests), seconds is not None and not caught_up
        if seconds is not None and timed:
            self._costs.add(size, depth, seconds)
        cost = self._costs.seconds(size, depth) if self._costs else 0
        if seconds is not None and caught_up and self._costs:
            # Never under 1: with a step in flight, the host's share of a catch-up shows in the step before it.
            ratio = (seconds - cost) / self._catch_up_guess(requests, caught_up)
            self._catch_up_ratios.append(min(max(1, ratio), _SLOWEST_CATCH_UP))
        self._prober.ran(depth, cost)
        if self._prober.depth == depth:
            # From plain decoding, a probe that pays for itself goes on, so that recovery does not wait for the next.
            plain = (requests + sum(accepted)) * self._costs.seconds(size, 0) if self._best == 0 else 0
            self._prober.probed(timed, paid=plain > _PAYING * requests * cost)

    def _catch_up_guess(self, requests: int, tokens: int) -> float:
        """In seconds, from the drafter's share of the bytes that a step reads."""
        share = max(0.001, self._floors.get(1, 0) / self._floors[0] - 1)
        one_pass = share * self._costs.seconds(size_class(requests), 0)
        return one_pass * (1 + tokens / _PASS_TOKENS)
