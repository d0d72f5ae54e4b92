"""Routed experts, as one packed product for each expert that some token chose."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from hal import Activation, Experts, HalError, Linear
from hal_cpu.kernels.launch import expect
from hal_cpu.kernels.linear import Panels, linear, pack
from hal_cpu.kernels.quantized import linear as quantized


@dataclass(frozen=True)
class PanelledExperts(Experts):
    """Each weight is a stack of the weights of `Panels`."""

    inner: int = 0

    def apply(self, x: Tensor, used: list[int], counts: list[int]) -> Tensor:
        """The rows of `x` come in runs of `counts`, one for each of the `used` experts."""
        hidden, outputs = x.shape[1], []
        for expert, own in zip(used, x.split(counts), strict=True):
            first, second = (None if each is None else each[expert] for each in (self.gate_up_bias, self.down_bias))
            up = Panels(self.gate_up[expert], first, None, self.gated, self.inner, hidden, activation=self.activation)
            down = Panels(self.down[expert], second, outputs=hidden, inputs=self.inner)
            outputs.append(linear(linear(own, up, None), down, None))
        return torch.cat(outputs)


@dataclass(frozen=True)
class CodedExperts(Experts):
    """Each weight is the codes of one of the two stacks."""

    stacks: tuple[quantized.CodedLinear, quantized.CodedLinear] = field(kw_only=True)

    def apply(self, x: Tensor, used: list[int], counts: list[int]) -> Tensor:
        return quantized.by_experts(x, self.stacks, used, counts)


def pack_experts(layer: Experts) -> PanelledExperts | CodedExperts:
    (count, hidden, inner), activation = layer.down.shape, layer.activation or Activation("silu")
    expect("the experts' gates and ups", layer.gate_up, (count, (1 + layer.gated) * inner, hidden))
    expect("the biases of the experts' gates and ups", layer.gate_up_bias, layer.gate_up.shape[:2])
    expect("the biases of the experts' outputs", layer.down_bias, (count, hidden))
    if layer.gate_up_quantization and layer.down_quantization:
        up = Linear(layer.gate_up, layer.gate_up_bias, gated=layer.gated, activation=activation)
        first = quantized.pack(up, layer.gate_up_quantization)
        second = quantized.pack(Linear(layer.down, layer.down_bias), layer.down_quantization)
        return CodedExperts(first.weight, second.weight, stacks=(first, second))
    return PanelledExperts(
        _packed(layer.gate_up, layer.gated),
        _packed(layer.down, gated=False),
        inner,
        activation=activation,
        gated=layer.gated,
        gate_up_bias=layer.gate_up_bias,
        down_bias=layer.down_bias,
    )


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
