"""The trunk that every family shares: embedding, layers, final norm and output head."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor

from specdec.models.architecture import Architecture
from specdec.models.caches import Caches
from specdec.models.layers.layer import Layer
from specdec.models.layers.residual import Residual
from specdec.models.layers.rotary import Rotary
from specdec.models.layers.vocabulary import Embedding, OutputHead
from specdec.models.names import EMBEDDING, HEAD
from specdec.models.reads import Reads
from specdec.models.weights import Weights
from specdec.state.batch import ForwardBatch


@dataclass(frozen=True)
class Trunk:
    """What differs between families' trunks."""

    layer: Callable[[Weights, str, Architecture, int], Layer]  # from its prefix and its number
    norm: str = "norm"


class Decoder:
    """A `Model` made of `Layer`s."""

    def __init__(self, weights: Weights, arch: Architecture, trunk: Trunk) -> None:
        context = weights.context
        self.arch, self._ops, self.group, self._wide = arch, context.ops, context.group, context.wide
        self.embedding = Embedding(weights, EMBEDDING, arch.vocabulary, arch.hidden)
        self.layers = [trunk.layer(weights, f"model.layers.{at}", arch, at) for at in range(arch.num_layers)]
        self.norm = weights.norm(f"model.{trunk.norm}", arch.hidden, arch.eps)
        tied = arch.tied and not weights.has(f"{HEAD}.weight")  # if both are stored they may differ, and both count
        self.head = OutputHead(weights, self.embedding if tied else HEAD, arch.vocabulary, arch.hidden)
        self.rotary = Rotary(context, arch)
        self.caches = Caches(layer.mixer for layer in self.layers)

    def __call__(self, tokens: Tensor, batch: ForwardBatch, taps: Sequence[int] = ()) -> tuple[Tensor, list[Tensor]]:
        x, rotary = self.embedding[tokens.flatten()], self.rotary(batch)
        stream = Residual(self._ops, batch.images.embed(x) if batch.images else x)
        tapped = {}
        for at, layer in enumerate(self.layers):
            if at in taps:
                tapped[at] = stream.read()
            layer(stream, rotary, batch)
            if batch.images:
                stream = Residual(self._ops, batch.images.deepen(stream.read(), at))
        x = tapped[len(self.layers)] = stream.read(self.norm)
        return x, [tapped[at] for at in taps]

    def logits(self, hidden: Tensor) -> Tensor:
        return self.head(hidden)

    def reads(self, logits: bool = True) -> Reads:
        return sum((layer.reads for layer in self.layers), self.head.reads if logits else Reads())

    def activation_bytes(self) -> int:
        arch = self.arch
        return (12 * arch.hidden + 4 * arch.intermediate + 4 * arch.heads * arch.head_size) * self._wide.itemsize
