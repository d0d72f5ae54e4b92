"""Choosing how many tokens to draft in each step.

The objective is the most tokens a second: a step's expected tokens (`Acceptance`) over its time (`StepCosts`), averaged
over the depths that its drafts may be verified to (`Narrowing`). `Prober` keeps the other depths' estimates fresh.
"""

import math
from collections import deque
from collections.abc import Mapping, Sequence
from statistics import median_low

from specdec.engine.acceptance import Acceptance
from specdec.engine.costs import StepCosts, size_class
from specdec.engine.narrowing import Narrowing
from specdec.engine.probing import Prober

DEPTHS = (0, 1, 2, 3, 5, 7)

_MARGIN = 1.02  # a change of depth must promise this much
_DOUBTS = 2  # standard errors that stopping must promise: plain decoding learns nothing, so a mistake there lasts
_PAYING = 1.1  # a probe this much faster than plain decoding pays for itself
_PASS_TOKENS = 128  # a catch-up on this many tokens takes about as long as one more draft pass
_SLOWEST_CATCH_UP = 64  # times the guess; a slower one was compiling a kernel, which will not happen again


class DepthChooser:
    """`floors` maps each depth to the bytes that its step reads.

    A tree's depth is its number of nodes, and `trees` maps that to its height. The other depths are chains.
    """

    def __init__(self, floors: Mapping[int, float], first: int, trees: Mapping[int, int] | None = None) -> None:
        self._floors, self._best, self._trees = floors, first, trees or {}
        chains = [depth for depth in floors if depth not in self._trees]
        self._acceptance, self._narrowing = Acceptance(chains, self._trees), Narrowing(chains)
        self._costs, self._prober = StepCosts(floors), Prober(floors, self._trees)
        self._catch_up_ratios = deque([1.0], maxlen=3)  # what recent catch-ups cost, over `_catch_up_guess`

    def choose(self, requests: int, allowed: Sequence[int], behind: int = 0, ahead: float = math.inf) -> int:
        """`allowed` is in rising order.

        The drafter must read `behind` tokens before it can draft again, and that must pay off within `ahead` more.
        """
        if self._best not in allowed:
            self._best = min(allowed, key=lambda depth: abs(depth - self._best))
        if len(allowed) == 1 or not self._costs:
            return self._best
        size, tokens, shares = size_class(requests), self._acceptance.tokens(requests), self._narrowing.shares()
        seconds = {depth: self._seconds(size, depth, shares) for depth in allowed}
        rates = {depth: tokens[depth] / seconds[depth] for depth in allowed}
        catch_up = 0.0
        if 0 in allowed and (behind or self._best):
            catch_up = median_low(self._catch_up_ratios) * self._catch_up_guess(requests, behind)
        leader = max((depth for depth in allowed if depth), key=rates.__getitem__)
        if self._best == 0:
            saving = 1 / rates[0] - 1 / rates[leader]  # for each token
            if saving > 0 and (not behind or saving * ahead / requests > catch_up):
                self._best = leader
        elif rates.get(0, 0) > max(_MARGIN, 1 + _DOUBTS * self._acceptance.doubt) * rates[leader]:
            self._best = 0
        elif rates[leader] > _MARGIN * rates[self._best]:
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
        """A finished step that verified `depth` drafts of those `planned`, which by default are as many.

        `seconds` is None if it read prompts. The drafter first read `caught_up` tokens.
        """
        planned = depth if planned is None else planned
        self._acceptance.add(planned, self._best, requests, accepted)
        if planned in self._trees:
            depth = planned
        else:
            self._narrowing.add(planned, depth)
        size, timed = size_class(requests), seconds is not None and not caught_up
        if seconds is not None and timed:
            self._costs.add(size, planned, depth, seconds)
        cost = self._costs.seconds(size, planned, depth) if self._costs else 0
        if seconds is not None and caught_up and self._costs and 0 in self._floors:
            # Never under 1: with a step in flight, the host's share of a catch-up shows in the step before it.
            ratio = (seconds - cost) / self._catch_up_guess(requests, caught_up)
            self._catch_up_ratios.append(min(max(1, ratio), _SLOWEST_CATCH_UP))
        self._prober.ran(planned, cost)
        if self._prober.depth == planned:
            # From plain decoding, a probe that pays for itself goes on, so that recovery does not wait for the next.
            plain = (requests + sum(accepted)) * self._costs.seconds(size, 0, 0) if self._best == 0 else 0
            self._prober.probed(timed, paid=plain > _PAYING * requests * cost)

    def _seconds(self, size: int, planned: int, shares: Sequence[tuple[int, float]]) -> float:
        """The mean of a plan's steps, given the `shares` of them that call for each depth."""
        seconds, rest = 0.0, 1.0
        for depth, share in () if planned in self._trees else shares:
            if depth < planned:
                seconds, rest = seconds + share * self._costs.seconds(size, planned, depth), rest - share
        return seconds + rest * self._costs.seconds(size, planned, planned)

    def _catch_up_guess(self, requests: int, tokens: int) -> float:
        """In seconds, from the drafter's share of the bytes that a step reads."""
        share = max(0.001, min(floor for depth, floor in self._floors.items() if depth) / self._floors[0] - 1)
        one_pass = share * self._costs.seconds(size_class(requests), 0, 0)
        return one_pass * (1 + tokens / _PASS_TOKENS)
