"""Settling the user's options against the model and the device, before any weight is read."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch

import hal
from specdec.config import EngineConfig, GraphConfig
from specdec.drafters.base import Drafter, DrafterSpec
from specdec.engine import forcing
from specdec.errors import SpecdecError
from specdec.models.architecture import Architecture
from specdec.models.cache_groups import CacheLayout, lay_out, single_group
from specdec.models.caches import Caches, CacheSpec
from specdec.models.context import OpFeatures
from specdec.state.slots import PROMISES
from specdec.worker import prompt_graphs
from specdec.worker.decode_graphs import capture_plans
from specdec.worker.depths import Depths, choose_depths
from specdec.worker.packing import MAX_CHUNK_PADDING, Layout

log = logging.getLogger(__name__)

BLOCK_SIZE = 16
ATTENTION_OPS = frozenset({"attention", "latent_attention"})  # where mode `piecewise` cuts
_FORCED_SIZES = 512  # more than `Settings.forced_plans` and their variants ever take
_CHANGEABLE = {  # fields of a workload, and what users call them
    **{name: name for name in ("dtype", "block_size", "max_model_len", "max_num_seqs")},
    "draft_tokens": "num_speculative_tokens",
    "graph_sizes": "the number of graph sizes",
}


@dataclass(frozen=True, kw_only=True)
class Settings:
    dtype: torch.dtype
    block_size: int
    first_depth: int
    prefix_caching: bool
    max_model_len: int
    max_num_seqs: int
    token_budget: int
    graph_mode: str
    plans: Mapping[int, hal.CapturePlan]  # for each depth that a step may draft to, in rising order
    forced_plans: Mapping[int, hal.CapturePlan]  # with no drafter: the depths for text that a grammar forces
    spare_graphs: int  # how many more the device has room for
    trees: Mapping[int, int]  # the depths that are trees' nodes, each with the tree's height
    reaches: Mapping[int, int]  # each depth's `Depth.reach`
    narrows: bool  # a step verifies only the drafts whose chances merit it
    ragged: bool  # a pass's chunks are one segment, and need no rectangles
    prompt_graphs: tuple[Layout, ...]  # smallest first
    warm_up: bool
    promises: tuple[str, ...]  # to the sampler; each graph has a variant for each
    workspace_bytes: int
    sampler_bytes: int  # for each logit
    activation_bytes: int  # for each value
    cache_layout: CacheLayout
    spare_blocks: int  # in the cache besides the usable ones: scratch first
    # These are known once the weights are in memory.
    num_blocks: int = 0  # for each cache group
    snapshots: int = 0

    @property
    def max_depth(self) -> int:
        return max(self.plans)

    @property
    def all_plans(self) -> Mapping[int, hal.CapturePlan]:
        return {**self.plans, **self.forced_plans}

    @property
    def max_height(self) -> int:
        return max(map(self.height, self.plans))

    @property
    def max_reach(self) -> int:
        return max(self.max_depth, *self.reaches.values())

    def height(self, depth: int) -> int:
        """The most drafts that a step at `depth` can accept."""
        return self.trees.get(depth, depth)

    @property
    def capacity(self) -> int:
        """The furthest into a sequence that any pass reaches."""
        return self.max_model_len + max(self.max_reach + 1, MAX_CHUNK_PADDING)

    @property
    def pass_tokens(self) -> int:
        """The most in any pass, with the padding of rectangles."""
        return min(
            self.token_budget + (0 if self.ragged else self.token_budget // 8), self.max_num_seqs * self.capacity
        )

    @property
    def result_rows(self) -> int:
        """The most requests in any pass, with padding."""
        return max((self.max_num_seqs, *(graph.decodes + graph.chunks for graph in self.prompt_graphs)))


def settle(
    config: EngineConfig,
    backend: hal.Backend,
    arch: Architecture,
    spec: DrafterSpec,
    target: Caches,
    drafting: Drafter,
    features: OpFeatures,
) -> Settings:
    """`target` and `drafting` are from a build on the meta device."""
    capabilities, graphs, drafter = backend.capabilities, config.graph_config, drafting.caches
    ragged = features.offers("ragged")
    warm_up = not capabilities.lazy_capture if config.warm_up is None else config.warm_up
    kernels = "exact mode" if config.exact else f"backend {backend.name!r}"
    wanted = choose_depths(spec, target, drafting, features, kernels)
    depths, calls = wanted.all, _attention_calls(target, drafting, wanted)
    eager = capabilities.uncapturable - ATTENTION_OPS.difference(layer.attention_op for layer in calls)
    mode = _graph_mode(graphs.mode, backend, eager, ragged)
    max_num_seqs = config.max_num_seqs or capabilities.max_num_seqs
    max_model_len = _max_model_len(config, arch)
    token_budget = config.max_num_batched_tokens or max(
        capabilities.max_num_batched_tokens, max_num_seqs * (1 + (spec.depth if spec.adaptive else wanted.first))
    )
    for_prompts = partial(_prompt_graphs, mode, graphs, ragged)
    prompted = for_prompts(token_budget, max_model_len, max_num_seqs, depths)
    sizes = graphs.capture_sizes or hal.CapturePlan.covering(max_num_seqs).sizes
    shapes = [layer.attention_shape for layer in target.specs + drafter.specs if layer.attention_shape]
    recorded = [layer for layer in calls if mode != "piecewise" and layer.attention_op not in eager]
    cuts = len(calls) - len(recorded)
    cuts += sum(arch.eager_calls + drafting.eager_calls * drafting.passes(wanted.height(depth)) for depth in depths)
    latent = {layer.latent_shape for layer in target.specs + drafter.specs if layer.latent_shape}
    asked = hal.Workload(
        dtype=asked_dtype(config, arch),
        block_size=config.block_size or BLOCK_SIZE,
        draft_tokens=depths[-1],
        max_model_len=max_model_len,
        max_num_seqs=max_num_seqs,
        graph_sizes=0 if mode == "none" else len(sizes) + len(prompted),
        attention_shapes=tuple(dict.fromkeys(shapes)),
        graphs_per_size=sum(2 if depth else 1 for depth in depths) + cuts,
        attention_calls_per_size=len(recorded),
        latent_calls=tuple((shape, sum(each.latent_shape == shape for each in recorded)) for shape in sorted(latent)),
        max_num_batched_tokens=token_budget,
        state_size=max((layer.state_size for layer in target.specs + drafter.specs), default=0),
        exact=config.exact,
        features=features.granted or frozenset(),
    )
    work = backend.settle(asked)
    _report_changes(backend, config, asked, work, spec.adaptive)
    if work.dtype not in capabilities.dtypes:
        offered = ", ".join(map(spelt, capabilities.dtypes))
        raise SpecdecError(f"Backend {backend.name!r} has no {spelt(work.dtype)}. Set dtype to one of: {offered}.")

    wanted = wanted.within(work.draft_tokens)
    depths = wanted.all
    max_num_seqs = _max_num_seqs(work, token_budget, 1 + depths[0])
    plans = capture_plans(mode, graphs, max_num_seqs, token_budget, wanted, fewer=warm_up)
    graphed_tokens = min(token_budget, work.prompt_graph_tokens or token_budget)
    prompted = for_prompts(graphed_tokens, work.max_model_len, max_num_seqs, sorted(plans))
    if depths[-1] and not max(plans):
        log.warning("Nothing is drafted: max_num_batched_tokens or max_capture_size leaves no room for a draft.")
    elif spec.asks_for_tree and wanted.trees and plans.keys().isdisjoint(wanted.trees):
        log.warning("Drafts are chains, not trees: max_num_batched_tokens or max_capture_size leaves no room for one.")
    if work.graph_sizes < asked.graph_sizes:
        count = max(min(1, work.graph_sizes), work.graph_sizes - len(prompted))
        plans = {depth: plan.thinned(count) for depth, plan in plans.items()}
        prompted = prompted[: work.graph_sizes - max(len(plan.sizes) for plan in plans.values())]
    reaches = {depth: _reach(drafting, wanted, depth) for depth in plans}
    promises = _affordable(tuple(filter(features.offers, PROMISES)), backend, asked)
    spare_graphs, deepest = _spare(backend, asked, work.graph_sizes * (1 + len(promises)), len(depths))
    forced = [depth for depth in forcing.FORCED_DEPTHS if depth <= min(deepest, token_budget - 1) and not depths[-1]]
    overhang = _overhang(max(work.draft_tokens, *reaches.values()), work.block_size)
    return Settings(
        dtype=work.dtype,
        block_size=work.block_size,
        first_depth=wanted.first,
        prefix_caching=config.enable_prefix_caching,
        max_model_len=work.max_model_len,
        max_num_seqs=max_num_seqs,
        token_budget=token_budget,
        graph_mode=mode,
        plans=plans,
        forced_plans={depth: _forced_plan(plans[0], depth, token_budget) for depth in forced},
        spare_graphs=spare_graphs,
        trees={nodes: height for nodes, height in wanted.trees.items() if nodes in plans},
        reaches=reaches,
        narrows=spec.adaptive and capabilities.free_reads and features.offers("candidates"),
        ragged=ragged,
        prompt_graphs=prompted,
        warm_up=warm_up,
        promises=promises,
        workspace_bytes=work.workspace_bytes,
        sampler_bytes=work.sampler_bytes,
        activation_bytes=max(work.dtype.itemsize, 4 * work.wide_activations),
        cache_layout=_cache_layout(backend, target, drafting, work.max_model_len),
        spare_blocks=1 if capabilities.oversubscribed_blocks else 1 + max_num_seqs * overhang,
    )


def asked_dtype(config: EngineConfig, arch: Architecture) -> torch.dtype:
    """The backend may yet change it."""
    return arch.dtype if config.dtype == "auto" else getattr(torch, config.dtype)


def shortened(settings: Settings, max_model_len: int) -> Settings:
    """The same settings for a shorter context."""
    settings = replace(settings, max_model_len=max_model_len)
    most = settings.pass_tokens if settings.ragged else max_model_len + MAX_CHUNK_PADDING - 1
    return replace(settings, prompt_graphs=tuple(graph for graph in settings.prompt_graphs if graph.tokens <= most))


def _max_model_len(config: EngineConfig, arch: Architecture) -> int:
    if (config.max_model_len or 0) > arch.max_positions:
        raise SpecdecError(
            f"max_model_len {config.max_model_len} is over the {arch.max_positions} positions of {config.model}."
        )
    return config.max_model_len or arch.max_positions


def _reach(drafter: Drafter, depths: Depths, depth: int) -> int:
    own = drafter.reach(depths.height(depth), depth in depths.trees)
    return max(depth, own - 1) if own or depth in depths.trees else 0


def _attention_calls(target: Caches, drafter: Drafter, depths: Depths) -> list[CacheSpec]:
    """The layer of each call, in one step at each of `depths`."""
    passes = [drafter.passes(depths.height(depth)) for depth in depths.all]
    layers = [layer for count in passes for layer in target.specs + drafter.caches.specs * count]
    return [layer for layer in layers if layer.attention_op]


def _affordable(promises: tuple[str, ...], backend: hal.Backend, asked: hal.Workload) -> tuple[str, ...]:
    """Each takes as many graphs again. Where the device is short of them, promises go before any size does."""
    if not (promises and asked.graph_sizes):
        return promises
    sizes = backend.settle(replace(asked, graph_sizes=asked.graph_sizes * (1 + len(promises)))).graph_sizes
    return promises[: max(0, sizes // asked.graph_sizes - 1)]


def _spare(backend: hal.Backend, asked: hal.Workload, sizes: int, depths: int) -> tuple[int, int]:
    """For grammars: the graphs that fit beside `sizes` sizes at each of `depths` depths, and the deepest drafts."""
    wanted = replace(
        asked,
        graph_sizes=sizes * 3 + _FORCED_SIZES * bool(sizes),
        draft_tokens=asked.draft_tokens or max(forcing.FORCED_DEPTHS),
    )
    try:
        work = backend.settle(wanted)
    except hal.HalError:
        return 0, 0
    return max(0, work.graph_sizes - sizes) * depths // 2, work.draft_tokens  # such a graph is in two pieces


def most_forced(depth: int, token_budget: int) -> int:
    """The largest batch that is deepened for forced text."""
    return min(forcing.MOST_TOKENS, token_budget) // (1 + depth)


def _forced_plan(plain: hal.CapturePlan, depth: int, token_budget: int) -> hal.CapturePlan:
    sizes = [min(size, most_forced(depth, token_budget)) * (1 + depth) for size in plain.sizes]
    return hal.CapturePlan(sizes, 1 + depth)


def _graph_mode(mode: str, backend: hal.Backend, eager: frozenset[str], ragged: bool) -> str:
    if mode == "auto" and (eager or not ragged):
        mode = "full_decode_only"
    if mode != "none" and not backend.has_graphs:
        log.info("Backend %r has no graphs, so steps run eagerly.", backend.name)
        return "none"
    if mode in ("full", "full_decode_only") and eager:
        log.info("Backend %r cannot capture %s, so graphs are piecewise.", backend.name, ", ".join(sorted(eager)))
    return mode


def _prompt_graphs(
    mode: str, graphs: GraphConfig, ragged: bool, budget: int, context: int, max_num_seqs: int, depths: Sequence[int]
) -> tuple[Layout, ...]:
    if mode not in ("auto", "full"):
        return ()
    tokens = min(budget, graphs.max_capture_size or budget, prompt_graphs.SMALL_PASS if mode == "auto" else budget)
    if ragged:
        return prompt_graphs.ragged(min(tokens, max_num_seqs * context), max_num_seqs, depths)
    return prompt_graphs.rectangles(min(tokens, context))


def _max_num_seqs(work: hal.Workload, token_budget: int, width: int) -> int:
    """Every running request must be able to decode in every step, which takes at least `width` tokens."""
    if token_budget < width:
        raise SpecdecError(
            f"max_num_batched_tokens ({token_budget}) is under the {width} tokens of one request's step."
        )
    if token_budget // width < work.max_num_seqs:
        log.warning(
            "%d requests run at once, not %d: each takes %d of the %d tokens of a step (max_num_batched_tokens).",
            *(token_budget // width, work.max_num_seqs, width, token_budget),
        )
    return min(work.max_num_seqs, token_budget // width)


def _overhang(reach: int, block_size: int) -> int:
    """The most blocks by which padding or drafts take one row's length past the blocks that it holds."""
    return -(-max(reach + 2, MAX_CHUNK_PADDING) // block_size)


def _cache_layout(backend: hal.Backend, target: Caches, drafter: Drafter, context: int) -> CacheLayout:
    whole, grouped = single_group(target, drafter.caches), lay_out(target, drafter.caches, context)
    if drafter.keeps_blocks or grouped == whole:
        return whole
    if grouped and backend.capabilities.oversubscribed_blocks:
        return grouped
    cause = (
        f"backend {backend.name!r} wants room for every token" if grouped else "other layers differ too much in shape"
    )
    log.info("Layers with a sliding window keep their old blocks: %s.", cause)
    return whole


def _report_changes(
    backend: hal.Backend, config: EngineConfig, asked: hal.Workload, work: hal.Workload, adaptive: bool
) -> None:
    for name, shown in _CHANGEABLE.items():
        before, after = getattr(asked, name), getattr(work, name)
        if before != after:
            defaulted = getattr(config, name, "given") in (None, "auto") or (adaptive and name == "draft_tokens")
            log.log(
                logging.INFO if defaulted else logging.WARNING,
                "Backend %r changed %s from %s to %s to fit the device.",
                *(backend.name, shown, spelt(before), spelt(after)),
            )


def spelt(value: object) -> str:
    return str(value).removeprefix("torch.")
