"""DFlash 2: each place has a few candidates, and a selector scores each of them after each of those before."""

from torch import Tensor
from torch.nn import functional

from specdec.drafters.base import Draft, Lattice
from specdec.drafters.block.drafter import BlockDrafter, parents_of
from specdec.models.reads import Reads
from specdec.models.weights import Weights
from specdec.state.running import RunningBatch

_PREFIX = "candidate_selector"


class DFlash2(BlockDrafter):
    def _take_heads(self, weights: Weights) -> None:
        assert self._wiring.selector
        weights.context.features.require("candidates")
        (rank, self._candidates), arch = self._wiring.selector, self._wiring.arch
        self._projection = weights.linear({f"{_PREFIX}.hidden_projection": rank}, arch.hidden, rounded=False)
        self._predecessors, self._successors = (
            weights.take(f"{name}.weight" if weights.has(f"{name}.weight") else name, arch.vocabulary, rank)
            for name in (f"{_PREFIX}.predecessor_codebook", f"{_PREFIX}.successor_codebook")
        )

    def propose(self, running: RunningBatch, depth: int) -> Draft:
        tokens, scores = self._scored(running, depth, self._candidates)
        path = _walk(scores.argmax(-1))
        draft = Draft.full(tokens.gather(2, path)[:, :, 0])
        if not self.wants_chances:
            return draft
        parents = functional.pad(path[:, :-1], (0, 0, 1, 0))
        logprobs = scores.log_softmax(-1).amax(-1).gather(2, parents)[:, :, 0]
        return draft._replace(chances=logprobs.cumsum(1).exp().float())

    def lattice(self, running: RunningBatch, height: int, candidates: int) -> Lattice:
        tokens, scores = self._scored(running, height, max(candidates, self._candidates))
        return Lattice(tokens, scores.log_softmax(-1))

    def reads(self, depth: int) -> Reads:
        return super().reads(depth) + self._projection.reads * self.passes(depth)

    def _scored(self, running: RunningBatch, depth: int, count: int) -> tuple[Tensor, Tensor]:
        """The candidates (requests, depth, count), and their scores after each parent."""
        anchors, states = self._block(running, depth)
        states = states.contiguous()
        scores, columns = self.shortlist(self._backbone.logits(states)[:, :, None], running, count)
        tokens = columns[:, :, 0].contiguous()
        gates = self._projection(states.flatten(0, 1)).view(len(states), depth, 1, -1)
        pairs = (self._predecessors[parents_of(anchors, tokens)] * gates) @ self._successors[tokens].mT
        return tokens, scores + pairs


def _walk(best: Tensor) -> Tensor:
    """From each parent's best child (requests, levels, parents), the root's path (requests, levels, 1).

    Each round doubles how many levels an entry looks back over, so 16 levels take four.
    """
    back = 1
    while back < best.shape[1]:
        best[:, back:] = best[:, back:].gather(2, best[:, :-back])
        back *= 2
    return best[:, :, :1]
