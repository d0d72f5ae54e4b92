"""The reference ops that draft by finding a sequence's end in earlier text."""

import torch
from torch import Tensor


def ngram_lookup(
    tokens: Tensor, lengths: Tensor, slots: Tensor, count: int, shortest: int, longest: int
) -> tuple[Tensor, Tensor]:
    history, last = tokens[slots], lengths[slots][:, None] - 1
    end = torch.arange(tokens.shape[1], device=tokens.device)
    matching, run = end < last, torch.zeros_like(history)
    for back in range(longest):
        wanted = history.gather(1, (last - back).clamp(min=0))
        matching = matching & (end >= back) & (history[:, (end - back).clamp(min=0)] == wanted)
        run = run + matching
    best = (run * len(end) + end).amax(1, keepdim=True)
    found = best // len(end) >= shortest
    start = torch.where(found, best % len(end) + 1, last)
    following = start + torch.arange(count, device=tokens.device) % (last + 1 - start)
    return history.gather(1, following), found[:, 0] * count


def suffix_lookup(
    tokens: Tensor, lengths: Tensor, slots: Tensor, count: int, store: Tensor | None
) -> tuple[Tensor, Tensor]:
    drafts, found = ngram_lookup(tokens, lengths, slots, count, 2, 24)
    return drafts, (found[:, None] > 0) * 0.6 ** torch.arange(1, count + 1, device=tokens.device)
