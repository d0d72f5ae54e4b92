"""The one contract between the worker and a drafter."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

import hal
from specdec.engine.executor import CacheNeeds
from specdec.models.caches import Caches
from specdec.models.context import BuildContext
from specdec.models.protocol import Model
from specdec.models.reads import Reads
from specdec.state.batch import ForwardBatch
from specdec.state.running import RunningBatch
from specdec.state.slots import Slots


class Draft(NamedTuple):
    tokens: Tensor  # (requests, depth): ids of the target's vocabulary, valid even past `lengths`
    lengths: Tensor  # (requests,): how many of them are drafts

    @classmethod
    def full(cls, tokens: Tensor) -> "Draft":
        return cls(tokens, tokens.new_full(tokens.shape[:1], tokens.shape[1]))


class Drafter:
    """Its passes run inside graphs: no host read, and no Python value that varies. This one drafts nothing."""

    caches = Caches()  # they share the target's block tables
    keeps_blocks = False  # it needs all of a request's blocks, whatever the layers' windows
    needs = CacheNeeds()
    taps: tuple[int, ...] = ()  # the target's hidden states that `observe` needs
    abstains = False  # it often has no draft, and that says nothing about its wiring

    def bind(self, ops: hal.Ops, slots: Slots) -> None:
        """Called once, before any pass. Tables of the drafter's own, indexed by slot, are made here."""
        self.ops, self.slots = ops, slots

    def admit(self, slot: int) -> None:
        """A request has taken over `slot`, and its tokens are in the tables. Runs outside the graphs."""
        self.caches.reset(slot)

    def observe(self, batch: ForwardBatch, features: list[Tensor], kept: Tensor, prompt: bool) -> None:
        """Follows every target pass, after its commit: once for the decodes, and once for the `prompt` chunks.

        Each request's first `kept` tokens of `batch` are history.
        """

    def idle(self, batch: ForwardBatch, features: list[Tensor]) -> None:
        """Stands in for `observe` in a step where the engine chose to draft nothing. It should cost next to nothing."""

    def catch_up(self, batch: ForwardBatch) -> None:
        """Before drafting resumes: read `batch`, as `needs.catch_up` asks."""

    def propose(self, running: RunningBatch, depth: int) -> Draft:
        return Draft(running.slots.new_zeros(len(running.slots), depth), torch.zeros_like(running.slots))

    def reads(self, depth: int) -> Reads:
        """What `observe` and `propose` must read in a decode step that drafts `depth` tokens."""
        return Reads()

    def activations(self) -> int:
        """As for a `Model`."""
        return 0

    def extend(self, drafts: Tensor, logits: Tensor, running: RunningBatch, vocabulary: Tensor | None = None) -> Tensor:
        """`drafts` and one more, sampled with the options and the noise that the target will use at that place."""
        sampled = self.slots.sample(self.ops, logits[:, None], running, drafts, vocabulary)
        return torch.cat([drafts, sampled], 1)


@dataclass(frozen=True)
class DrafterSpec:
    """A drafter that has been checked against the target's config but not built."""

    method: str | None = None
    depth: int = 0
    build: Callable[[BuildContext, Model], Drafter] = lambda context, target: Drafter()
    adaptive: bool = False  # `depth` is only where the engine's own choice starts
