"""From a config to models, caches and graphs on a device. All that can be refused is refused before weights load."""

import logging
from dataclasses import dataclass
from functools import partial

import torch

import hal
from specdec.common.progress import progress
from specdec.config import EngineConfig
from specdec.drafters.base import DrafterSpec
from specdec.drafters.registry import select_drafter
from specdec.errors import SpecdecError
from specdec.models.checkpoint.files import Checkpoint
from specdec.models.source import ModelSource
from specdec.models.weights import BuildContext
from specdec.state.slots import Slots
from specdec.worker.exact import make_exact
from specdec.worker.image_feed import ImageFeed, image_bytes
from specdec.worker.memory import MemoryBudget, is_out_of_memory, size_text
from specdec.worker.runner import Runner
from specdec.worker.settings import ATTENTION_OPS, Settings, settle, spelt
from specdec.worker.step import Buffers, Step
from specdec.worker.team import Team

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
    team: Team


@torch.inference_mode(False)
def load(config: EngineConfig, spec: DrafterSpec | None = None, team: Team | None = None) -> Loaded:
    """`spec` stands in for the config's own `speculative_config`."""
    backend, team = config.backend, team or Team()
    if team.group.size != config.tensor_parallel_size:
        raise SpecdecError("tensor_parallel_size must be 1 here: only generation is shared among ranks.")
    try:
        if not isinstance(backend, hal.Backend):
            backend = hal.load_backend(team.claim(backend), **(config.backend_options or {}))
        source = ModelSource(Checkpoint(config.model), config.load_format == "dummy")
        if team.group.size > 1 and not source.family.shardable:
            raise SpecdecError(
                f"{config.model} cannot be sharded: its family has recurrent layers or reads images. "
                "Set tensor_parallel_size to 1."
            )
        _ = source.eos_token_ids  # a broken tokenizer or generation_config.json shows now
        registry = hal.GraphRegistry(backend, ATTENTION_OPS if config.graph_config.mode == "piecewise" else [])
        try:
            spec = spec or select_drafter(config.speculative_config, source)
            return _load(config, source, spec, backend, registry, team)
        except BaseException:
            registry.close()
            raise
    except hal.HalError as error:
        raise SpecdecError(str(error)) from error
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        raise SpecdecError(
            f"Memory ran out while loading. Lower max_model_len, num_blocks or memory_utilization. {error}"
        ) from error


def unload(backend: hal.Backend, registry: hal.GraphRegistry, team: Team) -> None:
    """Takes the parts of a `Loaded`, so that the caller can drop the rest and its memory can be given back."""
    try:
        backend.fence()()
    finally:
        registry.close()
        team.close()
    backend.close()


def _load(
    config: EngineConfig,
    source: ModelSource,
    spec: DrafterSpec,
    backend: hal.Backend,
    registry: hal.GraphRegistry,
    team: Team,
) -> Loaded:
    sizes: list[int] = []
    survey = BuildContext(hal.Ops(), torch.device("meta"), torch.float32, 0, sizes.append, team.group)
    model = source.build(survey)
    drafter = spec.build(survey, model)
    source.build_tower(survey)
    if config.exact:
        make_exact(backend, model)
    settings = settle(config, backend, model.arch, spec, model.layers, drafter.layers)
    if source.fp8_block:
        taken = size_text(sum(sizes) * settings.dtype.itemsize)
        log.info("FP8 weights are expanded to %s on loading, and take %s on each device.", spelt(settings.dtype), taken)
    budget = MemoryBudget(
        config, partial(team.memory, backend), settings, model, drafter, sum(sizes), image_bytes(source, settings)
    )
    team.assemble(backend, settings, _terms(config, backend, source, spec))

    shown = team.group.rank == 0
    with progress("Loading weights", sum(sizes), shown) as advance:

        def on_take(count: int) -> None:
            team.check()
            advance(count)

        context = BuildContext(backend.ops, backend.device, settings.dtype, settings.capacity, on_take, team.group)
        model = source.build(context)
        drafter = spec.build(context, model)
        tower = source.build_tower(context)
    settings = budget.fit(team.least)
    blocks, slot_count = settings.num_blocks + settings.spare_blocks, settings.max_num_seqs + 1
    for layers, copies in ((model.layers, 1), (drafter.layers, drafter.state_copies)):
        for layer in layers:
            layer.mixer.allocate(blocks, settings.block_size, slot_count * copies)
    vocabulary = source.arch.vocabulary
    slots = Slots(
        backend, settings.max_num_seqs, settings.capacity, settings.block_size, vocabulary, images=bool(tower)
    )
    drafter.bind(backend.ops, slots)
    images = ImageFeed(registry, settings, source, tower) if tower else None
    step = Step(backend, model, drafter, slots, Buffers(registry, settings, vocabulary), images)
    runner = Runner(backend, registry, step, settings)

    graph_bytes = None if backend.capabilities.lazy_capture else _capture_all(backend, registry, shown)
    if graph_bytes:
        log.info("Graphs took %s; %s was set aside.", size_text(graph_bytes), size_text(budget.graphs))
    return Loaded(config, settings, source, spec.method, backend, registry, runner, budget.graphs, graph_bytes, team)


def _terms(config: EngineConfig, backend: hal.Backend, source: ModelSource, spec: DrafterSpec) -> dict[str, object]:
    """What ranks must have in common besides their settings. Paths may differ between machines."""
    return {
        "backend": backend.name,
        "load_format": config.load_format,
        "drafter": spec.method,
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
