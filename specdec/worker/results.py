"""Bringing a step's results to the host. Copies are queued behind the passes, and read after one wait."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

import hal
from specdec.engine.plan import SlotResult, StepResult, TokenScores
from specdec.worker.buffers import Buffers, Results

SCORED_ROWS, SCORING_BYTES = 128, 20  # rows of logits that get log-probabilities at once, and the memory for each logit


@dataclass(frozen=True)
class _Scores:
    """Log-probabilities for the requests that asked: the sampled token first, then the likeliest."""

    alternatives: dict[int, int]  # slot -> how many it wants, in the order of the rows here
    tokens: Tensor  # (rows, width, 1 + most alternatives)
    logprobs: Tensor
    ranks: Tensor  # (rows, width), of the sampled token

    def add_to(self, results: Mapping[int, SlotResult]) -> None:
        rows = zip(self.tokens.tolist(), self.logprobs.tolist(), self.ranks.tolist(), strict=True)
        for (slot, count), (tokens, logprobs, ranks) in zip(self.alternatives.items(), rows, strict=True):
            results[slot].scores = [
                TokenScores(tokens[at][: 1 + count], logprobs[at][: 1 + count], ranks[at])
                for at in range(len(results[slot].tokens))
            ]


class PassResults:
    """Made right after a pass that put `slots` in the buffers from `row` on, before the next overwrites them."""

    def __init__(
        self,
        backend: hal.Backend,
        buffers: Buffers,
        slots: Sequence[int],
        row: int,
        width: int,
        logprobs: Mapping[int, int],
    ) -> None:
        self._backend, self._slots = backend, slots
        self._results = Results(self._to_host(buffers.results.view(row + len(slots))[row:]), width)
        asked = [(at, slot) for at, slot in enumerate(slots, row) if slot in logprobs] if logprobs else []
        step = max(1, SCORED_ROWS // width)
        self._scores = [
            self._score(buffers, list(some), width, {slot: logprobs[slot] for slot in some.values()})
            for some in (dict(asked[at : at + step]) for at in range(0, len(asked), step))
        ]

    def read(self) -> dict[int, SlotResult]:
        """Only once the device has done the pass."""
        results = dict(zip(self._slots, self._results.read(), strict=True))
        for scores in self._scores:
            scores.add_to(results)
        return results

    def _score(self, buffers: Buffers, asked: list[int], width: int, alternatives: dict[int, int]) -> _Scores:
        """Outside the graphs, so that only the requests that ask pay for it."""
        rows = hal.Backend.upload(self._backend, asked)
        logits = buffers.logits.tensor[rows, :width]
        logprobs = logits.to(torch.promote_types(logits.dtype, torch.float32)).log_softmax(-1)
        likeliest = logprobs.topk(min(max(alternatives.values()), logits.shape[-1])).indices
        tokens = torch.cat([Results(buffers.results.tensor[rows], width).sampled[..., None], likeliest], -1)
        values = logprobs.gather(-1, tokens)
        ranks = (logprobs > values[..., :1]).sum(-1) + 1
        return _Scores(alternatives, *map(self._to_host, (tokens, values, ranks)))

    def _to_host(self, tensor: Tensor) -> Tensor:
        return self._backend.pin(torch.empty(tensor.shape, dtype=tensor.dtype)).copy_(tensor, non_blocking=True)


@dataclass(frozen=True)
class QueuedStep:
    passes: list[PassResults]
    wait: Callable[[], None]
    depth: int  # this and `captured` are as on `StepResult`
    captured: bool

    def result(self) -> StepResult:
        self.wait()
        slots: dict[int, SlotResult] = {}
        for each in self.passes:  # of a chunk that was cut in two, only the later part can commit
            slots |= each.read()
        return StepResult(slots, self.depth, self.captured)
