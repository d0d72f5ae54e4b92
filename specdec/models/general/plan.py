"""Studying a model's code on a skeleton: whether it can run, and which of its modules our ops will stand for."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_utils import local_torch_dtype

import hal
from specdec.common import checks
from specdec.models.general import UnsupportedError, probes
from specdec.models.general.check import TOKENS, Check
from specdec.models.general.classes import BUILDING, Anatomy, context_limit, is_within, tunes_temperature
from specdec.models.general.skeleton import Call, Skeleton
from specdec.models.general.survey import AttentionCall, survey_attention


@dataclass(frozen=True, kw_only=True)
class Plan:
    """Modules go by their paths."""

    anatomy: Anatomy
    hidden: int
    vocabulary: int
    tied: bool
    embedding_scale: float
    max_positions: int
    layers: Sequence[str]
    plain_stream: bool  # each layer's input is one vector of `hidden` for each token, as heads want it
    attention: Sequence[AttentionCall]
    used: frozenset[str]  # the trunk's modules, and those others that text passes through
    linears: Sequence[tuple[str, ...]]  # those that are called in a row on one input are together
    norms: Mapping[str, probes.NormForm]
    mlps: Mapping[str, probes.MlpForm]
    experts: Mapping[str, tuple[hal.Activation, int]]  # with how many of them a token uses
    eager: Mapping[str, str]  # blocks that no graph can hold, each with the cause. "" is the whole model.


def study(config: Any) -> Plan:
    """Raises `UnsupportedError`, or whatever the model's own code does."""
    with BUILDING, local_torch_dtype(torch.float32), torch.device("cpu"), torch.inference_mode(False), torch.no_grad():
        return _study(config)


def _study(config: Any) -> Plan:
    skeleton, text = Skeleton(config), config.get_text_config(decoder=True)
    anatomy, modules = skeleton.anatomy, skeleton.modules
    experts = _stub_experts(skeleton)
    calls = survey_attention(skeleton)
    limit = min([context_limit(text), *(call.chunk for call in calls if call.chunk)])
    check = Check(skeleton, calls, limit)
    counts = any(TOKENS in skeleton.counted[call.module] for call in calls)
    check.run()
    if counts and not tunes_temperature(text):
        raise UnsupportedError("its attention counts positions for itself, and would miss those in the cache")
    eager = _eager_blocks(skeleton, calls, check.trace)
    borrowed = frozenset(skeleton.borrowed)  # before the probes, which read weights too
    if (scale := probes.embedding_scale(skeleton)) is None or {anatomy.embedding, anatomy.head} & borrowed:
        raise UnsupportedError("it does more with its token embedding or output head than look up, scale and multiply")

    vocabulary, hidden = modules[anatomy.embedding].weight.shape
    if modules[anatomy.head].weight.shape != (vocabulary, hidden):
        raise UnsupportedError("its output head and its token embedding differ in shape")
    ours = [call for call in check.trace if call.path not in (*borrowed, anatomy.head)]
    used = {path for path in modules if is_within(path, anatomy.trunk)} | {call.path for call in check.trace}
    linears = {path for path in used - {*borrowed, anatomy.head} if probes.is_linear(skeleton, modules[path])}
    products = [call for call in ours if call.path in linears]
    mlps = _mlps(skeleton, ours, products)
    fused = {path for form in mlps.values() for path in (*form.first, form.down)}
    streams = [layer_input(call.args, call.kwargs).shape for call in check.trace if call.path in skeleton.layers]
    return Plan(
        anatomy=anatomy,
        hidden=hidden,
        vocabulary=vocabulary,
        tied=skeleton.tied,
        embedding_scale=scale,
        max_positions=limit,
        layers=skeleton.layers,
        plain_stream=len(streams) == len(skeleton.layers)
        and {(each[0], *each[2:]) for each in streams} == {(1, hidden)},
        attention=calls,
        used=frozenset(used),
        linears=_siblings(products, [path for path in modules if path in linears and path not in fused]),
        norms={call.path: form for call in ours if (form := probes.norm_form(skeleton, call))},
        mlps=mlps,
        experts={call.path: (experts[call.path], _chosen(call)) for call in ours if call.path in experts},
        eager=eager,
    )


def layer_input(args: Sequence[Any], kwargs: Mapping[str, Any]) -> Tensor:
    return args[0] if args else kwargs["hidden_states"]


def _stub_experts(skeleton: Skeleton) -> dict[str, hal.Activation]:
    """Those that our op will run. transformers' own loop over them would only slow the study."""
    found = {}
    for path, module in skeleton.modules.items():
        if is_within(path, skeleton.anatomy.trunk) and (activation := probes.experts_activation(skeleton, module)):
            found[path], module.forward = activation, lambda x, *_, **__: x.roll(1, -1)
    return found


def _chosen(call: Call) -> int:
    return checks.integer(
        "The number of experts for a token", [*call.args, *call.kwargs.values()][1].shape[-1], 1, 1024
    )


def _eager_blocks(skeleton: Skeleton, calls: Sequence[AttentionCall], trace: Sequence[Call]) -> dict[str, str]:
    """Around each host read, the outermost module with no attention in it, if its results have fixed shapes."""
    blocks: dict[str, str] = {}
    varying = {call.path for call in trace if not _has_a_row_for_each_token(call.output)}
    for running, what in skeleton.host_reads:
        apart = (path for path in running if path and not any(is_within(call.module, path) for call in calls))
        cause = f"{what[0].lower()}{what[1:]} in {type(skeleton.modules[running[-1]]).__name__}"
        block = next(apart, "")
        blocks.setdefault("" if block in varying else block, cause)
    return {"": blocks[""]} if "" in blocks else blocks


def _has_a_row_for_each_token(output: Any) -> bool:
    parts = output if isinstance(output, tuple) else (output,)
    return all(x is None or (isinstance(x, Tensor) and TOKENS in x.shape[:2]) for x in parts)


def _mlps(skeleton: Skeleton, calls: Sequence[Call], products: Sequence[Call]) -> dict[str, probes.MlpForm]:
    by_parent = defaultdict(list)
    for call in products:
        by_parent[_parent(call.path)].append(call)
    parents = (call for call in calls if call.path in by_parent)
    return {call.path: form for call in parents if (form := probes.mlp_form(skeleton, call, by_parent[call.path]))}


def _siblings(products: Sequence[Call], paths: Sequence[str]) -> list[tuple[str, ...]]:
    """`paths`, in groups that read one tensor, such as the projections of queries, keys and values."""
    inputs = defaultdict(list)
    for call in products:
        inputs[call.path].append(id(call.args[0]))
    groups = defaultdict(list)
    for path in paths:
        groups[(_parent(path), *inputs[path]) if len(inputs[path]) == 1 else path].append(path)
    return list(map(tuple, groups.values()))


def _parent(path: str) -> str:
    return path.rpartition(".")[0]
