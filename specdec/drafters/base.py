"""What the step loop asks of a drafter."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

import hal
from specdec.models.decoder import Decoder
from specdec.models.layers.layer import Layer
from specdec.models.reads import Reads
from specdec.models.weights import BuildContext
from specdec.state.batch import ForwardBatch, RunningBatch
from specdec.state.slots import Slots


class Drafter:
    """Its passes run inside graphs: no host read, and no Python value that varies. This one drafts nothing."""

    layers: Sequence[Layer] = ()  # they get a cache under the same block ids as the target's
    taps: tuple[int, ...] = ()  # the target's hidden states that `observe` needs
    lag = 0  # how many of the tokens that the target has read may still be written in this drafter's cache
    peek = 0  # how many later tokens a cache entry depends on
    misses: int | None = 0  # the most tokens that `idle` leaves for `catch_up`; None is all of them
    state_copies = 1  # of each slot's recurrent state, if its layers have one
    abstains = False  # it often has no draft, and that says nothing about its wiring

    def bind(self, ops: hal.Ops, slots: Slots) -> None:
        """Called once, before any pass. Tables of the drafter's own, indexed by slot, are made here."""
        self.ops, self.slots = ops, slots

    def observe(self, batch: ForwardBatch, features: list[Tensor], kept: Tensor, prompt: bool) -> None:
        """Follows every target pass, after its commit. Each request's first `kept` tokens of `batch` are history."""

    def idle(self, batch: ForwardBatch, features: list[Tensor]) -> None:
        """Stands in for `observe` in a step where the engine chose to draft nothing. It should cost next to nothing."""

    def catch_up(self, running: RunningBatch, width: int, counts: Tensor) -> None:
        """Before drafting resumes: read the `counts` tokens from `running.starts` that `idle` missed."""

    def propose(self, running: RunningBatch, depth: int) -> tuple[Tensor, Tensor]:
        """`depth` target token ids for each request, and how many of them are drafts."""
        return running.slots.new_zeros(len(running.slots), depth), torch.zeros_like(running.slots)

    def reads(self, depth: int) -> Reads:
        """What `observe` and `propose` must read in a decode step that drafts `depth` tokens."""
        return Reads()

    def extend(self, drafts: Tensor, logits: Tensor, running: RunningBatch, vocabulary: Tensor | None = None) -> Tensor:
        """`drafts` and one more, sampled with the options and the noise that the target will use at that place."""
        return torch.cat(
            [drafts, self.ops.sample(logits[:, None], self.slots.sampling, running.slots, drafts, vocabulary)], 1
        )


@dataclass(frozen=True)
class DrafterSpec:
    """A drafter that has been checked against the target's config but not built."""

    method: str | None = None
    depth: int = 0
    build: Callable[[BuildContext, Decoder], Drafter] = lambda context, target: Drafter()
    adaptive: bool = False  # `depth` is only where the engine's own choice starts
