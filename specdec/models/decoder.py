"""The trunk that every family shares: embedding, layers, final norm and output head."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor

from specdec.models.architecture import Architecture
from specdec.models.layers.layer import Layer
from specdec.models.layers.rotary import Rotary
from specdec.models.layers.vocabulary import Embedding, OutputHead
from specdec.models.reads import Reads
from specdec.models.weights import Weights
from specdec.state.batch import Span

_NESTED = "model.language_model"  # a vision model's trunk, and often that of a text model cut from one


@dataclass(frozen=True)
class Trunk:
    """What differs between families' trunks."""

    layer: Callable[[Weights, str, Architecture, int], Layer]  # from its prefix and its number
    norm: str = "norm"


class Decoder:
    def __init__(self, weights: Weights, shape: Architecture, trunk: Trunk) -> None:
        site, prefix = weights.site, _NESTED if weights.has(f"{_NESTED}.embed_tokens.weight") else "model"
        self.shape, self._ops, self.group = shape, site.ops, site.group
        self.embedding = Embedding(weights, f"{prefix}.embed_tokens", shape.vocabulary, shape.hidden)
        self.layers = [trunk.layer(weights, f"{prefix}.layers.{at}", shape, at) for at in range(len(shape.windows))]
        self.norm = weights.norm(f"{prefix}.{trunk.norm}", shape.hidden, shape.eps)
        tied = shape.tied and not weights.has("lm_head.weight")
        self.head = OutputHead(weights, self.embedding if tied else "lm_head", shape.vocabulary, shape.hidden)
        self.rotary = Rotary(site, shape)

    def __call__(self, tokens: Tensor, span: Span, taps: Sequence[int] = ()) -> tuple[Tensor, list[Tensor]]:
        """(requests, width) tokens -> the final, normed hidden state of each, and the stream at each of `taps`.

        Tap j is the residual stream entering layer j. The tap numbered like the layer count is the final state.
        """
        x, rotary = self.embedding[tokens.flatten()], self.rotary(span)
        x = span.images.embed(x) if span.images else x
        tapped = {}
        for at, layer in enumerate(self.layers):
            if at in taps:
                tapped[at] = x
            x = layer(x, rotary, span)
            x = span.images.deepen(x, at) if span.images else x
        x = tapped[len(self.layers)] = self._ops.rms_norm(x, self.norm)
        return x, [tapped[at] for at in taps]

    def logits(self, hidden: Tensor) -> Tensor:
        return self.head(hidden)

    def reads(self) -> Reads:
        """What one pass and its logits must read."""
        return sum((layer.reads for layer in self.layers), self.head.reads)
