"""A head's parameters, in coordinates where they train well."""

from dataclasses import dataclass

import torch
from torch import Tensor

from specdec.models.context import BuildContext
from specdec.models.names import EMBEDDING, HEAD
from specdec.models.source import ModelSource
from specdec.train.head import HeadShape


@dataclass(frozen=True)
class TargetTables:
    """The target's embedding and output rows, each (vocabulary, hidden). They are never trained."""

    embedding: Tensor
    head: Tensor

    @classmethod
    def read(cls, source: ModelSource, context: BuildContext) -> "TargetTables":
        weights, size = source.weights(context), (source.arch.vocabulary, source.arch.hidden)
        embedding = weights.take(f"{EMBEDDING}.weight", *size)
        tied = source.arch.tied and not weights.has(f"{HEAD}.weight")
        return cls(embedding, embedding if tied else weights.take(f"{HEAD}.weight", *size))


@dataclass(frozen=True)
class Student:
    """A target's states and embeddings are far from isotropic, which stalls Adam. So the matrices that read them are
    trained on whitened inputs, and the fixed whitening is multiplied in to give an ordinary head.
    """

    shape: HeadShape
    parameters: dict[str, Tensor]
    # `taps` (taps, hidden, hidden) and `embedding` (hidden, hidden) whiten a row vector from the right.
    # `lm_head` is (the target's rows - `head_mean`) @ `head`, over the target ids in `vocabulary`.
    # `counts` is how often each of those occurs in the data.
    fixed: dict[str, Tensor]

    def weights(self) -> dict[str, Tensor]:
        """All but `lm_head`, as `Chains` takes them."""
        weights, hidden = dict(self.parameters), self.shape.hidden
        per_tap = zip(weights["fc"].split(hidden, 1), self.fixed["taps"], strict=True)
        weights["fc"] = torch.cat([part @ whitening.T for part, whitening in per_tap], 1)
        for name in ("q_proj", "k_proj", "v_proj"):
            embedded, stream = weights[name].split(hidden, 1)
            weights[name] = torch.cat([embedded @ self.fixed["embedding"].T, stream], 1)
        return weights | {"input_layernorm": torch.ones_like(weights["norm"])}

    def lm_head(self, tables: TargetTables) -> Tensor:
        return (tables.head[self.fixed["vocabulary"]].float() - self.fixed["head_mean"]) @ self.fixed["head"]
