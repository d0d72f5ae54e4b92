"""Samples end to end on the device."""

from collections.abc import Sequence

import torch

from specdec.train.samples import Sample


class Batch:
    """Row i has the target's states after token i. They gave token i + 1, so drafts start at token i + 2."""

    def __init__(self, samples: Sequence[Sample], device: torch.device) -> None:
        lengths = torch.tensor([len(sample) for sample in samples])
        owner = torch.repeat_interleave(lengths)
        position = torch.cat([torch.arange(len(sample)) for sample in samples])
        ahead = lengths[owner] - position - 2
        answering = position >= torch.tensor([sample.prompt_length - 1 for sample in samples])[owner]
        # The first token is left out because its states are outliers in most models.
        first = torch.tensor([max(1, sample.boilerplate - 1) for sample in samples])[owner]
        self.size, self.longest = len(samples), int(lengths.max())
        self.tokens = torch.cat([sample.tokens for sample in samples]).to(device)
        self.states = torch.cat([sample.states.to(device) for sample in samples]).float()
        self.owner, self.position = owner.to(device), position.to(device)
        self.ahead = ahead.to(device)  # how many tokens there are to draft
        self.answering = answering.to(device)  # whether the engine could draft from this row
        self.lessons = ((position >= first) & (ahead > 0)).nonzero()[:, 0].to(device)  # the rows to train on
