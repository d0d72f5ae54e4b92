"""A drafter's checkpoint: which kind it is, and its tensors. No code in it is ever run."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

from specdec.common import checks
from specdec.errors import SpecdecError
from specdec.models.architecture import Architecture
from specdec.models.checkpoint.files import Checkpoint
from specdec.models.checkpoint.formats import read_format
from specdec.models.checkpoint.tensors import Stored
from specdec.models.context import BuildContext
from specdec.models.matrices.rounding import DRAFTER_OPTION, QuantizationOption
from specdec.models.weights import Weights

_DEEPEST_HEAD = 8  # a deeper model is known from its config, so it can be refused before its weights download
_ARCHITECTURES = {
    "LlamaForCausalLMEagle3": "eagle3",
    "Eagle3LlamaForCausalLM": "eagle3",
    "Eagle3Qwen3ForCausalLM": "eagle3",
    "Eagle3Qwen2_5vlForCausalLM": "eagle3",
    "Eagle3Qwen3vlForCausalLM": "eagle3",
    "LlamaForCausalLMEagle": "eagle",
    "EagleLlamaForCausalLM": "eagle",
    "DFlashDraftModel": "dflash",
    "DFlash2DraftModel": "dflash",
    "MuseGlimmerAssistantModel": "dflash",
    "DSparkDraftModel": "dspark",
    "Qwen3DSparkModel": "dspark",
}
_SPECULATORS = {"eagle": "eagle", "eagle3": "eagle3", "dflash": "dflash", "dflash2": "dflash", "dspark": "dspark"}
_MARKS = ("eagle", "draft", "speculator", "medusa", "dflash", "dspark")  # in the name of some other head's class


class HeadSource:
    def __init__(self, checkpoint: Checkpoint, dummy: bool, quantization: str | None = None) -> None:
        self._format, self._dummy = read_format(checkpoint), dummy
        self._quantization = QuantizationOption(self._format, quantization, DRAFTER_OPTION)
        self.name, self.config = checkpoint.name, self._format.config
        self.speculators = "speculators_model_type" in self.config
        classes = self.config.get("architectures")
        self.architecture = str(classes[0] if isinstance(classes, list) and classes else classes or "")

    def recognise(self) -> str | None:
        """The method that the checkpoint is for, or None if it does not show."""
        if self.speculators:
            kind = self.config["speculators_model_type"]
            if not isinstance(kind, str) or kind not in _SPECULATORS:
                raise self._unknown_dialect("speculators_model_type", kind, ", ".join(_SPECULATORS))
            return _SPECULATORS[kind]
        if self.architecture in _ARCHITECTURES:
            method, nested = _ARCHITECTURES[self.architecture], self.section("dflash_config")
            return "dspark" if method == "dflash" and nested.get("projector_type") == "dspark" else method
        if any(mark in self.architecture.lower() for mark in _MARKS) or "dflash_config" in self.config:
            raise self._unknown_dialect("architecture", self.architecture, ", ".join(_ARCHITECTURES))
        if self.config.get("draft_vocab_size"):
            return _method_of(self.tensors or {}) or "eagle3"
        depth = self.config.get("num_hidden_layers")
        return "draft_model" if isinstance(depth, int) and depth > _DEEPEST_HEAD else _method_of(self.tensors or {})

    def section(self, key: str) -> dict[str, Any]:
        """A mapping within the config, which is empty if it is not there."""
        return checks.mapping(f"{key} of {self.name}", self.config.get(key) or {})

    def has_file(self, name: str) -> bool:
        return self._format.checkpoint.has_file(name)

    @cached_property
    def tensors(self) -> Mapping[str, Stored] | None:
        """None where the weights are random."""
        return None if self._dummy else self._format.tensors()

    def weights(self, context: BuildContext, arch: Architecture) -> Weights:
        return Weights(self.name, self.tensors, context, arch.init_std, 0, self._quantization.rounding(self.tensors))

    def _unknown_dialect(self, key: str, value: object, known: str) -> SpecdecError:
        return SpecdecError(f"The drafter {self.name} is of an unknown dialect: {key} {value!r:.80}. Known: {known}.")


def _method_of(tensors: Mapping[str, Stored]) -> str | None:
    """Each kind has several marks, so that a head which lacks one tensor is refused for that."""
    if "model.layers.0.self_attn.q_proj.weight" in tensors:
        return "draft_model"
    if "layers.0.hidden_norm.weight" in tensors or any(name.startswith("midlayer.") for name in tensors):
        return "eagle3"
    queries, norm = (
        tensors.get(f"layers.0.{name}.weight") for name in ("self_attn.q_proj", "post_attention_layernorm")
    )
    if queries and norm and queries.shape[1:] == tuple(2 * size for size in norm.shape):
        return "eagle3"
    return "eagle" if "fc.weight" in tensors or (queries and "norm.weight" not in tensors) else None
