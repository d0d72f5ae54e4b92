"""Drafting by finding the sequence's last few tokens earlier in it."""

from torch import Tensor

from specdec.config import SpeculativeConfig
from specdec.drafters.base import Drafter, DrafterSpec
from specdec.errors import SpecdecError
from specdec.state.batch import RunningBatch

SHORTEST, LONGEST = 2, 4


class Ngram(Drafter):
    abstains = True

    def __init__(self, shortest: int, longest: int) -> None:
        self._matches = shortest, longest

    def propose(self, running: RunningBatch, depth: int) -> tuple[Tensor, Tensor]:
        return self.ops.lookup(self.slots.tokens, self.slots.lengths, running.slots, depth, *self._matches)


def drafter_spec(config: SpeculativeConfig) -> DrafterSpec:
    longest = config.prompt_lookup_max or max(LONGEST, config.prompt_lookup_min or 0)
    shortest = config.prompt_lookup_min or min(SHORTEST, longest)
    if shortest > longest:
        raise SpecdecError(f"prompt_lookup_min ({shortest}) is over prompt_lookup_max ({longest}).")
    return DrafterSpec("ngram", 3, lambda context, target: Ngram(shortest, longest))
