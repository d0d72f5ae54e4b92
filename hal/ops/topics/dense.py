"""The ops that take each token alone: projections, norms and experts."""

from torch import Tensor
from torch.nn import functional

from hal.ops import experts, quantized
from hal.ops.arithmetic import normalise
from hal.ops.types import Experts, Linear, Norm, Quantization, Router


class DenseOps:
    def pack(self, layer: Linear) -> Linear:
        """At load: `layer` in the form that this backend's `linear` wants. The given tensors may be shared."""
        return layer

    def pack_experts(self, layer: Experts) -> Experts:
        """At load: `layer` in the form that this backend's `experts` wants. The given tensors may be shared."""
        return layer

    def quantized_bytes(self, layer: Linear | Experts) -> int | None:
        """At load: about what this quantized layer's weights take once packed, or None to have them expanded instead.

        The tensors are on the meta device.
        """
        return quantized.packed_bytes(layer, dict.fromkeys(Quantization.BITS, 8), 4)

    def linear(self, x: Tensor, layer: Linear, residual: Tensor | None = None) -> Tensor:
        """(tokens, inputs) -> (tokens, outputs) by a packed layer: norm, product, bias, gate, then `residual`."""
        weight = quantized.expand(layer.weight, layer.quantization, x.dtype)
        y = functional.linear(self.rms_norm(x, layer.norm) if layer.norm else x, weight, layer.bias)
        if layer.activation:
            y = layer.activation(y, layer.gated)
        elif layer.gated:
            y = self.swiglu(y)
        return y if residual is None else y + residual

    def quantized_rows(self, index: Tensor, layer: Linear) -> Tensor:
        """(tokens,) int64 -> those rows of a packed layer's weight, expanded. It has no norm or gate.

        The layer is a quantized model's embedding, which need not be quantized itself.
        """
        return quantized.expand(layer.weight[index], quantized.select(layer.quantization, index))

    def rms_norm(self, x: Tensor, norm: Norm) -> Tensor:
        """(tokens, size) -> the same."""
        return normalise(x, norm)

    def add_rms_norm(self, x: Tensor, residual: Tensor, norm: Norm) -> tuple[Tensor, Tensor]:
        """Two of (tokens, size) -> the norm of their sum, and the sum."""
        total = x + residual
        return normalise(total, norm), total

    def swiglu(self, x: Tensor) -> Tensor:
        """(tokens, [gate ; up]) -> silu(gate) * up."""
        gate, up = x.chunk(2, -1)
        return functional.silu(gate) * up

    def route(self, x: Tensor, router: Router) -> tuple[Tensor, Tensor]:
        """(tokens, hidden) -> each token's int32 experts and their wide shares, both (tokens, count), best first.

        A token's experts are distinct and in range, even for NaN. Equal scores may go either way.
        """
        return experts.route(x, router)

    def experts(
        self, x: Tensor, layer: Experts, chosen: Tensor, shares: Tensor, residual: Tensor | None = None
    ) -> Tensor:
        """(tokens, hidden) -> the outputs of each token's `chosen` experts, summed by `shares`, plus `residual`."""
        return experts.experts(x, layer, chosen, shares, residual)
