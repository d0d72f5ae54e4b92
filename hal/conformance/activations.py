"""Cases for activations other than SwiGLU, and for the biases of experts and routers."""

from hal.conformance import dense, quantized, routed
from hal.conformance.case import real_cases, small_cases
from hal.conformance.quantized import FORMATS
from hal.ops.types import Activation

_GELU, _RELU2 = Activation("gelu_tanh"), Activation("relu2")
# gpt-oss's, but with a limit that many products of the usual size reach.
_CLAMPED = Activation("silu", slope=1.702, limit=1.25, shift=1.0)

_ODD = {"tokens": (1, 5, 70), "inputs": 75, "outputs": 37}
_CODED = {"tokens": (1, 5, 70), "inputs": 352, "outputs": 37}
_FEW = {"tokens": (1, 4, 70), "hidden": 160, "inner": 96, "experts": 4}
_UNGATED = {"activation": _RELU2, "gated": False}  # Nemotron-H's
_GPT_OSS = {"activation": _CLAMPED, "biased": True}
_BOTH, _CODED_EXPERTS = "expert_activation expert_bias", "quantized quantized_experts"

CASES = [
    *small_cases(
        "ops/linear",
        dense.linear,
        "activation",
        {
            "activation-gelu-gate": {"activation": _GELU, "fused": "norm gate", "inputs": 64, "outputs": 80},
            "activation-gelu-large-values": {"activation": _GELU, "fused": "bias", "scale": 40},  # exp overflows
            "activation-relu2": {"activation": _RELU2, "fused": "norm bias residual"},
            "activation-silu": {"activation": Activation("silu")},
            "activation-clamped": {"activation": _CLAMPED, "fused": "norm bias gate residual"},
        },
        **_ODD,
    ),
    *real_cases(
        "ops/linear",
        dense.linear,
        "activation",
        {
            "activation-gelu-gate": {"activation": _GELU, "fused": "norm gate", "inputs": 640, "outputs": 2048},
            "activation-relu2": {"activation": _RELU2, "fused": "norm", "inputs": 2688, "outputs": 928},
        },
        tokens=(1, 16, 150),
    ),
    *small_cases(
        "ops/linear",
        quantized.linear,
        "activation quantized",
        {
            "activation-gelu-int4": {"weights": FORMATS["int4-32-offsets"], "activation": _GELU, "fused": "norm gate"},
            "activation-relu2-fp8": {"weights": FORMATS["fp8"], "activation": _RELU2, "fused": "bias residual"},
            "activation-clamped-w8a8": {"weights": FORMATS["w8a8"], "activation": _CLAMPED, "fused": "bias gate"},
        },
        **_CODED,
    ),
    *small_cases(
        "ops/experts",
        routed.experts,
        "expert_activation",
        {"activation-gelu": {"activation": _GELU}, "activation-ungated": {**_UNGATED, "hidden": 43, "inner": 21}},
        **_FEW,
        count=2,
    ),
    *small_cases("ops/experts", routed.experts, "expert_bias", {"bias": _FEW}, count=2, biased=True),
    *small_cases(
        "ops/experts",
        routed.experts,
        _BOTH,
        {"bias-clamped": {**_GPT_OSS, "residual": True}, "bias-ungated": {**_UNGATED, "biased": True}},
        tokens=(3, 40),
        hidden=43,
        inner=21,
        experts=6,
        count=3,
    ),
    *real_cases(
        "ops/experts",
        routed.experts,
        _BOTH,
        {"bias-clamped": {"tokens": (1, 16, 300), "hidden": 320, "inner": 192, "experts": 32, "count": 4}},
        **_GPT_OSS,
    ),
    *small_cases(
        "ops/experts",
        quantized.experts,
        f"expert_activation {_CODED_EXPERTS}",
        {
            "activation-ungated-nvfp4": {"weights": FORMATS["nvfp4"], **_UNGATED},
            "activation-gelu-fp8": {"weights": FORMATS["fp8"], "activation": _GELU, "hidden": 256},
        },
        **_FEW,
    ),
    *small_cases(
        "ops/experts",
        quantized.experts,
        f"{_BOTH} {_CODED_EXPERTS}",
        {"bias-clamped-mxfp4": {"weights": FORMATS["mxfp4"], **_GPT_OSS, **_FEW}},
    ),
    *real_cases(
        "ops/experts",
        quantized.experts,
        f"{_BOTH} {_CODED_EXPERTS}",
        # gpt-oss's widths are no multiple of 128.
        {"mxfp4-2880-hidden": {"hidden": 2880, "inner": 192}, "mxfp4-2880-inner": {"hidden": 192, "inner": 2880}},
        weights=FORMATS["mxfp4"],
        tokens=(1, 4, 70),
        experts=4,
        **_GPT_OSS,
    ),
    *small_cases(
        "ops/route",
        routed.route,
        "router_bias",
        {
            "logit-bias": {"tokens": 17, "hidden": 75, "experts": 5, "count": 3},
            "logit-bias-sigmoid": {"tokens": 3, "hidden": 64, "experts": 10, "count": 2, **routed.GROUPED},
        },
        biased=True,
    ),
    *real_cases(
        "ops/route",
        routed.route,
        "router_bias",
        {"logit-bias": {"tokens": 300, "hidden": 2880, "experts": 128, "count": 4, "renormalise": True}},
        biased=True,
        margin=1e-4,
    ),
]
