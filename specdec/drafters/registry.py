"""From `speculative_config` to a drafter's blueprint."""

from dataclasses import replace

from specdec.config import SpeculativeConfig
from specdec.drafters import draft_model, eagle, mtp, ngram
from specdec.drafters.base import Blueprint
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


def select_drafter(config: SpeculativeConfig | None, target: ModelSource) -> Blueprint:
    if config is None or (config == SpeculativeConfig() and not mtp.has_head(target)):
        return Blueprint()
    blueprint = _blueprint(config, target)
    count = config.num_speculative_tokens
    if not isinstance(count, int):
        return replace(blueprint, adaptive=True)
    return replace(blueprint, draft_tokens=count) if count else Blueprint()


def _blueprint(config: SpeculativeConfig, target: ModelSource) -> Blueprint:
    if config.model in ("ngram", "[ngram]") and config.method in (None, "ngram"):  # as vLLM also spells it
        config = replace(config, method="ngram", model=None)
    if config.method == "ngram":
        if config.model:
            raise SpecdecError("speculative_config: the ngram method takes no model.")
        _check_keys(config, "ngram")
        return ngram.blueprint(config)
    other = None if config.model == target.checkpoint.name else config.model
    if config.method == "mtp" or (not config.method and not other and mtp.has_head(target)):
        _check_keys(config, "mtp")
        return mtp.blueprint(target, other)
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
        return draft_model.blueprint(ModelSource(checkpoint, target.dummy), target)
    return eagle.blueprint(method, head, target.shape, config)


def _check_keys(config: SpeculativeConfig, method: str) -> None:
    for key, methods in _METHODS_OF_KEY.items():
        if getattr(config, key) is not None and method not in methods:
            raise SpecdecError(f"speculative_config: {key} is for the {' or '.join(methods)} method, not for {method}.")
