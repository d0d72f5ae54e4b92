"""The one contract between the worker and a drafter."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

import hal
from specdec.engine.depth import DEPTHS
from specdec.engine.executor import CacheNeeds
from specdec.models.caches import Caches
from specdec.models.context import BuildContext
from specdec.models.protocol import Model
from specdec.models.reads import Reads
from specdec.state.batch import ForwardBatch
from specdec.state.running import RunningBatch
from specdec.state.slots import Slots

CANDIDATES = 16  # for each place, where a tree is to be chosen


class Draft(NamedTuple):
    tokens: Tensor  # (requests, depth): ids of the target's vocabulary, valid even past `lengths`
    lengths: Tensor  # (requests,): how many of them are drafts
    tree: Tensor | None = None  # as `Ops.best_first` gives it, or None for a chain
    chances: Tensor | None = None  # float32, as a chain's `tokens`: that a draft and all before it are accepted

    @classmethod
    def full(cls, tokens: Tensor, tree: Tensor | None = None) -> "Draft":
        return cls(tokens, tokens.new_full(tokens.shape[:1], tokens.shape[1]), tree)


class Lattice(NamedTuple):
    """A few candidates for each of the next places, from which a tree is chosen. `Ops.best_first` gives the shapes."""

    tokens: Tensor
    logprobs: Tensor


class Drafter:
    """Its passes run inside graphs: no host read, and no Python value that varies. This one drafts nothing."""

    caches = Caches()  # they share the target's block tables
    eager_calls = 0  # as on `Architecture`
    keeps_blocks = False  # it needs all of a request's blocks, whatever the layers' windows
    needs = CacheNeeds()
    taps: tuple[int, ...] = ()  # the target's hidden states that `observe` needs
    abstains = False  # it often has no draft, and that says nothing about its wiring
    is_serial = True  # each further draft takes another pass
    has_shortcut = False  # see `shortcut`
    caches_drafts = False  # its cache keeps the entries of accepted drafts, so others' must be `RunningBatch.forced`
    wants_chances = False  # set at load, where the worker would verify fewer drafts for low `Draft.chances`

    def bind(self, ops: hal.Ops, slots: Slots) -> None:
        """Called once, before any pass. Tables of the drafter's own, indexed by slot, are made here."""
        self.ops, self.slots = ops, slots

    def admit(self, slot: int) -> None:
        """A request has taken over `slot`, and its tokens are in the tables. Runs outside the graphs."""
        self.caches.reset(slot)

    def release(self, slot: int) -> None:
        """The request in `slot` has ended its answer, which is still in the tables. Runs outside the graphs."""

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

    def shortcut(self, running: RunningBatch, depth: int) -> Draft:
        """Cheap drafts for some requests. Where every request has one, `propose` may be left out."""
        raise NotImplementedError

    def lattice(self, running: RunningBatch, height: int, candidates: int) -> Lattice:
        """At least `candidates` tokens for each of the next `height` places. Build it with `shortlist`."""
        raise NotImplementedError

    def propose_tree(self, running: RunningBatch, height: int, nodes: int) -> Draft:
        return self.grow(self.lattice(running, height, candidates_for(height, nodes)), nodes)

    def grow(self, lattice: Lattice, nodes: int) -> Draft:
        """The likeliest tree. It has fewer nodes only for a tiny vocabulary."""
        return Draft.full(*self.ops.best_first(*lattice, min(nodes, lattice.tokens[0].numel())))

    def reach(self, depth: int, tree: bool = False) -> int:
        """How many cache entries it writes to draft that deep, from that of the token which the target has not read.

        It is 0 for a plain chain, which has one for each draft and needs none past a request's limit.
        """
        return 0

    def passes(self, depth: int) -> int:
        """How often each of its layers attends in a step that drafts that deep."""
        return depth + self.caches.recurrent if self.is_serial else min(depth, 1)

    def reads(self, depth: int) -> Reads:
        """What `observe` and `propose` must read in a decode step that drafts `depth` tokens."""
        return Reads()

    def activations(self) -> int:
        """As for a `Model`."""
        return 0

    def extend(self, drafts: Tensor, logits: Tensor, running: RunningBatch, vocabulary: Tensor | None = None) -> Tensor:
        """`drafts` and one more, sampled with the options and the noise that the target will use at that place."""
        sampled = self.slots.sample(self.ops, logits[:, None], running, drafts, vocabulary)
        if running.forced is not None:
            forced = running.forced[:, drafts.shape[1], None]
            sampled = torch.where(forced < 0, sampled, forced)
        return torch.cat([drafts, sampled], 1)

    def shortlist(
        self, logits: Tensor, running: RunningBatch, count: int, vocabulary: Tensor | None = None, ahead: int = 0
    ) -> tuple[Tensor, Tensor]:
        """Each row's `count` best scores and their columns, with the options and the noise that the target will use.

        `logits` and `ahead` are as for `Ops.sampling_scores`. A softmax of the scores estimates each one's chance.
        """
        scores = self.ops.sampling_scores(logits, self.slots.sampling, running.slots, vocabulary, ahead)
        best, columns = self.ops.top_logits(scores.flatten(0, 2), min(count, logits.shape[3]))
        return best.view(*logits.shape[:3], -1), columns.view(*logits.shape[:3], -1)

    def with_chances(self, draft: Draft, logits: Tensor, running: RunningBatch, vocabulary: Tensor | None) -> Draft:
        """A chain, with chances by how far each draft leads in its `logits`, which are (requests, depth, columns)."""
        scores, _ = self.shortlist(logits[:, :, None], running, CANDIDATES, vocabulary)
        return draft._replace(chances=scores.softmax(-1)[:, :, 0, 0].cumprod(1).float())


def tokens_at(columns: Tensor, vocabulary: Tensor | None) -> Tensor:
    """The target's ids."""
    return columns if vocabulary is None else vocabulary[columns]


def candidates_for(height: int, nodes: int) -> int:
    return max(CANDIDATES, -(-nodes // height))


@dataclass(frozen=True)
class DrafterSpec:
    """A drafter that has been checked against the target's config but not built."""

    method: str | None = None
    depth: int = 0
    build: Callable[[BuildContext, Model], Drafter] = lambda context, target: Drafter()
    adaptive: bool = False  # `depth` is only where the engine's own choice starts
    depths: tuple[int, ...] = DEPTHS  # what the engine then chooses among, rising
    tree_nodes: int | str = 0  # or "auto"
    asks_for_tree: bool = False  # `tree_nodes` is the user's own
