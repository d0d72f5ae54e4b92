"""Where a family keeps the multi-token prediction head that is trained with its models."""

from collections.abc import Callable
from dataclasses import dataclass

from specdec.models.layers.layer import Layer
from specdec.models.weights import Weights


@dataclass(frozen=True, kw_only=True)
class MtpLayout:
    """Names are of modules, without `.weight`."""

    prefix: str  # of all the head's tensors
    spare: tuple[str, ...] = ()  # prefixes of a head's later layers: the first serves every draft step
    embedding_norm: str
    hidden_norm: str
    projection: str
    final_norm: str
    embedding: str  # this and `output` are the target's unless the checkpoint has them
    output: str
    layer: Callable[[Weights], Layer]
    refusal: str | None = None  # why the head cannot be used, though the model can

    def holds(self, name: str) -> bool:
        return name.startswith(self.prefix) and not name.startswith(self.spare)
