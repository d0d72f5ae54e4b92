"""All that is decided before a weight is read: the ops, the settings, and the sizes of the models."""

import logging
from dataclasses import replace
from typing import NamedTuple

import torch

import hal
from specdec.config import EngineConfig
from specdec.drafters.base import Drafter, DrafterSpec
from specdec.models.context import BuildContext
from specdec.models.matrices import packing
from specdec.models.protocol import Model
from specdec.models.sharding import Group
from specdec.models.source import ModelSource
from specdec.models.vision.tower import Tower
from specdec.worker.depths import draft_features
from specdec.worker.family_limits import check_taps, fitted_to_family
from specdec.worker.memory import size_text
from specdec.worker.ops import choose_ops
from specdec.worker.settings import Settings, asked_dtype, settle, spelt

log = logging.getLogger(__name__)


class Built(NamedTuple):
    model: Model
    drafter: Drafter
    tower: Tower | None
    context: BuildContext


class _Survey(NamedTuple):
    built: Built
    weight_bytes: int
    expansion: int  # how many of those bytes come of expanding quantized weights


class Prepared(NamedTuple):
    settings: Settings
    built: Built  # on the meta device
    weight_bytes: int


def prepare(
    config: EngineConfig, source: ModelSource, spec: DrafterSpec, backend: hal.Backend, group: Group
) -> Prepared:
    config = fitted_to_family(config, source.family, quiet=group.rank > 0)
    _ = source.eos_token_ids  # a broken tokenizer or generation_config.json shows now
    dtype, fp8_cache = asked_dtype(config, source.arch), config.kv_cache_dtype == "fp8"
    context = BuildContext(hal.Ops(), torch.device("meta"), dtype, 0, lambda size: None, group, fp8_cache=fp8_cache)
    survey, asked = _survey(source, spec, context), context.features
    check_taps(source, spec, survey.built.drafter)
    asked.optional |= draft_features(spec, survey.built.model.caches, survey.built.drafter.caches)
    ops, features = choose_ops(backend, survey.built.model, asked, config.exact)
    settings = settle(config, backend, source.arch, spec, survey.built.model.caches, survey.built.drafter, features)
    context = replace(context, ops=ops, dtype=settings.dtype, features=features)
    if settings.dtype != dtype or asked.optional & packing.FEATURES:
        survey = _survey(source, spec, context)
    if survey.expansion and not group.rank:
        _warn_of_expansion(survey, config, backend)
    return Prepared(settings, survey.built._replace(context=context), survey.weight_bytes)


def _survey(source: ModelSource, spec: DrafterSpec, context: BuildContext) -> _Survey:
    """A build on the meta device, which checks every tensor and reads no weight."""
    sizes: list[int] = []
    expansions: list[int] = []
    built = build(source, spec, replace(context, on_take=sizes.append, on_expand=expansions.append))
    return _Survey(built, sum(sizes), sum(expansions))


def _warn_of_expansion(survey: _Survey, config: EngineConfig, backend: hal.Backend) -> None:
    dtype = survey.built.context.dtype
    cause = f"backend {backend.name!r} has no kernel for them in this shape and dtype"
    if config.exact or dtype == torch.float64:
        cause = f"{'exact mode' if config.exact else 'float64'} has no kernels for them"
    log.warning(
        "Quantized weights are expanded to %s, since %s. The weights take %s on each device, which is %s more, and "
        "decoding is slower for it.",
        *(spelt(dtype), cause, size_text(survey.weight_bytes), size_text(survey.expansion)),
    )


def build(source: ModelSource, spec: DrafterSpec, context: BuildContext) -> Built:
    model = source.build(context)
    return Built(model, spec.build(context, model), source.build_tower(context), context)
