"""From a config to models, caches and graphs on a device. All that can be refused is refused before weights load."""

import logging
from dataclasses import dataclass

import torch

import hal
from specdec.config import EngineConfig
from specdec.drafters.base import Blueprint
from specdec.drafters.select import select_drafter
from specdec.engine.images import ImageFeed, image_bytes
from specdec.engine.exact import make_exact
from specdec.engine.memory import MemoryBudget, size_text
from specdec.engine.runner import Runner
from specdec.engine.settings import Settings, settle
from specdec.engine.step import Buffers, Step
from specdec.errors import SpecdecError
from specdec.models.checkpoint import Checkpoint
from specdec.models.source import ModelSource
from specdec.models.weights import Site
from specdec.progress import progress
from specdec.state.slots import Slots

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Loaded:
    config: EngineConfig
    settings: Settings
    source: ModelSource
    method: str | None
    backend: hal.Backend
    registry: hal.GraphRegistry
    runner: Runner
    estimated_graph_bytes: int
    graph_bytes: int | None  # None where graphs are captured on first use, or memory is unknown


@torch.inference_mode(False)
def load(config: EngineConfig, blueprint: Blueprint | None = None) -> Loaded:
    """`blueprint` stands in for the config's own `speculative_config`."""
    backend = config.backend
    try:
        if not isinstance(backend, hal.Backend):
            backend = hal.load_backend(backend, **(config.backend_options or {}))
        source = ModelSource(Checkpoint(config.model), config.load_format == "dummy")
        _ = source.tokenizer  # a broken one shows now
        registry = hal.GraphRegistry(backend, ["attention"] if config.graph_config.mode == "piecewise" else [])
        try:
            return _load(
                config, source, blueprint or select_drafter(config.speculative_config, source), backend, registry
            )
        except BaseException:
            registry.close()
            raise
    except hal.HalError as error:
        raise SpecdecError(str(error)) from error
    except (torch.OutOfMemoryError, MemoryError) as error:
        raise SpecdecError(f"Memory ran out while loading. Lower memory_utilization. {error}") from error


def _load(
    config: EngineConfig, source: ModelSource, blueprint: Blueprint, backend: hal.Backend, registry: hal.GraphRegistry
) -> Loaded:
    sizes: list[int] = []
    survey = Site(hal.Ops(), torch.device("meta"), torch.float32, 0, sizes.append)
    model = source.build(survey)
    drafter = blueprint.build(survey, model)
    source.build_tower(survey)
    if config.exact:
        make_exact(backend, model)
    settings = settle(config, backend, model.shape, blueprint, model.layers, drafter.layers)
    budget = MemoryBudget(config, backend, settings, model, drafter, sum(sizes), image_bytes(source, settings))

    with progress("Loading weights", sum(sizes)) as advance:
        site = Site(backend.ops, backend.device, settings.dtype, settings.capacity, advance)
        model = source.build(site)
        drafter = blueprint.build(site, model)
        tower = source.build_tower(site)
    settings = budget.fit()
    blocks, seats = settings.num_blocks + settings.spare_blocks, settings.max_num_seqs + 1
    for layers, copies in ((model.layers, 1), (drafter.layers, drafter.state_copies)):
        for layer in layers:
            layer.mixer.allocate(blocks, settings.block_size, seats * copies)
    vocabulary = source.shape.vocabulary
    slots = Slots(
        backend, settings.max_num_seqs, settings.capacity, settings.block_size, vocabulary, images=bool(tower)
    )
    drafter.bind(backend.ops, slots)
    images = ImageFeed(registry, settings, source, tower) if tower else None
    step = Step(backend, model, drafter, slots, Buffers(registry, settings, vocabulary), images)
    runner = Runner(backend, registry, step, settings)

    graph_bytes = None if backend.capabilities.lazy_capture else _capture_all(backend, registry)
    if graph_bytes:
        log.info("Graphs took %s; %s was set aside.", size_text(graph_bytes), size_text(budget.graphs))
    return Loaded(config, settings, source, blueprint.method, backend, registry, runner, budget.graphs, graph_bytes)


def _capture_all(backend: hal.Backend, registry: hal.GraphRegistry) -> int | None:
    before, keys = backend.memory(), registry.uncaptured()
    with progress("Capturing graphs", len(keys)) as advance:
        for key in keys:
            registry.capture(*key)
            advance(1)
    backend.fence()()
    after = backend.memory()
    return max(0, before.free - after.free) if before and after else None
