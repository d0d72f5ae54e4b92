"""The size of a head. A decode step is bound by the bytes that it reads, so each part gets a share of the target's."""

from dataclasses import dataclass

import torch
from torch import Tensor

from specdec.models.architecture import Architecture

_HEAD_SIZE, _MOST_HEADS = 128, 16
_LEAST_VOCABULARY, _MOST_VOCABULARY = 4096, 32000
# The share of the target's weights that `lm_head` may have. EAGLE reads it for each draft, and a block once.
_EAGLE_OUTPUT_SHARE, _BLOCK_OUTPUT_SHARE = 0.035, 0.07
_BLOCK_LAYERS_SHARE, _MOST_BLOCK_LAYERS = 0.06, 5
# Of stored answers. A head that has learnt from few seldom reaches a late draft, and cannot fill many layers.
_TOKENS_FOR_A_LAYER = _TOKENS_FOR_A_LONG_BLOCK = 1_000_000


@dataclass(frozen=True)
class Shape:
    """Checkpoints store these fields, so a new one needs a default that describes the heads before it."""

    hidden: int
    taps: tuple[int, ...]
    heads: int
    intermediate: int
    draft_vocabulary: int
    eps: float
    # Wide heads and a huge base leave many channels that hardly turn, so tokens can be matched at any distance.
    head_size: int = _HEAD_SIZE
    rope_theta: float = 1e10
    layers: int = 1
    drafts: int = 3  # in a step: how many are trained, measured and proposed
    markov_rank: int = 0
    tap_norms: bool = False  # each tap is normed before `fc`

    @property
    def frequencies(self) -> Tensor:
        return 1 / self.rope_theta ** (torch.arange(0, self.head_size, 2) / self.head_size)


def taps_for(target: Architecture) -> tuple[int, ...]:
    """The first is the embedding: no later layer tells the token as clearly, and copying from the text needs it."""
    layers = target.num_layers
    return tuple(sorted({0, layers // 2, layers - 1}))


def eagle_shape(target: Architecture, tokens: int) -> Shape:
    """It has one layer, however many `tokens` there are to learn from."""
    hidden = target.hidden
    most = min(_MOST_HEADS, max(2, hidden // _HEAD_SIZE))
    return Shape(
        hidden=hidden,
        taps=taps_for(target),
        heads=max(heads for heads in range(1, most + 1) if hidden % heads == 0),  # transformers insists
        intermediate=_intermediate(hidden),
        draft_vocabulary=min(target.vocabulary, _vocabulary(target, _EAGLE_OUTPUT_SHARE)),
        eps=target.eps,
        tap_norms=True,  # else the columns of `fc` differ a thousandfold, and it cannot be quantized
    )


def block_shape(target: Architecture, tokens: int, markov: bool) -> Shape:
    """For `tokens` of stored answers. Copying from the text takes two layers and four heads."""
    hidden = target.hidden
    heads, intermediate = min(_MOST_HEADS, max(4, hidden // _HEAD_SIZE)), _intermediate(hidden)
    affordable = _BLOCK_LAYERS_SHARE * _weights_read(target) / (hidden * (4 * heads * _HEAD_SIZE + 3 * intermediate))
    return Shape(
        hidden=hidden,
        taps=taps_for(target),
        heads=heads,
        intermediate=intermediate,
        # With a whole vocabulary, speculators would put the target's rows in place of ours.
        draft_vocabulary=min(target.vocabulary - 1, _vocabulary(target, _BLOCK_OUTPUT_SHARE)),
        eps=target.eps,
        layers=max(2, min(_MOST_BLOCK_LAYERS, int(affordable), tokens // _TOKENS_FOR_A_LAYER)),
        drafts=8 if tokens >= _TOKENS_FOR_A_LONG_BLOCK else 4,
        markov_rank=min(256, hidden, -(-hidden // 288) * 32) if markov else 0,
    )


def _intermediate(hidden: int) -> int:
    return -(-hidden // 96) * 128


def _vocabulary(target: Architecture, share: float) -> int:
    rows = round(share * _weights_read(target) / target.hidden / 1024) * 1024
    return min(max(rows, _LEAST_VOCABULARY), _MOST_VOCABULARY)


def _weights_read(target: Architecture) -> int:
    """About how many a decode step reads. A layer of experts counts as the dense MLP that its config also states."""
    attention = 2 * (target.heads + target.kv_heads) * target.head_size
    return target.hidden * (target.num_layers * (attention + 3 * target.intermediate) + target.vocabulary)
