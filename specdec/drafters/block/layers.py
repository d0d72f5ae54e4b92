"""A block drafter's layer. Its rows attend to each other, and to keys made from the target's hidden states."""

from typing import Any

import torch
from torch import Tensor

import hal
from specdec.drafters.block.wiring import BlockWiring
from specdec.models.context import BuildContext
from specdec.models.layers.attention import Attention
from specdec.models.layers.layer import Mlp
from specdec.models.layers.rotary import Rotation
from specdec.models.weights import Weights
from specdec.state.batch import ForwardBatch, Segment


class BlockAttention(Attention):
    def __init__(self, weights: Weights, prefix: str, wiring: BlockWiring, at: int) -> None:
        super().__init__(weights, prefix, wiring.arch, wiring.arch.windows[at])
        self.context_reads = self._qkv.reads  # by `write_cache`
        self._keywords = {} if wiring.causal[at] or wiring.rows == 1 else {"bidirectional": True}
        if self._keywords:
            weights.context.features.require("bidirectional")

    def _place_norm(self, context: BuildContext, norm: hal.Norm) -> None:
        """The stream applies it, since the context goes through the same projection without it."""
        self.input_norm, self.defers_add = norm, context.features.offers("add_rms_norm")

    def _mask(self, segment: Segment) -> dict[str, Any]:
        return self._keywords


class Convolutions:
    """DFlash 2's two around a sublayer. Each sums the block's last few rows, with weights that vary by row."""

    def __init__(self, weights: Weights, prefix: str, wiring: BlockWiring) -> None:
        assert wiring.convolutions
        (taps, group), hidden = wiring.convolutions, wiring.arch.hidden
        self._rows, self._base = wiring.rows, weights.take(f"{prefix}.base_kernel", 2, taps, hidden)
        self._base = self._base.view(2, taps, -1, group)
        self._projection = weights.linear({f"{prefix}.kernel_projection": 2 * taps * hidden // group}, hidden)
        self.reads, self.activations = self._projection.reads, (2 * taps + 2) * hidden

    def before(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The sublayer's input, and the weights for `after`."""
        dynamic = self._projection(x).view(-1, self._rows, *self._base.shape[:3], 1)
        first, second = (dynamic + self._base).flatten(4).unbind(2)
        return self.after(x, first, None), second

    def after(self, x: Tensor, kernel: Tensor, residual: Tensor | None) -> Tensor:
        """`kernel` is (requests, rows, taps, hidden). A block's first row has zeros before it."""
        own, rows = kernel[:, :, 0], x.view(-1, self._rows, x.shape[1])
        y = own * rows if residual is None else torch.addcmul(residual.view_as(rows), own, rows)
        for back in range(1, min(kernel.shape[2], self._rows)):
            y[:, back:].addcmul_(kernel[:, back:, back], rows[:, :-back])
        return y.view_as(x)


class ConvolvedAttention(BlockAttention):
    """The context is never convolved, so `write_cache` stays as it is."""

    def __init__(self, weights: Weights, prefix: str, wiring: BlockWiring, at: int) -> None:
        super().__init__(weights, prefix, wiring, at)
        self._convolutions = Convolutions(weights, f"{prefix}.attention_conv", wiring)
        self.defers_add = False  # the second convolution adds the residual
        self.reads += self._convolutions.reads
        self.activations += self._convolutions.activations

    def __call__(self, x: Tensor, rotary: Rotation, batch: ForwardBatch, residual: Tensor | None) -> Tensor:
        x, kernel = self._convolutions.before(x)
        return self._convolutions.after(super().__call__(x, rotary, batch, None), kernel, residual)


class ConvolvedMlp(Mlp):
    def __init__(self, weights: Weights, prefix: str, wiring: BlockWiring, norm: hal.Norm) -> None:
        super().__init__(weights, f"{prefix}.mlp", wiring.arch.hidden, wiring.arch.intermediate, None)
        self.input_norm, self._convolutions = norm, Convolutions(weights, f"{prefix}.mlp_conv", wiring)
        self.reads += self._convolutions.reads
        self.activations += self._convolutions.activations

    def __call__(self, x: Tensor, residual: Tensor | None) -> Tensor:
        x, kernel = self._convolutions.before(x)
        return self._convolutions.after(super().__call__(x, None), kernel, residual)


def sublayers(weights: Weights, wiring: BlockWiring, at: int) -> tuple[BlockAttention, Mlp]:
    prefix, arch = f"layers.{at}", wiring.arch
    norm = weights.norm(f"{prefix}.post_attention_layernorm", arch.hidden, arch.eps)
    if wiring.convolutions:
        return ConvolvedAttention(weights, prefix, wiring, at), ConvolvedMlp(weights, prefix, wiring, norm)
    mlp = Mlp(weights, f"{prefix}.mlp", arch.hidden, arch.intermediate, norm)
    return BlockAttention(weights, prefix, wiring, at), mlp
