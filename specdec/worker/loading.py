"""From a config to models, caches and graphs on a device. All that can be refused is refused before weights load."""

import logging
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch

import hal
from specdec.common.progress import progress
from specdec.config import EngineConfig
from specdec.drafters.base import Drafter, DrafterSpec
from specdec.drafters.registry import select_drafter
from specdec.errors import SpecdecError
from specdec.models.context import BuildContext
from specdec.models.matrices import packing
from specdec.models.protocol import Model
from specdec.models.source import ModelSource
from specdec.models.vision.tower import Tower
from specdec.state.slots import Slots
from specdec.worker.buffers import Buffers
from specdec.worker.depths import draft_features
from specdec.worker.family_limits import check_taps, fitted_to_family
from specdec.worker.held import held_bytes
from specdec.worker.image_feed import ImageFeed, image_bytes
from specdec.worker.memory import MemoryBudget, is_out_of_memory, size_text
from specdec.worker.ops import choose_ops
from specdec.worker.peers import Peers
from specdec.worker.runner import Runner
from specdec.worker.settings import ATTENTION_OPS, Settings, asked_dtype, settle, spelt
from specdec.worker.step import Step
from specdec.worker.warm_up import warm_up
from specdec.worker.worker import Worker

log = logging.getLogger(__name__)


class _Built(NamedTuple):
    model: Model
    drafter: Drafter
    tower: Tower | None
    context: BuildContext


class _Survey(NamedTuple):
    built: _Built
    weight_bytes: int
    expansion: int  # how many of those bytes come of expanding quantized weights


@torch.inference_mode(False)
def load(config: EngineConfig, spec: DrafterSpec | None = None, peers: Peers | None = None) -> Worker:
    """`spec` stands in for the config's own `speculative_config`."""
    backend, peers = config.backend, peers or Peers()
    if peers.group.size != config.tensor_parallel_size:
        raise SpecdecError("tensor_parallel_size must be 1 here: only generation is shared among ranks.")
    try:
        if not isinstance(backend, hal.Backend):
            backend = hal.load_backend(peers.claim(backend), **(config.backend_options or {}))
        source = ModelSource.open(config)
        config = fitted_to_family(config, source.family, quiet=peers.group.rank > 0)
        _ = source.eos_token_ids  # a broken tokenizer or generation_config.json shows now
        return _load(config, source, spec or select_drafter(config.speculative_config, source), backend, peers)
    except hal.HalError as error:
        raise SpecdecError(str(error)) from error
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        raise SpecdecError(
            f"Memory ran out while loading. Lower max_model_len, num_blocks or memory_utilization. {error}"
        ) from error


def _load(config: EngineConfig, source: ModelSource, spec: DrafterSpec, backend: hal.Backend, peers: Peers) -> Worker:
    dtype, fp8_cache = asked_dtype(config, source.arch), config.kv_cache_dtype == "fp8"
    context = BuildContext(
        hal.Ops(), torch.device("meta"), dtype, 0, lambda size: None, peers.group, fp8_cache=fp8_cache
    )
    survey, asked = _survey(source, spec, context), context.features
    check_taps(source, spec, survey.built.drafter)
    asked.optional |= draft_features(spec, survey.built.model.caches, survey.built.drafter.caches)
    ops, features = choose_ops(backend, survey.built.model, asked, config.exact)
    settings = settle(config, backend, source.arch, spec, survey.built.model.caches, survey.built.drafter, features)
    context = replace(context, ops=ops, dtype=settings.dtype, features=features)
    if settings.dtype != dtype or asked.optional & packing.FEATURES:
        survey = _survey(source, spec, context)
    if survey.expansion and not peers.group.rank:
        _warn_of_expansion(survey, config, backend)
    (model, drafter, *_), weight_bytes = survey.built, survey.weight_bytes
    memory, images = partial(peers.memory, backend), image_bytes(source, settings)
    budget = MemoryBudget(config, memory, settings, model, drafter, weight_bytes, images)
    peers.assemble(backend, settings, _terms(config, backend, source, spec))

    shown = peers.group.rank == 0
    with progress("Loading weights", weight_bytes, shown) as advance:
        on_take = partial(_on_take, peers, advance)
        built = _build(
            source, spec, replace(context, device=backend.device, positions=settings.capacity, on_take=on_take)
        )
    held = held_bytes(built.model, built.tower)
    settings = budget.fit(peers.least)

    registry = hal.GraphRegistry(backend, ATTENTION_OPS if config.graph_config.mode == "piecewise" else [], ops=ops)
    try:
        runner = Runner(backend, registry, _make_step(built, source, backend, registry, settings), settings)
        graph_bytes = _capture_all(backend, registry, shown) if settings.warm_up else None
        if settings.warm_up:
            warm_up(runner, settings)
    except BaseException:
        registry.close()
        raise
    if graph_bytes:
        log.info("Graphs took %s; %s was set aside.", size_text(graph_bytes), size_text(budget.graphs))
    return Worker(settings, source, spec, backend, registry, runner, peers, held, budget.graphs, graph_bytes)


def _survey(source: ModelSource, spec: DrafterSpec, context: BuildContext) -> _Survey:
    """A build on the meta device, which checks every tensor and reads no weight."""
    sizes: list[int] = []
    expansions: list[int] = []
    built = _build(source, spec, replace(context, on_take=sizes.append, on_expand=expansions.append))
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


def _build(source: ModelSource, spec: DrafterSpec, context: BuildContext) -> _Built:
    model = source.build(context)
    return _Built(model, spec.build(context, model), source.build_tower(context), context)


def _on_take(peers: Peers, advance: Callable[[float], None], size: int) -> None:
    peers.check()
    advance(size)


def _make_step(
    built: _Built, source: ModelSource, backend: hal.Backend, registry: hal.GraphRegistry, settings: Settings
) -> Step:
    (model, drafter, tower, context), vocabulary = built, source.arch.vocabulary
    layout, groups = settings.cache_layout, len(settings.cache_layout.groups)
    layout.allocate(
        model.caches, drafter.caches, groups * settings.num_blocks + settings.spare_blocks, settings.block_size
    )
    for caches in (model.caches, drafter.caches):
        caches.allocate_states(settings.max_num_seqs + 1, settings.snapshots)
    slots = Slots(
        backend, settings.max_num_seqs, settings.capacity, settings.block_size, vocabulary, groups, bool(tower)
    )
    drafter.wants_chances = settings.narrows
    drafter.bind(context.ops, slots)
    images = ImageFeed(registry, settings, source, tower) if tower else None
    buffers = Buffers(registry, settings, vocabulary)
    return Step(backend, context.ops, model, drafter, slots, buffers, images, settings.trees)


def _terms(config: EngineConfig, backend: hal.Backend, source: ModelSource, spec: DrafterSpec) -> dict[str, object]:
    """What ranks must have in common besides their settings. Paths may differ between machines."""
    return {
        "backend": backend.name,
        "load_format": config.load_format,
        "model_impl": source.model_impl,
        "quantization": config.quantization,
        "kv_cache_dtype": config.kv_cache_dtype,
        "checkpoint's quantization": source.format.names[:1],
        "drafter": spec.method,
        "drafter's quantization": config.speculative_config and config.speculative_config.quantization,
        **{key: bool(getattr(config.speculative_config, key, None)) for key in ("lookup", "share_across_requests")},
        **{f"model {name}": value for name, value in vars(source.arch).items() if not torch.is_tensor(value)},
    }


def _capture_all(backend: hal.Backend, registry: hal.GraphRegistry, shown: bool) -> int | None:
    before, keys = backend.memory(), registry.uncaptured()
    with progress("Capturing graphs", len(keys), shown) as advance:
        for key in keys:
            registry.capture(*key)
            advance(1)
    backend.fence()()
    after = backend.memory()
    return max(0, before.free - after.free) if before and after else None
