"""From a config to models, caches and graphs on a device. All that can be refused is refused before weights load."""

import logging
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch

import hal
from specdec.common.progress import progress
from specdec.config import EngineConfig
from specdec.drafters.base import DrafterSpec
from specdec.drafters.registry import select_drafter
from specdec.errors import SpecdecError
from specdec.models.source import ModelSource
from specdec.state.slots import Slots
from specdec.worker.buffers import Buffers
from specdec.worker.held import held_bytes
from specdec.worker.image_feed import ImageFeed, image_bytes
from specdec.worker.memory import MemoryBudget, is_out_of_memory, size_text
from specdec.worker.peers import Peers
from specdec.worker.preparing import Built, build, prepare
from specdec.worker.runner import Runner
from specdec.worker.settings import ATTENTION_OPS, Settings
from specdec.worker.step import Step
from specdec.worker.warm_up import warm_up
from specdec.worker.worker import Worker

log = logging.getLogger(__name__)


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
    settings, (model, drafter, _, context), weight_bytes = prepare(config, source, spec, backend, peers.group)
    memory, images = partial(peers.memory, backend), image_bytes(source, settings)
    budget = MemoryBudget(config, memory, settings, model, drafter, weight_bytes, images)
    peers.assemble(backend, settings, _terms(config, backend, source, spec))

    shown = peers.group.rank == 0
    with progress("Loading weights", weight_bytes, shown) as advance:
        on_take = partial(_on_take, peers, advance)
        built = build(
            source, spec, replace(context, device=backend.device, positions=settings.capacity, on_take=on_take)
        )
    held = held_bytes(built.model, built.tower)
    settings = budget.fit(peers.least)

    registry = hal.GraphRegistry(
        backend, ATTENTION_OPS if config.graph_config.mode == "piecewise" else [], ops=context.ops
    )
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


def _on_take(peers: Peers, advance: Callable[[float], None], size: int) -> None:
    peers.check()
    advance(size)


def _make_step(
    built: Built, source: ModelSource, backend: hal.Backend, registry: hal.GraphRegistry, settings: Settings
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
        "language_model_only": config.language_model_only,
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
