"""The trunk that every family shares: embedding, layers, final norm and output head."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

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
from specdec.state.images import ImageRows

_STREAM_COPIES = (
    6  # the embedding, the stream before and after a sublayer, its norm, the sublayer's output, and a spare
)


@dataclass(frozen=True)
class Trunk:
    """What differs between families' trunks."""

    layer: Callable[[Weights, str, Architecture, int], Layer]  # from its prefix and its number
    norm: str = "norm"


class Decoder:
    """A `Model` made of `Layer`s."""

    def __init__(self, weights: Weights, arch: Architecture, trunk: Trunk) -> None:
        context = weights.context
        self.arch, self._ops, self.group = arch, context.ops, context.group
        self.embedding = Embedding(weights, EMBEDDING, arch.vocabulary, arch.hidden)
        self.layers = [trunk.layer(weights, f"model.layers.{at}", arch, at) for at in range(arch.num_layers)]
        self.norm = weights.norm(f"model.{trunk.norm}", arch.hidden, arch.eps)
        tied = arch.tied and not weights.has(f"{HEAD}.weight")  # if both are stored they may differ, and both count
        self.head = OutputHead(weights, self.embedding if tied else HEAD, arch.vocabulary, arch.hidden)
        self.rotary = Rotary(context, arch)
        self.caches = Caches(layer.mixer for layer in self.layers)

    def __call__(self, tokens: Tensor, batch: ForwardBatch, taps: Sequence[int] = ()) -> tuple[Tensor, list[Tensor]]:
        x, rotary = self.embedding[tokens], self.rotary(batch)
        stream = Residual(self._ops, batch.with_images(ImageRows.embed, x))
        tapped = {}
        for at, layer in enumerate(self.layers):
            if at in taps:
                tapped[at] = stream.read()
            layer(stream, rotary, batch)
            if at + 1 < batch.image_levels:
                stream = Residual(self._ops, batch.with_images(partial(ImageRows.deepen, layer=at), stream.read()))
        x = tapped[len(self.layers)] = stream.read(self.norm)
        return x, [tapped[at] for at in taps]

    def logits(self, hidden: Tensor) -> Tensor:
        return self.head(hidden)

    def reads(self, logits: bool = True) -> Reads:
        return sum((layer.reads for layer in self.layers), self.head.reads if logits else Reads())

    def activations(self) -> int:
        return _STREAM_COPIES * self.arch.hidden + max(layer.activations for layer in self.layers)
