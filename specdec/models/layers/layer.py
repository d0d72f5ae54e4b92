"""A decoder layer: something that mixes tokens, then an MLP, each added to the residual stream."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from torch import Tensor

import hal
from specdec.models.architecture import Architecture
from specdec.models.caches import LayerCache
from specdec.models.layers.residual import Residual, Sublayer
from specdec.models.layers.rotary import Rotation
from specdec.models.reads import Reads
from specdec.models.weights import Weights
from specdec.state.batch import ForwardBatch


class Mixer(Sublayer, LayerCache, ABC):
    """Attention or a recurrence, with its input norm."""

    @abstractmethod
    def __call__(self, x: Tensor, rotary: Rotation, batch: ForwardBatch, residual: Tensor | None) -> Tensor:
        """`residual` plus what the mixer makes of `x`."""

    def write_cache(self, x: Tensor, rotary: Rotation, batch: ForwardBatch) -> object:
        """Update the cache as a call would, skipping what can be skipped when the output is not needed."""
        return self(x, rotary, batch, None)

    def _take_norm(self, weights: Weights, prefix: str, arch: Architecture) -> hal.Norm | None:
        """The input norm of the layer at `prefix`, if the first projection is to hold it."""
        return self._place_norm(weights.context, weights.norm(f"{prefix}.input_layernorm", arch.hidden, arch.eps))


class Mlp(Sublayer):
    def __init__(
        self,
        weights: Weights,
        prefix: str,
        hidden: int,
        inner: int,
        norm: hal.Norm | None,
        bias: bool = False,
        activation: hal.Activation | None = None,
        gated: bool = True,
    ) -> None:
        """`activation` is SiLU unless given."""
        self._group, own = weights.context.group, weights.inner_share(f"{prefix}.down_proj.weight", inner)
        parts = {f"{prefix}.{part}_proj": own for part in (("gate", "up") if gated else ("up",))}
        held = self._place_norm(weights.context, norm) if norm else None
        self._gate_up = weights.linear(parts, hidden, bias=bias, norm=held, gated=gated, activation=activation)
        self._down = weights.linear({f"{prefix}.down_proj": hidden}, own, bias=bias)
        self.reads, self.activations = self._gate_up.reads + self._down.reads, 4 * len(own)

    def __call__(self, x: Tensor, residual: Tensor | None) -> Tensor:
        return self._group.summed(self._down, self._gate_up(x), onto=residual)


@dataclass(frozen=True)
class Layer:
    mixer: Mixer
    mlp: Sublayer

    @property
    def reads(self) -> Reads:
        return self.mixer.reads + self.mlp.reads

    @property
    def activations(self) -> int:
        return max(self.mixer.activations, self.mlp.activations)

    def __call__(self, stream: Residual, rotary: Rotation, batch: ForwardBatch, x: Tensor | None = None) -> None:
        """`x` is the input of a mixer that has no norm and does not read the stream."""
        stream.add(self.mixer, rotary, batch, x=x)
        stream.add(self.mlp)

    def write_cache(self, stream: Residual, rotary: Rotation, batch: ForwardBatch, x: Tensor | None = None) -> None:
        """Only what a call does to the cache."""
        self.mixer.write_cache(stream.read(self.mixer.input_norm) if x is None else x, rotary, batch)
