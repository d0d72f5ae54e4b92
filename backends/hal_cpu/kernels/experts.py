"""Routed experts, as one packed product for each expert that some token chose."""

from dataclasses import dataclass

import torch
from torch import Tensor

from hal import Experts, HalError, Linear
from hal_cpu.kernels.launch import expect
from hal_cpu.kernels.linear import Panels, linear, pack


@dataclass(frozen=True)
class PanelledExperts(Experts):
    """Each weight is a stack of the weights of `Panels`."""

    inner: int = 0


def pack_experts(layer: Experts) -> PanelledExperts:
    gate_up, down = _packed(layer.gate_up, gated=True), _packed(layer.down, gated=False)
    return PanelledExperts(gate_up, down, layer.down.shape[2])


def experts(x: Tensor, layer: PanelledExperts, chosen: Tensor, shares: Tensor, residual: Tensor | None) -> Tensor:
    (tokens, hidden), inner = x.shape, layer.inner
    expect("the shares", shares, (tokens, chosen.shape[1]))
    ranked, pairs = chosen.flatten().sort(stable=True)
    used, counts = (part.tolist() for part in ranked.unique_consecutive(return_counts=True))
    if not 0 <= used[0] <= used[-1] < len(layer.down):
        raise HalError(f"Experts {used} were chosen, but the layer has {len(layer.down)}.")
    rows = pairs // chosen.shape[1]
    outputs = []
    for expert, own in zip(used, x[rows].split(counts), strict=True):
        gated = linear(own, Panels(layer.gate_up[expert], gated=True, outputs=inner, inputs=hidden), None)
        outputs.append(linear(gated, Panels(layer.down[expert], outputs=hidden, inputs=inner), None))
    total = torch.zeros(tokens, hidden) if residual is None else residual.to(torch.float32, copy=True)
    return total.index_add_(0, rows, torch.cat(outputs) * shares.flatten()[pairs, None]).to(x.dtype)


def _packed(weights: Tensor, gated: bool) -> Tensor:
    return torch.stack([pack(Linear(weight, gated=gated)).weight for weight in weights])
