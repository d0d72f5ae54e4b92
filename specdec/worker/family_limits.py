"""What a model's family rules out or changes among the user's options."""

import logging
from dataclasses import replace

from specdec.config import EngineConfig
from specdec.drafters.base import Drafter, DrafterSpec
from specdec.errors import SpecdecError
from specdec.models.families.base import Family
from specdec.models.source import ModelSource

log = logging.getLogger(__name__)

UNTAPPABLE = "it reads the inputs of layers, which in this model are not one hidden state for each token"


def fitted_to_family(config: EngineConfig, family: Family, quiet: bool) -> EngineConfig:
    if config.tensor_parallel_size > 1 and not family.shardable:
        raise SpecdecError(f"{config.model} cannot be sharded: its family lacks that. Set tensor_parallel_size to 1.")
    if not family.why_general:
        return config
    if config.exact:
        raise SpecdecError(
            f"exact cannot be met: {config.model} runs on transformers' code, which is not batch-invariant. "
            "Leave it out."
        )
    if not quiet:
        level = logging.WARNING if config.model_impl == "auto" else logging.INFO
        log.log(level, "%s runs on transformers' code, since %s.", config.model, family.why_general)
        if family.uncapturable and config.graph_config.mode != "none":
            how = "graphs are piecewise" if family.has_graphs else "steps run eagerly"
            log.warning("No graph can hold %s, so %s.", family.uncapturable, how)
    return config if family.has_graphs else replace(config, graph_config=replace(config.graph_config, mode="none"))


def check_taps(source: ModelSource, spec: DrafterSpec, drafter: Drafter) -> None:
    if not source.family.tappable and any(at < source.arch.num_layers for at in drafter.taps):
        raise SpecdecError(f"The {spec.method} method cannot be used with {source.checkpoint.name}: {UNTAPPABLE}.")
