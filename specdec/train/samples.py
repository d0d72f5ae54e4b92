"""Answered prompts with the target's hidden states, and their files."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

_MOST_PADDING = 4  # attention pads a group to its longest sample, which may multiply its tokens by this


@dataclass(frozen=True)
class Sample:
    tokens: Tensor  # (length,): the prompt, then the target's greedy answer
    states: Tensor  # (length, taps + 1, hidden): the taps, then the final state. The last token's are zero
    prompt_length: int
    boilerplate: int  # leading tokens, such as a system prompt, that are context only

    def __len__(self) -> int:
        return len(self.tokens)


def pack(samples: Sequence[Sample]) -> dict[str, Tensor]:
    return {
        "tokens": torch.cat([sample.tokens for sample in samples]),
        "states": torch.cat([sample.states for sample in samples]),
        "spans": torch.tensor([[len(sample), sample.prompt_length, sample.boilerplate] for sample in samples]),
    }


def unpack(tensors: dict[str, Tensor]) -> list[Sample]:
    lengths, prompts, boilerplates = tensors["spans"].T.tolist()
    return list(map(Sample, tensors["tokens"].split(lengths), tensors["states"].split(lengths), prompts, boilerplates))


def grouped(samples: Iterable[Sample], tokens: int) -> Iterator[list[Sample]]:
    """Groups that reach `tokens` unless padding would take too much memory, and what is left over."""
    group: list[Sample] = []
    for sample in samples:
        if group and (len(group) + 1) * max(map(len, [*group, sample])) > _MOST_PADDING * tokens:
            yield group
            group = []
        group.append(sample)
        if sum(map(len, group)) >= tokens:
            yield group
            group = []
    if group:
        yield group
