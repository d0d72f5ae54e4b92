"""The reference sampler: argmax(processed logits / T + Gumbel noise)."""

from collections.abc import Callable

import torch
from torch import Tensor

from hal.ops.arithmetic import wide
from hal.ops.types import SamplingState

_MASK = 2**32 - 1

Filters = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]  # as `_filter`
Noise = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]  # as `noise_bits`


def sample(
    logits: Tensor,
    state: SamplingState,
    slots: Tensor,
    pending: Tensor,
    vocabulary: Tensor | None,
    filters: Filters | None = None,
    noise: Noise | None = None,
    tree: Tensor | None = None,
) -> Tensor:
    """A backend may bring its own `filters` and `noise`."""
    _, rows, size = logits.shape
    ids = torch.arange(size, device=logits.device) if vocabulary is None else vocabulary
    ahead, index = positions(rows, state, slots, pending)
    if tree is not None:
        index = index - ahead + tree.sum(2, keepdim=True)

    bias, counts, flags = _by_column(state, slots, size, vocabulary)
    counts = counts.expand(-1, rows, -1)
    for at in range(pending.shape[1]):
        follows = at < ahead if tree is None else tree[:, :, at, None]
        counts = counts + ((pending[:, at, None, None] == ids) & follows)
    scores = _penalised(wide(logits) + bias, counts, flags, index, state, slots)
    return ids[draw(scores, ids, index, state, slots, filters, noise)]


def sampling_scores(
    logits: Tensor,
    state: SamplingState,
    slots: Tensor,
    vocabulary: Tensor | None,
    ahead: int,
    filters: Filters | None = None,
    noise: Noise | None = None,
) -> Tensor:
    _, levels, rows, size = logits.shape
    ids = torch.arange(size, device=logits.device) if vocabulary is None else vocabulary
    level = torch.arange(levels * rows, device=slots.device)[:, None] // rows
    index = (state.lengths[slots] - state.prompt_lengths[slots])[:, None, None] + (level + ahead)
    bias, counts, flags = _by_column(state, slots, size, vocabulary)
    scores = _penalised(wide(logits).flatten(1, 2) + bias, counts, flags, index, state, slots)
    temperature = state.temperature[slots][:, None, None]
    noisy = _noisy(scores, ids, index, state, slots, filters, noise)
    return torch.where(temperature == 0, scores, noisy * temperature).view(logits.shape)


def _by_column(state: SamplingState, slots: Tensor, size: int, vocabulary: Tensor | None) -> list[Tensor]:
    """The bias, the counts and the flags, each (requests, 1, columns)."""
    columns = slice(size) if vocabulary is None else vocabulary
    return [table[slots][:, None, columns] for table in (state.bias, state.counts, state.flags)]


def _penalised(
    scores: Tensor, counts: Tensor, flags: Tensor, index: Tensor, state: SamplingState, slots: Tensor
) -> Tensor:
    def option(table: Tensor) -> Tensor:
        return table[slots][:, None, None]

    flags, seen = flags.to(torch.int32), counts > 0
    repeated, penalty = seen | (flags & state.IN_PROMPT != 0), option(state.repetition_penalty)
    scores = torch.where(repeated, torch.where(scores > 0, scores / penalty, scores * penalty), scores)
    scores = scores - option(state.frequency_penalty) * counts - option(state.presence_penalty) * seen
    return scores.masked_fill((flags & state.STOPS != 0) & (index < option(state.min_tokens)), -torch.inf)


def positions(rows: int, state: SamplingState, slots: Tensor, pending: Tensor) -> tuple[Tensor, Tensor]:
    """How many pending tokens each row follows, (rows, 1), and which output it is, (requests, rows, 1)."""
    ahead = torch.arange(pending.shape[1] - rows + 1, pending.shape[1] + 1, device=slots.device)[:, None]
    return ahead, (state.lengths[slots] - state.prompt_lengths[slots])[:, None, None] + ahead


def draw(
    scores: Tensor,
    ids: Tensor,
    index: Tensor,
    state: SamplingState,
    slots: Tensor,
    filters: Filters | None = None,
    noise: Noise | None = None,
) -> Tensor:
    """Each row's winning column, after temperature, filters and noise. `ids` are the columns' tokens."""
    return _noisy(scores, ids, index, state, slots, filters, noise).argmax(-1)


def _noisy(
    scores: Tensor,
    ids: Tensor,
    index: Tensor,
    state: SamplingState,
    slots: Tensor,
    filters: Filters | None,
    noise: Noise | None,
) -> Tensor:
    tables = state.temperature, state.min_p, state.top_k, state.top_p, state.seed_low, state.seed_high
    temperature, min_p, top_k, top_p, seed_low, seed_high = (table[slots][:, None, None] for table in tables)
    greedy = temperature == 0
    scores = (filters or _filter)(scores / temperature.masked_fill(greedy, 1), min_p, top_k, top_p)
    uniform = ((noise or noise_bits)(seed_low, seed_high, index, ids).to(scores.dtype) + 0.5) / 2**23
    return torch.where(greedy, scores, scores - (-uniform.log()).log())


def noise_bits(seed_low: Tensor, seed_high: Tensor, index: Tensor, token: Tensor) -> Tensor:
    """23 random bits, a pure function of the broadcast int64 arguments. More bits would round to 1 in float32."""
    first = _mix(seed_low ^ _mix(index))
    second = _mix(seed_high ^ _mix(first))  # With `first` unmixed, token `seed_high` would always get 0.
    return _mix(_mix(token ^ first) ^ second) // 2**9


def _mix(x: Tensor) -> Tensor:
    """A 32-bit xorshift-multiply hash. Shifts are divisions, which more devices do fast; products stay below 2**63."""
    x = (x ^ (x // 2**16)) * 0x21F0AAAD & _MASK
    x = (x ^ (x // 2**15)) * 0x735A2D97 & _MASK
    return x ^ (x // 2**15)


def _filter(scores: Tensor, min_p: Tensor, top_k: Tensor, top_p: Tensor) -> Tensor:
    """Apply min-p, top-k and top-p in turn, each to what the last left. Equal scores stay or go together."""
    size = scores.shape[-1]
    ranked = scores.sort(-1, descending=True).values
    kth = torch.where(top_k > 0, top_k.clamp(max=size), size) - 1
    floor = torch.maximum(ranked[..., :1] + min_p.log(), ranked.gather(-1, kth.expand(-1, scores.shape[1], 1)))
    mass = ranked.masked_fill(ranked < floor, -torch.inf).softmax(-1)
    dropped = (mass.cumsum(-1) - mass >= top_p) & (top_p < 1)
    floor = torch.maximum(floor, ranked.masked_fill(dropped, torch.inf).amin(-1, keepdim=True))
    return scores.masked_fill(scores < floor, -torch.inf)
