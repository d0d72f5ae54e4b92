"""The ops that choose a tree of drafts, and keep the path through it that was accepted."""

from collections.abc import Sequence

import torch
from torch import Tensor

from hal import Ops, SamplingState, supports
from hal_cuda.kernels import best_first, move_entries, sampling_scores, top_logits
from hal_cuda.kernels.card import Card


class TreeOps(Ops):
    _card: Card

    @supports("candidates")
    def top_logits(self, logits: Tensor, count: int) -> tuple[Tensor, Tensor]:
        if logits.dtype == torch.float64 or count > top_logits.MAX_COUNT:
            return super().top_logits(logits, count)
        return top_logits.top_logits(self._card, logits, count)

    @supports("candidates")
    def sampling_scores(
        self, logits: Tensor, state: SamplingState, slots: Tensor, vocabulary: Tensor | None = None, ahead: int = 0
    ) -> Tensor:
        if logits.dtype == torch.float64:
            return super().sampling_scores(logits, state, slots, vocabulary, ahead)
        return sampling_scores.sampling_scores(self._card, logits, state, slots, vocabulary, ahead)

    @supports("candidates")
    def best_first(self, tokens: Tensor, logprobs: Tensor, nodes: int) -> tuple[Tensor, Tensor]:
        return best_first.best_first(self._card, tokens, logprobs, nodes)

    @supports("tree")
    def move_entries(self, pages: Sequence[Tensor], sources: Tensor, destinations: Tensor) -> None:
        if any(each.dim() > move_entries.MAX_DIMENSIONS for each in pages):
            return super().move_entries(pages, sources, destinations)
        return move_entries.move_entries(self._card, pages, sources, destinations)
