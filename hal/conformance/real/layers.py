"""Dense, recurrent and routed layers at real widths and in full batches."""

from hal.conformance import dense, recurrent, routed
from hal.conformance.case import real_variants

# 130 requests of two tokens, in slots up to 299.
BATCH = {"width": 2, "slots": list(range(299, 39, -2)), "kept": [at % 3 for at in range(130)], "capacity": 300}
_PROMPT = {"width": 133, "slots": [4], "kept": [131]}
_CONV = {"make": recurrent.conv}
# Among this many widely spread steps, the largest would magnify rounding past the tolerance.
_SCAN = {"make": recurrent.selective_scan, "size": 16, "spread": 0.25}
DELTA = {"make": recurrent.gated_delta, "heads": 32, "key_heads": 16, "key_size": 128, "value_size": 128}
_ROUTE = {"tokens": 300, "count": 8, "margin": 1e-4}

CASES = [
    *real_variants(
        "ops/linear",
        dense.linear,
        {
            "qkv": {"tokens": (1, 16, 70), "inputs": 4096, "outputs": 2048, "fused": "norm bias"},
            "gate-up": {"tokens": (4, 33, 260), "inputs": 896, "outputs": 4864, "fused": "norm gate"},
            "down": {"tokens": (1, 8, 70), "inputs": 18944, "outputs": 512, "fused": "residual"},
            "wide-gate-up": {"tokens": (50, 100), "inputs": 256, "outputs": 6200, "fused": "norm gate"},
            "output": {"tokens": (50, 100), "inputs": 512, "outputs": 4096, "fused": "residual"},
            "vocabulary": {"tokens": (1, 9), "inputs": 64, "outputs": 151936},
            "prompt": {"tokens": (2100,), "inputs": 1024, "outputs": 1024, "fused": "norm residual"},
        },
    ),
    *real_variants("ops/rms_norm", dense.rms_norm, {"width": {"tokens": 300, "size": 7168}}),
    *real_variants("ops/swiglu", dense.swiglu, {"width": {"tokens": 70, "size": 18944}}),
    *real_variants(
        "ops/conv",
        recurrent.passes,
        {"prompt": {**_CONV, **_PROMPT, "channels": 8192}, "130-requests": {**_CONV, **BATCH, "channels": 256}},
    ),
    *real_variants(
        "ops/selective_scan",
        recurrent.passes,
        {
            "verify": {**_SCAN, **recurrent.VERIFY, "channels": 5120, "rank": 160},
            "prompt": {**_SCAN, **_PROMPT, "channels": 256, "rank": 160},
            "130-requests": {**_SCAN, **BATCH, "channels": 64, "rank": 8},
        },
    ),
    *real_variants(
        "ops/gated_delta",
        recurrent.passes,
        {
            "verify": {**DELTA, **recurrent.VERIFY},
            "prompt": {**DELTA, **_PROMPT, "width": 70, "kept": [67]},
            "130-requests": {**DELTA, **BATCH, "heads": 2, "key_heads": 1, "key_size": 32, "value_size": 32},
        },
    ),
    *real_variants(
        "ops/route",
        routed.route,
        {
            "256-in-groups": {
                **_ROUTE,
                **routed.GROUPED,
                "hidden": 7168,
                "experts": 256,
                "groups": 8,
                "kept_groups": 4,
            },
            "128-by-softmax": {**_ROUTE, "hidden": 2048, "experts": 128, "renormalise": True},
        },
    ),
    *real_variants(
        "ops/experts",
        routed.experts,
        {
            "256-experts": {"tokens": (4, 150), "hidden": 128, "inner": 64, "experts": 256, "count": 8},
            "width": {"tokens": (1, 70), "hidden": 2048, "inner": 384, "experts": 4, "count": 2, "residual": True},
            "prompt": {"tokens": (2100,), "hidden": 128, "inner": 64, "experts": 16, "count": 4},
        },
    ),
]
