"""Sampling from the few highest logits, where the caller promises that no other can win."""

import torch
from torch import Tensor

import hal
from hal.ops.sampling import Noise, draw, positions

_CANDIDATES = 1024


def sample_from_top(
    logits: Tensor, state: hal.SamplingState, slots: Tensor, pending: Tensor, vocabulary: Tensor | None, noise: Noise
) -> Tensor:
    values, columns = logits.topk(min(_CANDIDATES, logits.shape[2]))
    _, index = positions(logits.shape[1], state, slots, pending)
    ids = columns if vocabulary is None else vocabulary[columns]
    drawn = columns.gather(2, draw(values.float(), ids, index, state, slots, noise=noise)[..., None])[..., 0]
    # `topk` puts equal logits in any order, and at a temperature of 0 the first column must win.
    best = torch.where(state.temperature[slots][:, None] == 0, logits.argmax(-1), drawn)
    return best if vocabulary is None else vocabulary[best]
