"""Llama 4's experts, which transformers runs for every token, put in the form of its experts interface."""

from functools import partial
from typing import Any

import torch
from torch import Tensor


def route_experts(block: Any) -> None:
    """`block` is a `Llama4TextMoe`. Its experts then run only once our op stands in for them."""
    experts, activation = block.experts, block.experts.act_fn
    vars(experts).update(has_gate=True, has_bias=False, is_transposed=True, is_concatenated=True)
    experts._apply_gate = lambda y: activation(y.chunk(2, -1)[0]) * y.chunk(2, -1)[1]
    block.forward = partial(_forward, block)


def _forward(block: Any, hidden: Tensor) -> tuple[Tensor, Tensor]:
    """A share scales its expert's input, not its output."""
    x = hidden.flatten(0, -2)
    scores, logits = block.router(x)
    shares, chosen = scores.topk(block.top_k)
    total = block.shared_expert(x)
    for share, expert in zip(shares.split(1, 1), chosen.split(1, 1), strict=True):
        total = total + block.experts(x * share, expert, torch.ones_like(share))
    return total, logits
