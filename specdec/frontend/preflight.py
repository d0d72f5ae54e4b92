"""What a model's small files alone can tell, so that a mistake shows before any weight is read."""

from collections.abc import Mapping
from typing import Any

from specdec.config import EngineConfig
from specdec.frontend.inputs import InputProcessor, Prompt
from specdec.models.source import ModelSource
from specdec.sampling import SamplingParams


class Preflight:
    def __init__(self, options: Mapping[str, Any]) -> None:
        """`options` are `LLM`'s."""
        self.config = EngineConfig.parse("config", options)
        self.source = ModelSource.open(self.config)
        self.options = {**options, "revision": self.source.checkpoint.commit}  # for an `LLM` of the same files
        self._inputs = InputProcessor(self.source, self.config.max_model_len or self.source.arch.max_positions)

    def encode(self, prompt: Prompt) -> list[int]:
        return self._inputs.encode(prompt).tokens

    def sampling_params(self, overrides: Mapping[str, Any]) -> SamplingParams:
        """The checkpoint's generation defaults under `overrides`, checked against its vocabulary and tokenizer."""
        params = self._inputs.default_params(overrides)
        self._inputs.requests([0], params)
        return params
