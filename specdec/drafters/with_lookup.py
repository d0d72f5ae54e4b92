"""A neural drafter whose draft gives way to a suffix match, in each request where the match promises more."""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

import hal
from specdec.drafters.base import Draft, Drafter, DrafterSpec
from specdec.drafters.suffix import Suffix
from specdec.models.context import BuildContext
from specdec.models.protocol import Model
from specdec.models.reads import Reads
from specdec.state.batch import ForwardBatch
from specdec.state.running import RunningBatch
from specdec.state.slots import Slots

_DEEPEST = 15  # a match that `auto` may verify
_LEARNING = 0.1  # the weight of a request's latest step, in what its neural drafts are expected to give


class WithLookup(Drafter):
    """A match wins where more of it is likely to be accepted than of that request's recent neural drafts."""

    def __init__(self, neural: Drafter, suffix: Suffix, usual: int, deepest: int) -> None:
        """`neural` drafts up to `deepest` tokens, or `usual` where each costs a pass and may not be verified."""
        self._neural, self._suffix, self._usual, self._deepest = neural, suffix, usual, deepest
        self.caches, self.needs, self.taps, self.is_serial = neural.caches, neural.needs, neural.taps, neural.is_serial
        self.eager_calls = neural.eager_calls
        self.keeps_blocks, self.has_shortcut = neural.keeps_blocks, not neural.caches_drafts

    def bind(self, ops: hal.Ops, slots: Slots) -> None:
        super().bind(ops, slots)
        for part in (self._neural, self._suffix):
            part.wants_chances = self.wants_chances
            part.bind(ops, slots)
        self._expected = torch.zeros_like(slots.sampling.temperature)  # by slot: neural drafts accepted in a step
        self._weights = torch.zeros_like(self._expected)  # of the step under way, which is 0 if a match drafted it

    def admit(self, slot: int) -> None:
        self._neural.admit(slot)
        self._suffix.admit(slot)
        self._expected[slot].fill_(self._usual**0.5 / 2)

    def release(self, slot: int) -> None:
        self._suffix.release(slot)

    def observe(self, batch: ForwardBatch, features: list[Tensor], kept: Tensor, prompt: bool) -> None:
        self._neural.observe(batch, features, kept, prompt)
        if not prompt:
            expected = self._expected[batch.slots]
            self._expected[batch.slots] = torch.addcmul(expected, self._weights[batch.slots], kept - 1 - expected)

    def idle(self, batch: ForwardBatch, features: list[Tensor]) -> None:
        self._neural.idle(batch, features)

    def catch_up(self, batch: ForwardBatch) -> None:
        self._neural.catch_up(batch)

    def shortcut(self, running: RunningBatch, depth: int) -> Draft:
        match, wins = self._match(running, depth)
        return match._replace(lengths=match.lengths * wins)

    def propose(self, running: RunningBatch, depth: int) -> Draft:
        match, wins = self._match(running, depth)
        if self._neural.caches_drafts:
            forced = torch.where(wins[:, None], match.tokens, -1)
            if running.forced is not None:
                forced = torch.where(running.forced < 0, forced, running.forced)
            running = replace(running, forced=forced)
        return _merged(wins, match, self._neural.propose(running, self._own(depth)))

    def propose_tree(self, running: RunningBatch, height: int, nodes: int) -> Draft:
        (match, wins), own = (
            self._match(running, height),
            self._neural.propose_tree(running, min(height, self._deepest), nodes),
        )
        assert own.tree is not None
        tree = torch.where(wins[:, None, None], torch.ones_like(own.tree).tril(), own.tree)
        return _merged(wins, match, own)._replace(tree=tree)

    def reach(self, depth: int, tree: bool = False) -> int:
        return self._neural.reach(depth, tree)

    def passes(self, depth: int) -> int:
        return self._neural.passes(self._own(depth))

    def reads(self, depth: int) -> Reads:
        return self._neural.reads(self._own(depth))

    def activations(self) -> int:
        return self._neural.activations()

    def _own(self, depth: int) -> int:
        """How deep the neural drafter goes, in a step of that depth."""
        if self._neural.caches_drafts:
            return depth
        return min(depth, self._usual if self.wants_chances and self._neural.is_serial else self._deepest)

    def _match(self, running: RunningBatch, depth: int) -> tuple[Draft, Tensor]:
        match = self._suffix.propose(running, depth)
        assert match.chances is not None
        wins = (match.chances.sum(1) > self._expected[running.slots]) & (match.lengths > 0)
        self._weights[running.slots] = ~wins * _LEARNING
        return match, wins


def _merged(wins: Tensor, match: Draft, own: Draft) -> Draft:
    width = max(match.tokens.shape[1], own.tokens.shape[1])

    def either(first: Tensor, second: Tensor) -> Tensor:
        first, second = (
            x if x.shape[1] == width else functional.pad(x, (0, width - x.shape[1])) for x in (first, second)
        )
        return torch.where(wins[:, None], first, second)

    chances = None if own.chances is None or match.chances is None else either(match.chances, own.chances)
    return Draft(either(match.tokens, own.tokens), torch.where(wins, match.lengths, own.lengths), chances=chances)


def with_lookup(spec: DrafterSpec, share: bool) -> DrafterSpec:
    deepest = max(spec.depths) if spec.adaptive else spec.depth

    def build(context: BuildContext, target: Model) -> Drafter:
        return WithLookup(spec.build(context, target), Suffix(context, share), spec.depth, deepest)

    return replace(spec, build=build, depths=tuple(sorted({*spec.depths, _DEEPEST})))
