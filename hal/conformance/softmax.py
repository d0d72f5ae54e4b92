"""Cases for attention with sinks and with a soft cap."""

from dataclasses import replace

from hal.conformance import fp8_cache, paged, ragged
from hal.conformance.case import Case, real_cases, small_cases, variants
from hal.conformance.graphs import guarded
from hal.conformance.masks import BIDIRECTIONAL, Mask, Softmax
from hal.conformance.paged import GROUPED, edges
from hal.conformance.ragged import PADDING, Call
from hal.conformance.real import attention, graphs
from hal.conformance.real.pages import Grouped

# A sink matters only if it is near the log of its row's sum, which is about 3 in a short request and 10 in a long one.
_SINKS, _LONG_SINKS = (3.0, -1.0, 5.0, 1.5, 4.0), (10.0, 2.0, 11.5, 6.0, 8.5, 9.5, -1.0)
_CHUNKS = Call([(1, 40), PADDING, (37, 37), (19, 70)], (3, 2))


def _cases(feature: str, softmax: Softmax, long: Softmax, layer: Grouped) -> list[Case]:
    """The feature with each other one and, on a `layer` of a model that has it, with the `long` softmax."""
    layer = replace(layer, softmax=long)
    small = Grouped(4, 2, 64, window=30, softmax=softmax)

    def beside(other: str, **keywords: object) -> list[Case]:
        check = fp8_cache.attention if other == "fp8_cache" else paged.attention
        table = {f"{feature}-{other.removesuffix('_cache')}": keywords}
        return small_cases("ops/attention", check, f"{feature} {other}", table, **GROUPED, softmax=softmax)

    replayed = {feature: {"layer": Grouped(4, 2, 64, softmax=long), "width": 2}}
    return [
        *small_cases(
            "ops/attention",
            paged.attention,
            feature,
            {
                f"{feature}-decode": {"lengths": edges(1), "width": 1, "padding": 1},
                f"{feature}-verify-window": {"lengths": edges(4), "width": 4, "window": 7, "padding": 2},
                f"{feature}-prompt": {"shape": (3, 1, 128), "lengths": lambda block: [37, block + 45], "width": 37},
            },
            **GROUPED,
            softmax=softmax,
        ),
        *beside("tree", lengths=lambda block: [11, 2 * block + 9], width=3, window=13, mask=Mask(span=11)),
        *beside("bidirectional", lengths=edges(4), width=4, mask=BIDIRECTIONAL),
        *beside("fp8_cache", lengths=edges(4), width=4),
        *small_cases(
            "ops/attention",
            ragged.attention,
            f"{feature} ragged",
            {f"{feature}-ragged": {"layer": small, "call": _CHUNKS}},
        ),
        *real_cases(
            "ops/attention",
            attention.attention,
            feature,
            {
                f"{feature}-decode": {"layer": replace(layer, window=None), "lengths": [3100, 1025, 7], "width": 1},
                f"{feature}-verify-window": {"layer": layer, "lengths": [2100, 130], "width": 4},
                f"{feature}-chunk": {"layer": Grouped(4, 2, layer.size, softmax=long), "lengths": [1300], "width": 150},
            },
        ),
        *map(guarded, variants("graphs/lengths", graphs.new_lengths, replayed, features=(feature,))),
    ]


CASES = [
    *_cases("sinks", Softmax(_SINKS), Softmax(_LONG_SINKS), Grouped(64, 8, 64, window=128)),  # gpt-oss
    *_cases("softcap", Softmax(softcap=2.0), Softmax(softcap=8.0), Grouped(8, 4, 256, window=1024)),  # Gemma 2
    # In these, a plain exponential would overflow float32.
    *small_cases(
        "ops/attention",
        paged.attention,
        "sinks",
        {"sinks-extreme": {**GROUPED, "lengths": edges(2), "width": 2, "softmax": Softmax((200.0, -200.0, 2.0))}},
    ),
    *small_cases(
        "ops/attention",
        paged.attention,
        "softcap",
        {"softcap-saturated": {**GROUPED, "lengths": edges(2), "width": 2, "sharpness": 128}},
        softmax=Softmax(softcap=4.0),
    ),
    *small_cases(
        "ops/attention",
        paged.attention,
        "sinks softcap",
        {"sinks-softcap": {**GROUPED, "lengths": edges(3), "width": 3, "softmax": Softmax(_SINKS, 2.0)}},
    ),
]
