"""The reference ops that draft by finding a sequence's end in earlier text.

`suffix_lookup` is a vote. It is in integers, so that a kernel's tokens are exactly the reference's.

1. A *place* is an index into the store, or into the sequence short of its last token. Its *match* is how many of the
   sequence's last tokens end there too, up to `LONGEST`. The store's places count as earlier than the sequence's.
2. Places are dealt into `VOTERS` lanes by their index, modulo `VOTERS`. In each lane the longest match votes, the
   latest of equals. That takes one maximum and no sort, and the longest match of all is always a voter.
3. A voter proposes the tokens that follow it. One in the sequence goes round from its end, since a match means that the
   text repeats. One in the store stops at a -1 or at the store's end.
4. Each draft is the token with the most weight, and of equals the one with the latest voter. Those who proposed another
   drop out. A weight is the square of the match, the drafts so far included, times `OWN_WEIGHT` in the sequence.
5. Given those before it, a draft's chance is `its weight / (total + DOUBT * sqrt(total))`. With no voter left, the
   token and the chance are 0.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

VOTERS, LONGEST = 16, 16
OWN_WEIGHT = 4
DOUBT = 3.0  # fitted to a chat model's answers: a lone match of m tokens in the sequence is right m times in m + 1.5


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
    device, size = tokens.device, 0 if store is None else len(store)
    span = size + tokens.shape[1] + VOTERS  # over every place's number; the store's come first
    history, last = tokens[slots].to(torch.int32), lengths[slots][:, None] - 1
    back = last - torch.arange(LONGEST, device=device)
    first = slots[:, None] * tokens.shape[1]
    tail = torch.where(back >= 0, tokens.flatten()[first + back.clamp(min=0)], -2).to(torch.int32)

    ranks = _best_in_lanes(history, last, tail, span) + size
    if store is not None:
        ranks = torch.maximum(ranks, _best_in_lanes(store[None], torch.full_like(last, size), tail, span))
    matches, places = (ranks // span)[..., None], (ranks % span)[..., None]  # (requests, voters, 1)

    ahead, own = torch.arange(count, device=device, dtype=torch.int32), places >= size
    end = (places - size).clamp(min=0)
    following = end + 1 + ahead % (last[..., None] - end).clamp(min=1)
    paths = tokens.flatten()[first[..., None] + torch.minimum(following, last[..., None])].to(torch.int32)
    if store is not None:
        following = places.long() + 1 + ahead
        paths = torch.where(own, paths, torch.where(following < size, store[following.clamp(max=size - 1)], -1))
    weights = (matches + ahead) * (matches + ahead)
    return _vote(torch.where(matches > 0, paths, -1), torch.where(own, OWN_WEIGHT * weights, weights), places, span)


def _best_in_lanes(text: Tensor, ends: Tensor, tail: Tensor, span: int) -> Tensor:
    """Each lane's highest `match * span + index`, among the places before `ends`. `tail` starts with the last token."""
    width = -(-text.shape[1] // VOTERS) * VOTERS
    index = torch.arange(width, device=text.device, dtype=torch.int32)
    text = pad(text, (LONGEST - 1, width - text.shape[1]), value=-1)
    matching = index < ends.to(torch.int32)
    matches = torch.zeros_like(matching, dtype=torch.int8)
    for back in range(LONGEST):
        matching = matching & (text.narrow(1, LONGEST - 1 - back, width) == tail[:, back, None])
        matches = matches + matching.view(torch.int8)
    return (matches.to(torch.int32) * span + index).unflatten(1, (-1, VOTERS)).amax(1)


def _vote(paths: Tensor, weights: Tensor, places: Tensor, span: int) -> tuple[Tensor, Tensor]:
    """`paths` and `weights` are (requests, voters, count). A path stops at its first -1.

    All rounds are counted at once: the winner is a voter that loses to no other in the round where the two part.
    """
    count = paths.shape[2]
    ahead = torch.arange(count, device=paths.device, dtype=torch.int32)
    parted = (paths[:, :, None] != paths[:, None]) | (paths[:, :, None] < 0)
    shared = torch.where(parted, ahead, count).amin(3, keepdim=True)  # (requests, voters, voters, 1)
    weights = weights * (torch.where(paths < 0, ahead, count).amin(2, keepdim=True) > ahead)
    agreeing = shared > ahead
    support = (agreeing * weights[:, None]).sum(2, dtype=torch.int32)
    score = support.long() * span + (agreeing * places[:, None]).amax(2)
    beaten = ((shared == ahead) & (score[:, None] > score[:, :, None])).flatten(2).any(2)
    winner = torch.where(beaten, 0, torch.arange(VOTERS, device=paths.device)).amax(1)[:, None, None]

    total = ((shared >= ahead) * weights[:, None]).sum(2, dtype=torch.int32)
    drafts, support, total = (each.gather(1, winner.expand(-1, 1, count))[:, 0] for each in (paths, support, total))
    total = total.clamp(min=1).float()
    chances = (support / (total + DOUBT * total.sqrt())).log().cumsum(1).exp()  # cumprod is slow on some devices
    return torch.where(support > 0, drafts, 0).long(), chances
