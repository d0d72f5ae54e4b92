"""Drafting by a vote among the earlier places where the sequence's end occurs."""

import torch

import hal
from specdec.drafters.base import Draft, Drafter, DrafterSpec
from specdec.drafters.choice import Choice
from specdec.drafters.suffix_store import AnswerStore
from specdec.errors import SpecdecError
from specdec.models.context import BuildContext
from specdec.state.running import RunningBatch
from specdec.state.slots import Slots

DEPTHS = (0, 1, 2, 3, 5, 7, 11, 15)
LEAST_CHANCE = 0.02  # a draft under this is not worth verifying on any device


class Suffix(Drafter):
    """It looks in the request's own tokens and, if it may `share`, in the answers that ended before."""

    abstains = True

    def __init__(self, context: BuildContext, share: bool) -> None:
        context.features.require("suffix_lookup")
        self._share = share
        self.store: AnswerStore | None = None

    def bind(self, ops: hal.Ops, slots: Slots) -> None:
        super().bind(ops, slots)
        self.store = AnswerStore(slots) if self._share else None

    def release(self, slot: int) -> None:
        if self.store:
            self.store.add(slot)

    def propose(self, running: RunningBatch, depth: int) -> Draft:
        shared = self.store.tokens if self.store else None
        tokens, chances = self.ops.suffix_lookup(self.slots.tokens, self.slots.lengths, running.slots, depth, shared)
        return Draft(tokens, (chances >= LEAST_CHANCE).sum(1, dtype=torch.int64), chances=chances)


def drafter_spec(choice: Choice) -> DrafterSpec:
    if choice.config.model:
        raise SpecdecError("speculative_config: the suffix method takes no model.")
    share = bool(choice.config.share_across_requests)
    return DrafterSpec("suffix", 7, lambda context, target: Suffix(context, share), depths=DEPTHS)
