"""The drafting methods by name, and the way from a `speculative_config` to one of them."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from specdec.config import LOOKUPS, SpeculativeConfig
from specdec.drafters import block, draft_model, eagle, mtp, ngram, suffix
from specdec.drafters.base import DrafterSpec
from specdec.drafters.choice import Choice
from specdec.drafters.with_lookup import with_lookup
from specdec.errors import SpecdecError
from specdec.models.source import ModelSource


@dataclass(frozen=True)
class Method:
    spec: Callable[[Choice], DrafterSpec]  # checks the drafter against the target, and reads no weight
    keys: tuple[str, ...] = ()  # of `speculative_config`, beyond those that every method takes


_NEURAL = "quantization", "lookup", "share_across_requests"
_HEAD = *_NEURAL, "tree_nodes"
METHODS = {
    "ngram": Method(ngram.drafter_spec, ("prompt_lookup_min", "prompt_lookup_max")),
    "suffix": Method(suffix.drafter_spec, ("share_across_requests",)),
    "draft_model": Method(draft_model.drafter_spec, _NEURAL),
    "eagle": Method(partial(eagle.drafter_spec, "eagle"), (*_HEAD, "rope_theta")),
    "eagle3": Method(partial(eagle.drafter_spec, "eagle3"), (*_HEAD, "rope_theta", "norm_output", "feature_layers")),
    "mtp": Method(mtp.drafter_spec, _HEAD),
    "dflash": Method(partial(block.drafter_spec, "dflash"), (*_HEAD, "rope_theta", "feature_layers")),
    "dspark": Method(partial(block.drafter_spec, "dspark"), (*_HEAD, "rope_theta", "feature_layers")),
}


def select_drafter(config: SpeculativeConfig | None, target: ModelSource) -> DrafterSpec:
    if config is None or (config == SpeculativeConfig() and not mtp.has_head(target)):
        return DrafterSpec()
    if config.model and not config.checkpoint:
        config = replace(config, method="ngram", model=None)
    choice = Choice(config, target)
    name = _method(choice)
    _check_keys(config, name)
    spec, depth = METHODS[name].spec(choice), config.num_speculative_tokens
    if not depth:
        return DrafterSpec()
    spec = replace(spec, depth=depth) if isinstance(depth, int) else replace(spec, adaptive=True)
    if config.tree_nodes is not None:
        spec = replace(spec, tree_nodes=config.tree_nodes, asks_for_tree=True)
    elif spec.adaptive and "tree_nodes" in METHODS[name].keys:
        spec = replace(spec, tree_nodes="auto")
    return with_lookup(spec, bool(config.share_across_requests)) if config.lookup else spec


def _method(choice: Choice) -> str:
    """The one named, or else the one that the checkpoints call for."""
    named = choice.config.method
    if named and named in (*LOOKUPS, "mtp"):  # these have no checkpoint of their own kind
        return named
    if not named and not choice.other_model and mtp.has_head(choice.target):
        return "mtp"
    found = choice.head.recognise()
    if found and named not in (None, found):
        raise SpecdecError(
            f"speculative_config: method is {named}, but {choice.head.name} is a checkpoint for {found}. "
            f"Set method to {found}, or leave it out."
        )
    return found or named or "draft_model"


def _check_keys(config: SpeculativeConfig, name: str) -> None:
    for key, value in vars(config).items():
        takers = [other for other, method in METHODS.items() if key in method.keys]
        if value is not None and takers and name not in takers:
            listed = " or ".join(filter(None, (", ".join(takers[:-1]), takers[-1])))
            raise SpecdecError(f"speculative_config: {key} is for the {listed} method, not for {name}.")
    if config.share_across_requests and name != "suffix" and config.lookup is None:
        raise SpecdecError("speculative_config: share_across_requests needs `lookup: true` or `method: suffix`.")
