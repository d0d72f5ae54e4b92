"""DSpark's first bias from the previous token: the best linear guess of low rank at the next logits."""

from collections.abc import Iterable

import torch
from torch import Tensor

from specdec.train.batch import Batch
from specdec.train.regression import solve, unit
from specdec.train.student import Student

_RIDGE = 0.1
_TRUST = 0.7  # the stream's own guess knows some of the same


def solve_markov(backbone: Student, batches: Iterable[Batch]) -> dict[str, Tensor]:
    """The parameters of the bias, and of a confidence that starts at even odds."""
    shape, tables, fixed = backbone.shape, backbone.tables, backbone.fixed
    hidden, rank, whitening = shape.hidden, shape.markov_rank, fixed["axes"] * fixed["read"]
    gram, cross, count = torch.zeros_like(whitening), torch.zeros_like(whitening), 0
    for batch in batches:
        x = unit(tables.embedding[batch.tokens[batch.lessons + 1]], shape) @ whitening
        states = batch.states[batch.lessons + 1, -1]
        gram, cross, count = gram + x.T @ x, cross + x.T @ (states - states.mean(0)), count + len(x)
    gram, scale = gram.cpu() / count, fixed["scale"].cpu()
    as_logits = torch.linalg.inv(fixed["head"].cpu() / scale).T  # from a final state to whitened logits
    guess = solve(gram, cross.cpu() / count, _RIDGE + hidden / count) @ as_logits
    variances, directions = torch.linalg.eigh(guess.T @ gram @ guess)
    spread, directions = variances[-rank:].clamp(min=1e-6).sqrt(), directions[:, -rank:]
    return {
        "markov_in": (guess @ directions / spread).T,
        "markov_out": _TRUST * directions * spread / scale[:, None],
        "markov_table": torch.zeros(shape.draft_vocabulary, rank),
        "confidence": torch.zeros(1, hidden + rank),
        "confidence.bias": torch.zeros(1),
    }
