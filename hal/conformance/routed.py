"""Cases for `route` and `experts`."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from hal.conformance.case import variants
from hal.conformance.rig import REFERENCE, Rig, require, widened
from hal.ops.arithmetic import wide
from hal.ops.types import Activation, Experts, Router


def route(
    rig: Rig,
    tokens: int,
    hidden: int,
    experts: int,
    sigmoid: bool = False,
    margin: float = 0,
    biased: bool = False,
    **options: Any,
) -> None:
    """The last token is NaN, which must spoil neither its choice's range nor any other token.

    Among many tokens, rounding would decide some choices. Those that are closer than `margin` are left out.
    """
    bias = wide(rig.randn(experts, scale=0.3, mean=-1)) if sigmoid else None  # Most merits are below zero.
    if biased:
        options["logit_bias"] = wide(rig.randn(experts))
    router = Router(rig.randn(experts, hidden, scale=hidden**-0.5), bias=bias, **options)
    x = rig.randn(tokens + 1, hidden)
    if margin:
        x = x[_closest_call(*widened((x, router))) > margin]
    x[-1] = torch.nan
    chosen, shares = rig.ops.route(*rig.input((x, router)))
    chosen, shares = rig.result(chosen, torch.int32), rig.result(shares, wide(x).dtype)
    expected = REFERENCE.route(*widened((x[:-1], router)))
    rig.same("The choice", chosen[:-1], expected[0])
    rig.close_to("The shares", shares[:-1], expected[1])
    spoiled = chosen[-1].tolist()
    require(len(set(spoiled) & set(range(experts))) == router.count, f"The experts of a NaN token are {spoiled}.")


def _closest_call(x: Tensor, router: Router) -> Tensor:
    """For each token, the least gap between two experts, or two groups, whose order decides its choice."""
    logits = functional.linear(x, router.weight, router.logit_bias)
    merits = logits if router.bias is None else logits.sigmoid() + router.bias
    ranked = [merits.gather(1, REFERENCE.route(x, replace(router, count=router.count + 1))[0].long())]
    if router.kept_groups < router.groups:
        groups = merits.unflatten(1, (router.groups, -1)).topk(2).values.sum(-1)
        ranked.append(groups.topk(router.kept_groups + 1).values[:, -2:])
    return torch.cat([-each.diff() for each in ranked], 1).amin(1)


def random_choice(rig: Rig, tokens: int, experts: int, count: int) -> Tensor:
    """No token chooses expert 1, and every token chooses the last."""
    merits = torch.rand(tokens, experts, generator=rig.generator)
    merits[:, 1], merits[:, -1] = -1, 2
    return merits.topk(count).indices.gather(1, torch.stack([rig.shuffled(count) for _ in range(tokens)])).int()


def with_biases(rig: Rig, layer: Experts) -> Experts:
    """Those of expert 1, which `random_choice` leaves out, are NaN."""
    first, second = (rig.randn(*weight.shape[:2], scale=0.5) for weight in (layer.gate_up, layer.down))
    first[1] = second[1] = torch.nan
    return replace(layer, gate_up_bias=first, down_bias=second)


def experts(
    rig: Rig,
    tokens: tuple[int, ...],
    hidden: int,
    inner: int,
    experts: int,
    count: int,
    residual: bool = False,
    activation: Activation | None = None,
    gated: bool = True,
    biased: bool = False,
) -> None:
    """The expert that no token chooses has weights of NaN."""
    gate_up = rig.randn(experts, (1 + gated) * inner, hidden, scale=hidden**-0.5)
    layer = Experts(gate_up, rig.randn(experts, hidden, inner, scale=inner**-0.5), activation=activation, gated=gated)
    layer.gate_up[1] = layer.down[1] = torch.nan
    layer = with_biases(rig, layer) if biased else layer
    packed = rig.ops.pack_experts(rig.input(layer))
    for rows in tokens:
        chosen = random_choice(rig, rows, experts, count)
        x, shares = rig.randn(rows, hidden), wide(rig.randn(rows, count)).sigmoid()
        rest = chosen, shares, rig.randn(rows, hidden, scale=0.5) if residual else None
        actual = rig.result(rig.ops.experts(rig.input(x), packed, *rig.input(rest)))
        rig.close_to(f"The output of {rows} tokens", actual, REFERENCE.experts(*widened((x, layer, *rest))))


GROUPED = {"sigmoid": True, "renormalise": True, "scale": 2.5}

CASES = [
    *variants(
        "ops/route",
        route,
        {
            "odd-softmax": {"tokens": 17, "hidden": 75, "experts": 5, "count": 3},
            "renormalised": {"tokens": 2, "hidden": 640, "experts": 32, "count": 8, "renormalise": True},
            "sigmoid": {"tokens": 3, "hidden": 64, "experts": 10, "count": 1, "sigmoid": True},
            "groups": {"tokens": 9, "hidden": 64, "experts": 15, "count": 4, "groups": 5, "kept_groups": 2, **GROUPED},
        },
        each_dtype=True,
    ),
    *variants(
        "ops/experts",
        experts,
        {
            "few-tokens": {"tokens": (1, 4), "hidden": 160, "inner": 48, "experts": 8, "count": 2},
            "odd-residual": {"tokens": (3, 19), "hidden": 43, "inner": 21, "experts": 6, "count": 3, "residual": True},
            "prompt": {"tokens": (40, 70), "hidden": 32, "inner": 32, "experts": 4, "count": 2},
        },
        each_dtype=True,
    ),
]
