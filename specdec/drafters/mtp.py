"""Drafting with the multi-token prediction head inside a checkpoint."""

import torch
from torch import Tensor

from specdec.drafters.base import DrafterSpec
from specdec.drafters.chain import Chain, Head
from specdec.drafters.choice import Choice
from specdec.errors import SpecdecError
from specdec.models.checkpoint.files import Checkpoint
from specdec.models.families.mtp import MtpLayout
from specdec.models.layers.vocabulary import Embedding, OutputHead
from specdec.models.names import standard_name
from specdec.models.protocol import Model
from specdec.models.reads import Reads
from specdec.models.source import ModelSource
from specdec.models.weights import Weights

DEFAULT_DEPTH = 3


class Mtp(Head):
    """One more of the target's layers, between its final hidden state and its logits."""

    sees_images = True

    def __init__(self, weights: Weights, layout: MtpLayout, target: Model) -> None:
        vocabulary, hidden = target.arch.vocabulary, target.arch.hidden
        self._ops, self.rotary, self.taps = weights.context.ops, target.rotary, (target.arch.num_layers,)
        self._embedding_norm, self._hidden_norm, self._norm = (
            weights.norm(name, hidden, target.arch.eps)
            for name in (layout.embedding_norm, layout.hidden_norm, layout.final_norm)
        )
        self._projection = weights.linear({layout.projection: hidden}, 2 * hidden)
        self.layers = [layout.layer(weights)]
        self.embedding, self._head = target.embedding, target.head
        if weights.has(f"{layout.embedding}.weight"):
            self.embedding = Embedding(weights, layout.embedding, vocabulary, hidden)
        if weights.has(f"{layout.output}.weight"):
            self._head = OutputHead(weights, layout.output, vocabulary, hidden)
        self._reads = self._projection.reads + self._head.reads
        weights.finish()

    def merge(self, features: list[Tensor]) -> Tensor:
        return features[0]

    def enter(self, embedded: Tensor, hidden: Tensor) -> tuple[Tensor, Tensor | None]:
        ops = self._ops
        both = torch.cat([ops.rms_norm(embedded, self._embedding_norm), ops.rms_norm(hidden, self._hidden_norm)], 1)
        return self._projection(both), None

    def predict(self, state: Tensor) -> tuple[Tensor, Tensor]:
        hidden = self._ops.rms_norm(state, self._norm)
        return self._head(hidden), hidden

    def reads(self, depth: int) -> Reads:
        return super().reads(depth) + self._reads * depth


def has_head(source: ModelSource) -> bool:
    layout = source.family.mtp
    return layout is not None and not layout.refusal and (source.dummy or bool(source.tensors(layout.holds)))


def drafter_spec(choice: Choice) -> DrafterSpec:
    """The drafter's `model`, if any, is another checkpoint of the target's architecture to take the head from."""
    target, model = choice.target, choice.other_model
    if (layout := target.family.mtp) is None:
        where = " on transformers' code" * bool(target.family.why_general)
        raise SpecdecError(
            f"speculative_config: method is mtp, but the architecture of {target.checkpoint.name} has no MTP head"
            f"{where}. Use `method: ngram`, or give a drafter's `model`."
        )
    if layout.refusal:
        raise SpecdecError(f"The MTP head of {target.checkpoint.name} is not supported: {layout.refusal}.")
    checkpoint = target.checkpoint
    if model:
        checkpoint = Checkpoint(model, choice.config.revision, lambda name: layout.holds(standard_name(name)))
    source = choice.source(checkpoint)
    if not has_head(source):
        raise SpecdecError(
            f"speculative_config: method is mtp, but {source.checkpoint.name} has no MTP head: it lacks the tensors "
            f"{layout.prefix}*, which transformers drops when it saves a model. Set speculative_config.model to the "
            "original checkpoint, or use another method."
        )
    return DrafterSpec(
        "mtp", DEFAULT_DEPTH, lambda context, model: Chain(Mtp(source.weights(context, layout.holds), layout, model))
    )
