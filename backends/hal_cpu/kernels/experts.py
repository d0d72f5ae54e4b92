"""Routed experts, as one packed product for each expert that some token chose."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from hal import Experts, HalError, Linear
from hal_cpu.kernels.launch import expect
from hal_cpu.kernels.linear import Panels, linear, pack
from hal_cpu.kernels.quantized import layout
from hal_cpu.kernels.quantized.linear import by_experts


@dataclass(frozen=True)
class PanelledExperts(Experts):
    """Each weight is a stack of the weights of `Panels`."""

    inner: int = 0

    def apply(self, x: Tensor, used: list[int], counts: list[int]) -> Tensor:
        """The rows of `x` come in runs of `counts`, one for each of the `used` experts."""
        hidden, outputs = x.shape[1], []
        for expert, own in zip(used, x.split(counts), strict=True):
            gated = linear(own, Panels(self.gate_up[expert], gated=True, outputs=self.inner, inputs=hidden), None)
            outputs.append(linear(gated, Panels(self.down[expert], outputs=hidden, inputs=self.inner), None))
        return torch.cat(outputs)


@dataclass(frozen=True)
class CodedExperts(Experts):
    """Each weight is the codes of one of the two stacks."""

    stacks: tuple[layout.Coded, layout.Coded] = field(kw_only=True)

    def apply(self, x: Tensor, used: list[int], counts: list[int]) -> Tensor:
        return by_experts(x, self.stacks, used, counts)


def pack_experts(layer: Experts) -> PanelledExperts | CodedExperts:
    if layer.gate_up_quantization and layer.down_quantization:
        count, hidden, inner = layer.down.shape
        expect("the experts' gates and ups", layer.gate_up, (count, 2 * inner, hidden))
        first = layout.pack(layer.gate_up, layer.gate_up_quantization, gated=True)
        second = layout.pack(layer.down, layer.down_quantization, gated=False)
        return CodedExperts(first.codes, second.codes, stacks=(first, second))
    gate_up, down = _packed(layer.gate_up, gated=True), _packed(layer.down, gated=False)
    return PanelledExperts(gate_up, down, layer.down.shape[2])


def experts(
    x: Tensor, layer: PanelledExperts | CodedExperts, chosen: Tensor, shares: Tensor, residual: Tensor | None
) -> Tensor:
    tokens, hidden = x.shape
    expect("the shares", shares, (tokens, chosen.shape[1]))
    ranked, pairs = chosen.flatten().sort(stable=True)
    used, counts = (part.tolist() for part in ranked.unique_consecutive(return_counts=True))
    if not 0 <= used[0] <= used[-1] < len(layer.down):
        raise HalError(f"Experts {used} were chosen, but the layer has {len(layer.down)}.")
    rows = pairs // chosen.shape[1]
    outputs = layer.apply(x[rows], used, counts)
    total = torch.zeros(tokens, hidden) if residual is None else residual.to(torch.float32, copy=True)
    return total.index_add_(0, rows, outputs * shares.flatten()[pairs, None]).to(x.dtype)


def _packed(weights: Tensor, gated: bool) -> Tensor:
    return torch.stack([pack(Linear(weight, gated=gated)).weight for weight in weights])
