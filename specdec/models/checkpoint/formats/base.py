"""What the rest of the engine knows of how a checkpoint stores its weights."""

from typing import Any

from specdec.errors import SpecdecError
from specdec.models.checkpoint.codes import Scheme
from specdec.models.checkpoint.files import Checkpoint
from specdec.models.checkpoint.tensors import Stored, stored_tensors


class Format:
    """A checkpoint that is not quantized. A subclass refuses, when it is made, whatever its config rules out."""

    names: tuple[str, ...] = ()  # the values of the option `quantization` that agree with it; the first is for messages

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint

    @property
    def config(self) -> dict[str, Any]:
        """That of the same model, not quantized."""
        return self.checkpoint.config

    def tensors(self) -> dict[str, Stored]:
        """Checked from the headers alone, with a quantized module's codes and scales as one `<module>.weight`.

        Scales of activations are left out. Those of a cache are `<layer>.self_attn.k_scale` and `v_scale`.
        """
        tensors = stored_tensors(self.checkpoint)
        if packed := next((name for name in tensors if name.endswith((".qweight", ".weight_packed"))), None):
            raise SpecdecError(
                f"{self.checkpoint.name} holds quantized weights, such as {packed!r:.200}, but its config.json has no "
                "quantization_config to say how to read them."
            )
        return tensors

    def dummy_scheme(self, module: str) -> Scheme | None:
        """What the config says of a projection, for random weights."""
        return None
