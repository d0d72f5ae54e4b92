"""Drafting by finding the sequence's last few tokens earlier in it."""

from specdec.drafters.base import Draft, Drafter, DrafterSpec
from specdec.drafters.choice import Choice
from specdec.errors import SpecdecError
from specdec.state.running import RunningBatch

SHORTEST, LONGEST = 2, 4


class Ngram(Drafter):
    abstains = True

    def __init__(self, shortest: int, longest: int) -> None:
        self._matches = shortest, longest

    def propose(self, running: RunningBatch, depth: int) -> Draft:
        return Draft(*self.ops.lookup(self.slots.tokens, self.slots.lengths, running.slots, depth, *self._matches))


def drafter_spec(choice: Choice) -> DrafterSpec:
    config = choice.config
    if config.model:
        raise SpecdecError("speculative_config: the ngram method takes no model.")
    longest = config.prompt_lookup_max or max(LONGEST, config.prompt_lookup_min or 0)
    shortest = config.prompt_lookup_min or min(SHORTEST, longest)
    if shortest > longest:
        raise SpecdecError(f"prompt_lookup_min ({shortest}) is over prompt_lookup_max ({longest}).")
    return DrafterSpec("ngram", 3, lambda context, target: Ngram(shortest, longest))
