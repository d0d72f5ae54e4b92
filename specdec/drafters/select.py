"""From `speculative_config` to a drafter's blueprint."""

from dataclasses import replace

from specdec.config import SpeculativeConfig
from specdec.drafters import draft_model, ngram
from specdec.drafters.base import Blueprint
from specdec.errors import SpecdecError
from specdec.models.checkpoint import Checkpoint
from specdec.models.source import ModelSource


def select_drafter(config: SpeculativeConfig | None, target: ModelSource) -> Blueprint:
    if config is None or config == SpeculativeConfig():
        return Blueprint()
    blueprint = _blueprint(config, target)
    count = config.num_speculative_tokens
    return Blueprint() if count == 0 else replace(blueprint, draft_tokens=count or blueprint.draft_tokens)


def _blueprint(config: SpeculativeConfig, target: ModelSource) -> Blueprint:
    if config.method == "ngram":
        if config.model:
            raise SpecdecError("speculative_config: the ngram method takes no model.")
        return ngram.blueprint(config)
    if not config.model:
        raise SpecdecError("speculative_config needs a drafter's `model`, or `method: ngram`.")
    if config.prompt_lookup_min or config.prompt_lookup_max:
        raise SpecdecError("speculative_config: prompt_lookup_min and prompt_lookup_max are for the ngram method.")
    return draft_model.blueprint(ModelSource(Checkpoint(config.model), target.dummy), target)
