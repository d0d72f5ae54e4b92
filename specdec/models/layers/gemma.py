"""What Gemma 4 adds to a layer: normed values, experts beside the MLP, and a factor on the whole stream."""

from dataclasses import dataclass

import torch
from torch import Tensor

import hal
from specdec.models.architecture import Architecture
from specdec.models.layers.attention import Attention
from specdec.models.layers.experts import Mixture, routed_matrices, take_router
from specdec.models.layers.layer import Layer, Mlp
from specdec.models.layers.residual import Residual, Sublayer
from specdec.models.layers.rotary import Rotation
from specdec.models.matrices.packing import Projection, pack_experts
from specdec.models.reads import Reads
from specdec.models.sharding import Share
from specdec.models.weights import Weights
from specdec.state.batch import ForwardBatch

GELU = hal.Activation("gelu_tanh")


class NormedValueAttention(Attention):
    """Each head's value is normed, with no gain."""

    def __init__(
        self, weights: Weights, prefix: str, arch: Architecture, window: int | None, keys_are_values: bool
    ) -> None:
        """With `keys_are_values` there is no `v_proj`: a value is its key, before the key's own norm and rotation."""
        self._keys_are_values = keys_are_values
        super().__init__(weights, prefix, arch, window)
        context = weights.context
        self._value_norm = hal.Norm(torch.ones(arch.head_size, dtype=context.dtype, device=context.device), arch.eps)
        self.activations += 4 * self._kv_heads * arch.head_size

    def _take_qkv(self, weights: Weights, parts: dict[str, Share], inputs: int, norm: hal.Norm | None) -> Projection:
        stored = list(parts.items())[: 2 if self._keys_are_values else 3]
        return super()._take_qkv(weights, dict(stored), inputs, norm)

    def _project(self, x: Tensor) -> Tensor:
        projected, size = self._qkv(x), self._arch.head_size
        channels = self._kv_heads * size
        values = self._context.ops.rms_norm(projected[:, -channels:].contiguous().view(-1, size), self._value_norm)
        others = projected if self._keys_are_values else projected[:, :-channels]
        return torch.cat([others, values.view(-1, channels)], 1)


class MlpAndExperts(Sublayer):
    """The sum of the two, each with a norm before and after it. The router has a norm of its own."""

    def __init__(self, weights: Weights, prefix: str, arch: Architecture, mlp: Mlp, mixture: Mixture) -> None:
        """`prefix` is the layer's."""
        context, hidden, router = weights.context, arch.hidden, f"{prefix}.router"
        self._ops, self._group, self._mlp = context.ops, context.group, mlp
        self.defers_add = mlp.defers_add
        self._after_mlp, self._before_experts, self._after_experts = (
            weights.norm(f"{prefix}.{side}_feedforward_layernorm_{at}", hidden, arch.eps)
            for side, at in (("post", 1), ("pre", 2), ("post", 2))
        )
        # The stored gain lacks a factor of hidden ** -0.5. Meta tensors are kept out of arithmetic, which is slow.
        gain = weights.take_wide(f"{router}.scale", hidden, dummy_mean=1)
        self._before_router = hal.Norm((gain if gain.is_meta else gain * hidden**-0.5).to(context.dtype), arch.eps)
        self._router = take_router(weights, f"{router}.proj", hidden, mixture)
        self._expert_scales = weights.take_wide(f"{router}.per_expert_scale", mixture.experts, dummy_mean=1)
        gate_up, down = routed_matrices(weights, f"{prefix}.experts", hidden, mixture)
        self._routed, size = pack_experts(context, gate_up, down, GELU)
        self.reads = mlp.reads + Reads(self._router.weight.nbytes + size * mixture.count // mixture.experts)
        routed = mixture.count * (3 * down.shape[2] + 2 * hidden) + 4 * mixture.experts
        self.activations = max(mlp.activations, routed) + 3 * hidden

    def __call__(self, x: Tensor, residual: Tensor | None) -> Tensor:
        ops, mlp = self._ops, self._mlp
        dense = ops.rms_norm(mlp(ops.rms_norm(x, mlp.input_norm) if mlp.input_norm else x, None), self._after_mlp)
        chosen, shares = ops.route(ops.rms_norm(x, self._before_router), self._router)
        normed, shares = ops.rms_norm(x, self._before_experts), shares * self._expert_scales[chosen]
        routed = self._group.summed(ops.experts, normed, self._routed, chosen, shares)
        total = dense + ops.rms_norm(routed, self._after_experts)
        return total if residual is None else total + residual


@dataclass(frozen=True)
class ScaledLayer(Layer):
    factor: Tensor  # (1,): multiplies the stream that leaves the layer

    def __call__(self, stream: Residual, rotary: Rotation, batch: ForwardBatch, x: Tensor | None = None) -> None:
        super().__call__(stream, rotary, batch, x)
        stream.scale(self.factor)
