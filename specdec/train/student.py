"""A head in training: all that the rest of the trainer asks of a method."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, ClassVar, Self

from torch import Tensor

from specdec.models.architecture import Architecture
from specdec.models.context import BuildContext
from specdec.models.names import EMBEDDING, HEAD
from specdec.models.source import ModelSource
from specdec.train.batch import Batch
from specdec.train.chains import Chains, Weights
from specdec.train.shapes import Shape

Batches = Callable[[], Iterable[Batch]]  # gives the same sample of the data each time
LOOKUPS = ("embed_tokens", "markov_head.markov_w1")  # the weights that have a row for each target token


@dataclass(frozen=True)
class TargetTables:
    """The target's embedding and output rows, each (vocabulary, hidden). They are never trained."""

    embedding: Tensor
    head: Tensor
    logit_cap: float | None = None

    @classmethod
    def read(cls, source: ModelSource, context: BuildContext) -> "TargetTables":
        weights, size = source.weights(context), (source.arch.vocabulary, source.arch.hidden)
        embedding = weights.take(f"{EMBEDDING}.weight", *size)
        tied = source.arch.tied and not weights.has(f"{HEAD}.weight")
        return cls(embedding, embedding if tied else weights.take(f"{HEAD}.weight", *size), source.arch.logit_cap)

    def logits(self, states: Tensor, ids: Tensor) -> Tensor:
        """The target's own for the tokens `ids`, from its final states."""
        logits, cap = (states @ self.head[ids].float().T).float(), self.logit_cap
        return (logits / cap).tanh() * cap if cap else logits


class Student(ABC):
    """A target's states and embeddings are far from isotropic, which stalls Adam. So `parameters` are in whitened
    coordinates, and what is `fixed` is multiplied in to give an ordinary head.

    Every method has these in `fixed`: `vocabulary`, the target ids that it can draft; `counts`, how often each is in
    the data; `taps` (taps, hidden, hidden), which whiten each tap from the right; and `head_mean` and `head`, which
    make `output_rows` of the target's.
    """

    method: ClassVar[str]
    chains: ClassVar[type[Chains]]

    def __init__(
        self, shape: Shape, tables: TargetTables, parameters: dict[str, Tensor], fixed: dict[str, Tensor]
    ) -> None:
        self.shape, self.tables = shape, tables
        self.parameters, self.fixed = (
            {name: tensor.to(tables.head.device).contiguous() for name, tensor in group.items()}
            for group in (parameters, fixed)
        )
        centred = tables.head[self.fixed["vocabulary"]].float() - self.fixed["head_mean"]
        self.output_rows = centred @ self.fixed["head"]

    @staticmethod
    @abstractmethod
    def shape_for(target: Architecture, tokens: int) -> Shape:
        """With `tokens` of stored answers to learn from."""

    @classmethod
    @abstractmethod
    def initial(cls, shape: Shape, tables: TargetTables, counts: Tensor, batches: Batches) -> Self:
        """`counts` has an entry for each target token."""

    @abstractmethod
    def weights(self, tokens: Tensor, outputs: Tensor) -> Weights:
        """For training: what `chains` takes for a batch of `tokens`, to give logits at `vocabulary[outputs]`."""

    @abstractmethod
    def whole_weights(self) -> Weights:
        """The head as the engine runs it, with `LOOKUPS` and `lm_head` whole."""

    @abstractmethod
    def stored_name(self, name: str) -> str | None:
        """What the file calls one of `whole_weights`, or None if it is left out."""

    @abstractmethod
    def config(self, layer: dict[str, Any]) -> dict[str, Any]:
        """The method's own keys of config.json. `layer` has the sizes for `transformer_layer_config`."""
