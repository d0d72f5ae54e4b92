"""From `speculative_config` to a drafter's spec."""

from dataclasses import replace

from specdec.config import SpeculativeConfig
from specdec.drafters import draft_model, eagle, mtp, ngram
from specdec.drafters.base import DrafterSpec
from specdec.drafters.eagle.source import HeadSource
from specdec.errors import SpecdecError
from specdec.models.checkpoint.files import Checkpoint
from specdec.models.source import ModelSource

_METHODS_OF_KEY = {
    "prompt_lookup_min": ("ngram",),
    "prompt_lookup_max": ("ngram",),
    "rope_theta": ("eagle", "eagle3"),
    "norm_output": ("eagle3",),
    "feature_layers": ("eagle3",),
}


def select_drafter(config: SpeculativeConfig | None, target: ModelSource) -> DrafterSpec:
    if config is None or (config == SpeculativeConfig() and not mtp.has_head(target)):
        return DrafterSpec()
    spec = _spec(config, target)
    depth = config.num_speculative_tokens
    if not isinstance(depth, int):
        return replace(spec, adaptive=True)
    return replace(spec, depth=depth) if depth else DrafterSpec()


def _spec(config: SpeculativeConfig, target: ModelSource) -> DrafterSpec:
    if config.model in ("ngram", "[ngram]") and config.method in (None, "ngram"):  # as vLLM also spells it
        config = replace(config, method="ngram", model=None)
    if config.method == "ngram":
        if config.model:
            raise SpecdecError("speculative_config: the ngram method takes no model.")
        _check_keys(config, "ngram")
        return ngram.drafter_spec(config)
    other = None if config.model == target.checkpoint.name else config.model
    if config.method == "mtp" or (not config.method and not other and mtp.has_head(target)):
        _check_keys(config, "mtp")
        return mtp.drafter_spec(target, other)
    if not config.model:
        raise SpecdecError("speculative_config needs a drafter's `model`, or `method: ngram`.")
    checkpoint = Checkpoint(config.model)
    head = HeadSource(checkpoint, target.dummy)
    found = head.recognise()
    if found and config.method not in (None, found):
        raise SpecdecError(
            f"speculative_config: method is {config.method}, but {checkpoint.name} is a checkpoint for {found}. "
            f"Set method to {found}, or leave it out."
        )
    method = found or config.method or "draft_model"
    _check_keys(config, method)
    if method == "draft_model":
        return draft_model.drafter_spec(ModelSource(checkpoint, target.dummy), target)
    return eagle.drafter_spec(method, head, target.arch, config)


def _check_keys(config: SpeculativeConfig, method: str) -> None:
    for key, methods in _METHODS_OF_KEY.items():
        if getattr(config, key) is not None and method not in methods:
            raise SpecdecError(f"speculative_config: {key} is for the {' or '.join(methods)} method, not for {method}.")
