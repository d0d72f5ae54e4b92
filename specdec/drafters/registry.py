"""The drafting methods by name, and the way from a `speculative_config` to one of them."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from specdec.config import SpeculativeConfig
from specdec.drafters import draft_model, eagle, mtp, ngram
from specdec.drafters.base import DrafterSpec
from specdec.drafters.choice import Choice
from specdec.errors import SpecdecError
from specdec.models.source import ModelSource


@dataclass(frozen=True)
class Method:
    spec: Callable[[Choice], DrafterSpec]  # checks the drafter against the target, and reads no weight
    keys: tuple[str, ...] = ()  # of `speculative_config`, beyond those that every method takes


METHODS = {
    "ngram": Method(ngram.drafter_spec, ("prompt_lookup_min", "prompt_lookup_max")),
    "draft_model": Method(draft_model.drafter_spec, ("quantization",)),
    "eagle": Method(partial(eagle.drafter_spec, "eagle"), ("quantization", "rope_theta")),
    "eagle3": Method(
        partial(eagle.drafter_spec, "eagle3"), ("quantization", "rope_theta", "norm_output", "feature_layers")
    ),
    "mtp": Method(mtp.drafter_spec, ("quantization",)),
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
    if not isinstance(depth, int):
        return replace(spec, adaptive=True)
    return replace(spec, depth=depth) if depth else DrafterSpec()


def _method(choice: Choice) -> str:
    """The one named, or else the one that the checkpoints call for."""
    named = choice.config.method
    if named in ("ngram", "mtp"):  # these have no checkpoint of their own kind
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
            raise SpecdecError(f"speculative_config: {key} is for the {' or '.join(takers)} method, not for {name}.")
