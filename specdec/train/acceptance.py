"""The acceptance that the engine would reach with a head, worked out from stored answers."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from specdec.train.head import Batch, Chains, HeadShape
from specdec.train.samples import Sample


@dataclass
class Acceptance:
    """Counted as the engine counts a request's decode steps and accepted drafts."""

    steps: int
    accepted_per_position: list[int]

    @property
    def tokens_per_step(self) -> float:
        return 1 + sum(self.accepted_per_position) / max(self.steps, 1)

    def __str__(self) -> str:
        shares = ", ".join(f"{count / max(self.steps, 1):.1%}" for count in self.accepted_per_position)
        return f"{self.tokens_per_step:.2f} tokens per step (by position {shares})"


@torch.no_grad()
def measure(
    shape: HeadShape, weights: Mapping[str, Tensor], embedding: Tensor, samples: Iterable[Sample], count: int
) -> Acceptance:
    """With `count` drafts a step. `weights` has `lm_head` too, and the target id of each of its rows as `ids`."""
    total = Acceptance(0, [0] * count)
    for sample in samples:
        runs, at = _runs(shape, weights, embedding, sample, count), 0
        while at < len(runs):  # a step starts only where the one before it ended
            accepted = min(runs[at], len(runs) - at - 1)  # an answer's last token counts as the target's own
            total.steps += 1
            for position in range(accepted):
                total.accepted_per_position[position] += 1
            at += accepted + 1
    return total


def _runs(shape: HeadShape, weights: Mapping[str, Tensor], embedding: Tensor, sample: Sample, count: int) -> list[int]:
    """For each answer token but the last, how many right drafts would follow it."""
    rows = torch.arange(sample.prompt_length - 1, len(sample) - 2, device=embedding.device)
    chains = Chains(shape, weights, embedding, Batch([sample], embedding.device), rows)
    runs = rows.new_zeros(len(sample))
    while True:
        right = weights["ids"][(chains.output @ weights["lm_head"].T).argmax(-1)] == chains.wanted
        runs[chains.rows] += right
        if chains.step + 1 == count or not chains.advance(right):
            return runs[rows].tolist()
