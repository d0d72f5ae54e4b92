"""The reference router and experts."""

import torch
from torch import Tensor
from torch.nn import functional

from hal.ops.arithmetic import wide
from hal.ops.quantized import expand, select
from hal.ops.types import Activation, Experts, Router


def route(x: Tensor, router: Router) -> tuple[Tensor, Tensor]:
    logits = functional.linear(wide(x), wide(router.weight), router.logit_bias)
    scores = logits.softmax(-1) if router.bias is None else logits.sigmoid()
    merits = scores if router.bias is None else scores + router.bias
    if router.kept_groups < router.groups:
        grouped = merits.unflatten(1, (router.groups, -1))
        best = grouped.topk(2).values.sum(-1).topk(router.kept_groups).indices
        allowed = (best[..., None] == torch.arange(router.groups, device=x.device)).any(1)
        merits = torch.where(allowed[..., None], grouped, -torch.inf).flatten(1)
    chosen = merits.topk(router.count).indices
    shares = scores.gather(1, chosen)
    if router.renormalise:
        shares = shares / (shares.sum(-1, keepdim=True) + Router.EPS)
    return chosen.to(torch.int32), shares * router.scale


def experts(x: Tensor, layer: Experts, chosen: Tensor, shares: Tensor, residual: Tensor | None) -> Tensor:
    """Every expert sees every token: that takes no host read and copies no weight."""
    total = wide(torch.zeros_like(x) if residual is None else residual)
    activation = layer.activation or Activation("silu")
    for expert, (gate_up, down) in enumerate(zip(layer.gate_up, layer.down, strict=True)):
        gate_up = expand(gate_up, select(layer.gate_up_quantization, expert), x.dtype)
        down = expand(down, select(layer.down_quantization, expert), x.dtype)
        first, second = (None if each is None else each[expert] for each in (layer.gate_up_bias, layer.down_bias))
        y = functional.linear(activation(functional.linear(x, gate_up, first), layer.gated), down, second)
        share = torch.where(chosen == expert, shares, 0).sum(-1, keepdim=True)
        total = total + torch.where(share == 0, 0, y * share)  # An expert may overflow on tokens that are not its own.
    return total.to(x.dtype)
