"""What all block drafters share: the context that they keep, and one pass over a block."""

import torch
from torch import Tensor
from torch.nn import functional

from specdec.drafters.block.layers import sublayers
from specdec.drafters.block.wiring import BlockWiring
from specdec.models.layers.layer import Layer
from specdec.models.layers.residual import Residual
from specdec.models.layers.rotary import Rotary
from specdec.models.layers.vocabulary import Embedding, OutputHead
from specdec.models.protocol import Model
from specdec.models.reads import Reads
from specdec.models.weights import Weights
from specdec.state.batch import ForwardBatch
from specdec.state.running import RunningBatch

_STREAM_COPIES = 7  # a model's, and the context


class Backbone:
    """The block is the *anchor*, which is the token that the target has not read yet, and then mask tokens."""

    def __init__(self, weights: Weights, wiring: BlockWiring, target: Model) -> None:
        context, arch, dialect = weights.context, wiring.arch, wiring.dialect
        self._ops, self._wiring, self._rotary = context.ops, wiring, Rotary(context, arch)
        self._embedding, self._head = target.embedding, target.head
        if weights.has("embed_tokens.weight", dummy=dialect.own_tables):
            self._embedding = Embedding(weights, "embed_tokens", arch.vocabulary, arch.hidden)
        self.columns = arch.vocabulary if wiring.vocabulary is None else len(wiring.vocabulary)
        if wiring.vocabulary is not None or weights.has("lm_head.weight", dummy=dialect.own_tables):
            self._head = OutputHead(weights, "lm_head", self.columns, arch.hidden)
        self._fc = weights.linear({dialect.fc: arch.hidden}, len(wiring.taps) * arch.hidden)
        self._context_norm, self._norm = (
            weights.norm(name, arch.hidden, arch.eps) for name in (dialect.context_norm, "norm")
        )
        halves = [sublayers(weights, wiring, at) for at in range(arch.num_layers)]
        self.layers = [Layer(*pair) for pair in halves]
        self.context_reads = sum((attention.context_reads for attention, _ in halves), self._fc.reads)
        self.block_reads = sum((layer.reads for layer in self.layers), Reads()) + self._head.reads
        self.activations = _STREAM_COPIES * arch.hidden + max(layer.activations for layer in self.layers)

    def write_context(self, batch: ForwardBatch, features: list[Tensor]) -> None:
        """Every layer makes its keys and values from the same mix of the target's hidden states."""
        joined = features[0].contiguous() if len(features) == 1 else torch.cat(features, 1)
        mixed, rotary = self._ops.rms_norm(self._fc(joined), self._context_norm), self._rotary(batch)
        for layer in self.layers:
            layer.mixer.write_cache(mixed, rotary, batch)

    def __call__(self, anchors: Tensor, running: RunningBatch, depth: int) -> Tensor:
        """(requests, 1) -> the final states that give the first `depth` drafts, (requests, depth, hidden).

        Rows see each other, so the whole block runs whatever the depth. Its entries in the cache are overwritten later.
        """
        wiring = self._wiring
        x = self._embedding[functional.pad(anchors, (0, wiring.rows - 1), value=wiring.mask_token).flatten()]
        stream = Residual(self._ops, x if wiring.embedding_scale == 1 else x * wiring.embedding_scale)
        batch = running.rectangle(0, wiring.rows)
        rotary = self._rotary(batch)
        for layer in self.layers:
            layer(stream, rotary, batch)
        return stream.read(self._norm).view(len(anchors), wiring.rows, -1).narrow(1, wiring.first_row, depth)

    def logits(self, states: Tensor) -> Tensor:
        """(a, b, hidden) -> (a, b, columns)."""
        scale, cap = self._wiring.logit_scale, self._wiring.logit_cap
        logits = self._head(states.flatten(0, 1).contiguous()).unflatten(0, states.shape[:2])
        if cap:
            return (logits * (scale / cap)).tanh_().mul_(cap)
        return logits if scale == 1 else logits * scale
