"""All that the worker and the drafters ask of a model. `Decoder` is one way to offer it."""

from collections.abc import Sequence
from typing import Protocol

from torch import Tensor

from specdec.models.architecture import Architecture
from specdec.models.caches import Caches
from specdec.models.layers.rotary import Rotary
from specdec.models.layers.vocabulary import Embedding, OutputHead
from specdec.models.reads import Reads
from specdec.models.sharding import Group
from specdec.state.batch import ForwardBatch


class Model(Protocol):
    """Its passes run inside graphs: no host read, and no Python value that varies."""

    arch: Architecture
    group: Group
    caches: Caches
    # EAGLE and MTP heads borrow these.
    embedding: Embedding
    head: OutputHead
    rotary: Rotary

    def __call__(self, tokens: Tensor, batch: ForwardBatch, taps: Sequence[int] = ()) -> tuple[Tensor, list[Tensor]]:
        """(tokens,) -> the final, normed hidden state of each, and the stream at each of `taps`.

        Tap j is the residual stream entering layer j. Tap `arch.num_layers` is the final state.
        """

    def logits(self, hidden: Tensor) -> Tensor:
        """(tokens, hidden) -> (tokens, vocabulary), on every rank."""

    def reads(self, logits: bool = True) -> Reads:
        """What one pass must read, with its logits or without."""

    def activations(self) -> int:
        """A bound on the values that a pass holds at once for each token, without the logits and the taps."""
