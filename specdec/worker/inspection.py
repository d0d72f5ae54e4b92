"""How a model would run, from its small files alone. It goes the way that loading goes, with no weights."""

from dataclasses import dataclass, replace
from functools import partial

import hal
from specdec.config import EngineConfig
from specdec.drafters import mtp
from specdec.drafters.registry import METHODS, select_drafter
from specdec.errors import SpecdecError
from specdec.models.caches import Caches
from specdec.models.context import OpFeatures
from specdec.models.sharding import Group
from specdec.models.source import ModelSource
from specdec.worker.depths import tree_features, why_no_trees
from specdec.worker.family_limits import UNTAPPABLE
from specdec.worker.image_feed import image_bytes
from specdec.worker.memory import MemoryBudget
from specdec.worker.peers import Peers
from specdec.worker.preparing import Prepared, prepare
from specdec.worker.settings import spelt


@dataclass(frozen=True, kw_only=True)
class MemoryNeeds:
    """In bytes, on each device."""

    weights: int  # the drafter's too
    working: int  # tables, passes and graphs
    cache: int  # for one request of `max_model_len`, with every request's recurrent state
    total: int
    cache_per_token: int  # until a window is passed
    state_per_request: int
    available: int | None
    context_that_fits: int  # 0 if the model does not fit at all


@dataclass(frozen=True, kw_only=True)
class Inspection:
    model: str
    model_type: str
    model_impl: str
    why_transformers: str | None
    backend: str
    tensor_parallel_size: int
    dtype: str
    quantization: str | None
    images: bool
    max_model_len: int
    graph_mode: str
    uncapturable: str | None
    drafter: str | None  # the one that the options ask for
    drafters: list[str]
    refused_drafters: dict[str, str]  # each with the reason
    why_no_trees: str | None
    memory: MemoryNeeds


def inspect_model(config: EngineConfig) -> Inspection:
    """Raises as loading would, except for want of memory. Weights are taken to be as the config describes them."""
    config = replace(config, load_format="dummy")
    source = ModelSource.open(config)
    backend = config.backend
    if not isinstance(backend, hal.Backend):
        backend = hal.load_backend(backend, **(config.backend_options or {}))
    spec = select_drafter(config.speculative_config, source)
    prepared = prepare(config, source, spec, backend, Group(0, config.tensor_parallel_size))
    settings, caches, family = prepared.settings, prepared.built.model.caches, source.family
    _, granted = hal.Backend.negotiate_ops(backend, (), tree_features(caches, Caches()), config.exact)
    refused = _refused_drafters(source)
    return Inspection(
        model=config.model,
        model_type=source.format.config["model_type"],
        model_impl=source.model_impl,
        why_transformers=family.why_general,
        backend=backend.name,
        tensor_parallel_size=config.tensor_parallel_size,
        dtype=spelt(settings.dtype),
        quantization=next(iter(source.format.names), config.quantization),
        images=family.vision is not None,
        max_model_len=settings.max_model_len,
        graph_mode=settings.graph_mode,
        uncapturable=family.uncapturable,
        drafter=spec.method,
        drafters=[method for method in METHODS if method not in refused],
        refused_drafters=refused,
        why_no_trees=why_no_trees(caches, Caches(), OpFeatures(granted), f"backend {backend.name!r}"),
        memory=_memory(config, source, backend, prepared),
    )


def _refused_drafters(source: ModelSource) -> dict[str, str]:
    family, refused = source.family, {}
    if not mtp.has_head(source):
        lacks = "only native families have MTP heads" if family.why_general else "this family has no MTP head"
        refused["mtp"] = (family.mtp and family.mtp.refusal) or lacks
    return refused if family.tappable else refused | dict.fromkeys(("eagle3", "dflash", "dspark"), UNTAPPABLE)


def _memory(config: EngineConfig, source: ModelSource, backend: hal.Backend, prepared: Prepared) -> MemoryNeeds:
    settings, (model, drafter, *_), weights = prepared
    sized = partial(MemoryBudget, settings=settings, model=model, drafter=drafter, weight_bytes=weights)
    sized, memory = partial(sized, image_bytes=image_bytes(source, settings)), Peers().memory(backend)
    budget, layout = sized(config, lambda: None), settings.cache_layout
    try:
        fits = sized(config, lambda: memory).fit(lambda count: count).max_model_len
    except SpecdecError:
        fits = 0
    cache = budget.cache_bytes(budget.blocks_for(settings.max_model_len))
    return MemoryNeeds(
        weights=weights,
        working=budget.working,
        cache=cache,
        total=weights + budget.working + cache,
        cache_per_token=len(layout.groups) * layout.token_bytes,
        state_per_request=budget.request_state,
        available=memory and min(memory.free, int(memory.total * config.memory_utilization)),
        context_that_fits=fits,
    )
