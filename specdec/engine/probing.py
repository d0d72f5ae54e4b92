"""Trying depths other than the best now and then, since only a step at a depth can correct its estimates."""

from collections.abc import Collection, Iterable, Mapping

_STEPS = 3  # the most that a probe takes, unless it pays for itself
# The shares of decoding time that may be lost to probing: each rival of the best depth, and all the others together.
_RIVAL_SHARE, _OTHERS_SHARE = 0.008, 0.003
_WAKING_SHARE = 0.02  # the rival of plain decoding, which shows nothing of the drafter by itself
_LEAST_LOSS = 0.05  # of a probe's time, or depths that are nearly as good would be probed all the time
_CLOSE = 0.7  # of the best rate: a tree under this is no rival


class Prober:
    """A depth is due once what probing it would lose is a small enough share of the time since it last ran."""

    def __init__(self, depths: Iterable[int], trees: Collection[int]) -> None:
        self._trees = trees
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
        self.depth, rivals = None, self._rivals(best, rates)
        rival_share = _RIVAL_SHARE if best else _WAKING_SHARE
        other_share = _OTHERS_SHARE / max(3, len(rates) - 1 - len(rivals))
        for depth, rate in rates.items():
            loss = _STEPS * seconds[depth] * max(_LEAST_LOSS, 1 - rate / rates[best])
            loss += catch_up if 0 in (depth, best) else 0
            share = rival_share if depth in rivals else other_share
            if depth != best and (self._clock - self._last_run[depth]) * share > loss:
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

    def _rivals(self, best: int, rates: Mapping[int, float]) -> list[int]:
        """A chain's neighbours, or a tree's best chain, and the trees that come close."""
        chains = [depth for depth in rates if depth not in self._trees]
        trees = [depth for depth in self._trees if depth != best and rates.get(depth, 0) > _CLOSE * rates[best]]
        if best in self._trees:
            return sorted(chains, key=rates.__getitem__)[-1:] + trees
        at = chains.index(best)
        return chains[max(0, at - 1) : at] + chains[at + 1 : at + 2] + (trees if best else [])
