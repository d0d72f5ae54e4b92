"""The acceptance that the engine would reach with a head, worked out from stored answers."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from specdec.train.batch import Batch
from specdec.train.chains import Weights
from specdec.train.samples import Sample, grouped
from specdec.train.student import LOOKUPS, Student

_BATCH_TOKENS = 2048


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
def measure(student: Student, weights: Weights, samples: Iterable[Sample]) -> Acceptance:
    """`weights` are the student's `whole_weights`, in any type."""
    total = Acceptance(0, [0] * student.shape.drafts)
    weights = {name: weight if name in LOOKUPS else weight.float() for name, weight in weights.items()}
    for group in grouped(samples, _BATCH_TOKENS):
        for sample, row in zip(group, _runs(student, weights, group), strict=True):
            runs, at = row[sample.prompt_length - 1 : -2].tolist(), 0
            while at < len(runs):  # a step starts only where the one before it ended
                accepted = min(runs[at], len(runs) - at - 1)  # an answer's last token counts as the target's own
                total.steps += 1
                for position in range(accepted):
                    total.accepted_per_position[position] += 1
                at += accepted + 1
    return total


def _runs(student: Student, weights: Weights, samples: list[Sample]) -> tuple[Tensor, ...]:
    """For each row of each sample's answer, how many right drafts would start there."""
    ids = student.fixed["vocabulary"]
    batch = Batch(samples, ids.device)
    looked_up = {name: weights[name][batch.tokens] for name in LOOKUPS if name in weights}
    rows, runs = (batch.answering & (batch.ahead > 0)).nonzero()[:, 0], torch.zeros_like(batch.tokens)
    chains = student.chains(student.shape, {**weights, **looked_up}, batch, rows)
    while True:
        right = ids[chains.logits().argmax(-1)] == chains.wanted
        runs[chains.rows] += right
        if chains.step + 1 == student.shape.drafts or not chains.advance(right):
            return runs.cpu().split([len(sample) for sample in samples])
