"""The trunk that every family shares: embedding, layers, final norm and output head."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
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
    archs: Sequence[Architecture] = ()  # each layer's, if heads or RoPE vary. Layers that are alike share one.


class Decoder:
    """A `Model` made of `Layer`s."""

    def __init__(self, weights: Weights, arch: Architecture, trunk: Trunk) -> None:
        context = weights.context
        self.arch, self._ops, self.group = arch, context.ops, context.group
        self.embedding = Embedding(weights, EMBEDDING, arch.vocabulary, arch.hidden)
        # transformers rounds it to the model's dtype, as training did.
        self._embedding_scale = float(torch.tensor(arch.embedding_scale, dtype=context.dtype, device="cpu"))
        archs = trunk.archs or [arch] * arch.num_layers
        self.layers = [trunk.layer(weights, f"model.layers.{at}", own, at) for at, own in enumerate(archs)]
        self.norm = weights.norm(f"model.{trunk.norm}", arch.hidden, arch.eps)
        tied = arch.tied and not weights.has(f"{HEAD}.weight")  # if both are stored they may differ, and both count
        self.head = OutputHead(weights, self.embedding if tied else HEAD, arch.vocabulary, arch.hidden)
        rotaries = {key: Rotary(context, own) for key, own in {id(own): own for own in archs}.items()}
        self._rotaries = [rotaries[id(own)] for own in archs]
        self.rotary = self._rotaries[0]
        self.caches = Caches(layer.mixer for layer in self.layers)

    def __call__(self, tokens: Tensor, batch: ForwardBatch, taps: Sequence[int] = ()) -> tuple[Tensor, list[Tensor]]:
        x = self.embedding[tokens]
        x = x if self._embedding_scale == 1 else x * self._embedding_scale
        rotations = {rotary: rotary(batch) for rotary in dict.fromkeys(self._rotaries)}
        stream = Residual(self._ops, batch.with_images(ImageRows.embed, x))
        tapped = {}
        for at, layer in enumerate(self.layers):
            if at in taps:
                tapped[at] = stream.read()
            layer(stream, rotations[self._rotaries[at]], batch)
            if at + 1 < batch.image_levels:
                stream = Residual(self._ops, batch.with_images(partial(ImageRows.deepen, layer=at), stream.read()))
        x = tapped[len(self.layers)] = stream.read(self.norm)
        return x, [tapped[at] for at in taps]

    def logits(self, hidden: Tensor) -> Tensor:
        logits, cap = self.head(hidden), self.arch.logit_cap
        return (logits / cap).tanh_().mul_(cap) if cap else logits

    def reads(self, logits: bool = True) -> Reads:
        return sum((layer.reads for layer in self.layers), self.head.reads if logits else Reads())

    def activations(self) -> int:
        return _STREAM_COPIES * self.arch.hidden + max(layer.activations for layer in self.layers)
