"""Kernels that declare activations, or the biases of experts or routers, and get them wrong."""

import math
from dataclasses import replace

import pytest
import torch
from torch.nn import functional

import hal
from hal.ops.features import FEATURES
from tests.support.kit import failures, with_kernel

OPS = hal.Ops()


def assert_caught(op, kernel, variant):
    (found,) = failures(with_kernel(op, hal.supports(*FEATURES)(kernel)), f"ops/{op}/{variant}").values()
    assert "differs" in found or "is off by" in found


def misreading(op, misread):
    """The reference, given the fields in `misread(layer)` in place of the layer's own."""
    return lambda x, layer, *rest: getattr(OPS, op)(x, replace(layer, **misread(layer)), *rest)


def activation_with(**fields):
    return lambda layer: {"activation": replace(layer.activation, **fields)}


def gating(gate_of, up_of):
    """gpt-oss's activation with other clamps, each a function of the sums and the limit."""

    def misread(layer):
        def activation(y, gated):
            (gate, up), own = y.chunk(2, -1), layer.activation
            gate = gate_of(gate, own.limit)
            return gate * (own.slope * gate).sigmoid() * up_of(up, own.limit)

        return {"activation": activation}

    return misread


def above(x, limit):
    return x.clamp(max=limit)


def both_ways(x, limit):
    return x.clamp(-limit, limit)


CLAMPED = {
    "no activation": lambda layer: {"activation": None},
    "no slope": activation_with(slope=1.0),
    "no limit": activation_with(limit=math.inf),
    "no shift": activation_with(shift=0.0),
    "gate clamped below": gating(both_ways, lambda up, limit: both_ways(up, limit) + 1),
    "up not clamped below": gating(above, lambda up, limit: above(up, limit) + 1),
    "shift before the clamp": gating(above, lambda up, limit: both_ways(up + 1, limit)),
}


@pytest.mark.parametrize("fault", CLAMPED)
@pytest.mark.parametrize(
    ("op", "variant"),
    [
        ("linear", "activation-clamped"),
        ("linear", "activation-clamped-w8a8"),
        ("experts", "bias-clamped"),
        ("experts", "bias-clamped-mxfp4"),
    ],
)
def test_a_misread_clamp_is_caught(op, variant, fault):
    assert_caught(op, misreading(op, CLAMPED[fault]), f"{variant}/float32")


def plain_relu(layer):
    return {"activation": lambda y, gated: y.relu()}


def exact_gelu(layer):
    return {"activation": lambda y, gated: functional.gelu(y.chunk(2, -1)[0]) * y.chunk(2, -1)[1]}


def overflowing_gelu(layer):
    def activation(y, gated):
        growth = (1.5957691 * (y + 0.044715 * y**3)).exp()
        return y * growth / (1 + growth)

    return {"activation": activation}


def first_experts_biases(layer):
    return {name: getattr(layer, name)[:1].expand_as(getattr(layer, name)) for name in ("gate_up_bias", "down_bias")}


FIELDS = {
    "no activation without a gate": ("linear", CLAMPED["no activation"], "activation-silu/bfloat16"),
    "SiLU for GELU": ("linear", CLAMPED["no activation"], "activation-gelu-gate/bfloat16"),
    "SiLU for quantized GELU": ("linear", CLAMPED["no activation"], "activation-gelu-int4/bfloat16"),
    "GELU by erf": ("linear", exact_gelu, "activation-gelu-gate/float32"),
    "GELU overflows": ("linear", overflowing_gelu, "activation-gelu-large-values/float32"),
    "ReLU not squared": ("linear", plain_relu, "activation-relu2/bfloat16"),
    "SiLU for experts' GELU": ("experts", CLAMPED["no activation"], "activation-gelu/bfloat16"),
    "experts' ReLU not squared": ("experts", plain_relu, "activation-ungated/bfloat16"),
    "quantized experts' ReLU not squared": ("experts", plain_relu, "activation-ungated-nvfp4/bfloat16"),
    "no limit in 16 bits": ("experts", CLAMPED["no limit"], "bias-clamped-mxfp4/bfloat16"),
    "no first bias": ("experts", lambda layer: {"gate_up_bias": None}, "bias/bfloat16"),
    "no second bias": ("experts", lambda layer: {"down_bias": None}, "bias-clamped-mxfp4/bfloat16"),
    "one expert's biases for all": ("experts", first_experts_biases, "bias-ungated/bfloat16"),
    "no router bias": ("route", lambda layer: {"logit_bias": None}, "logit-bias/bfloat16"),
    "router bias only in the choice": (
        "route",
        lambda layer: {"logit_bias": None, "bias": layer.bias + layer.logit_bias},
        "logit-bias-sigmoid/bfloat16",
    ),
}


@pytest.mark.parametrize("fault", FIELDS)
def test_a_misread_field_is_caught(fault):
    op, misread, variant = FIELDS[fault]
    assert_caught(op, misreading(op, misread), variant)


def residual_before_the_activation(x, layer, residual):
    return layer.activation(OPS.linear(x, replace(layer, activation=None), residual), False)


def bias_without_its_share(x, layer, chosen, shares, residual):
    y = OPS.experts(x, replace(layer, down_bias=torch.zeros_like(layer.down_bias)), chosen, shares, residual)
    return y + layer.down_bias[chosen].sum(1)


def whole_tiles_of_128_only(x, layer, *rest):
    return OPS.experts(x * (torch.arange(x.shape[1]) < x.shape[1] // 128 * 128), layer, *rest)


@pytest.mark.parametrize(
    ("op", "kernel", "variant"),
    [
        ("linear", residual_before_the_activation, "activation-relu2/bfloat16"),
        ("experts", bias_without_its_share, "bias/bfloat16"),
        pytest.param("experts", whole_tiles_of_128_only, "real-mxfp4-2880-hidden/bfloat16", marks=pytest.mark.slow),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_a_wrong_kernel_is_caught(op, kernel, variant):
    assert_caught(op, kernel, variant)
