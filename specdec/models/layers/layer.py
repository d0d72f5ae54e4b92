"""A decoder layer: something that mixes tokens, then an MLP, each added to the residual stream."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

import hal
from specdec.models.caches import CacheSpec
from specdec.models.reads import Reads
from specdec.models.weights import Weights
from specdec.state.batch import ForwardBatch


class Mixer(ABC):
    """Attention or a recurrence, with its input norm. It is also the layer's `LayerCache`."""

    reads: Reads
    cache_spec: CacheSpec
    states: Sequence[Tensor] = ()
    pages: Sequence[Tensor] = ()

    @abstractmethod
    def allocate(self, blocks: int, block_size: int, slots: int) -> None: ...

    @abstractmethod
    def __call__(self, x: Tensor, rotary: Tensor, batch: ForwardBatch, residual: Tensor) -> Tensor:
        """`residual` plus what the mixer makes of `x`."""

    def write_cache(self, x: Tensor, rotary: Tensor, batch: ForwardBatch) -> object:
        """Update the cache as a call would, skipping what can be skipped when the output is not needed."""
        return self(x, rotary, batch, x)


class FeedForward(Protocol):
    reads: Reads

    def __call__(self, x: Tensor) -> Tensor:
        """`x` plus what the MLP makes of its norm."""


class Mlp:
    def __init__(
        self, weights: Weights, prefix: str, hidden: int, inner: int, norm: hal.Norm, bias: bool = False
    ) -> None:
        self._ops, self._group = weights.context.ops, weights.context.group
        own = self._group.channels(inner)
        parts = {f"{prefix}.gate_proj": own, f"{prefix}.up_proj": own}
        self._gate_up = weights.linear(parts, hidden, bias=bias, norm=norm, gated=True)
        self._down = weights.linear({f"{prefix}.down_proj": hidden}, own, bias=bias)
        self.reads = Reads(3 * hidden * len(own))

    def __call__(self, x: Tensor) -> Tensor:
        return self._group.summed(self._ops.linear, self._ops.linear(x, self._gate_up), self._down, onto=x)


@dataclass(frozen=True)
class Layer:
    mixer: Mixer
    mlp: FeedForward

    @property
    def reads(self) -> Reads:
        return self.mixer.reads + self.mlp.reads

    def __call__(self, x: Tensor, rotary: Tensor, batch: ForwardBatch, residual: Tensor | None = None) -> Tensor:
        """`residual` is the stream, where that is not `x` itself."""
        return self.mlp(self.mixer(x, rotary, batch, x if residual is None else residual))
