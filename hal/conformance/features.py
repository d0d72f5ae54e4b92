"""Cases for the op features, small and at real sizes."""

from dataclasses import replace

from hal.conformance import dense, latent, paged, ragged, recurrent, tokens
from hal.conformance.case import Case, Table, real_cases, small_cases, variants
from hal.conformance.graphs import guarded
from hal.conformance.paged import GROUPED, edges, past_one_block
from hal.conformance.ragged import PADDING, Call
from hal.conformance.real import attention, caches, graphs, layers
from hal.conformance.real import tokens as real_tokens
from hal.conformance.real.pages import FAR, Expanded, Grouped, Latent
from hal.conformance.real.tokens import QWEN, token_edges

_PADDED = {"lengths": edges(3), "width": 3, "padding": 2}
_DEEPSEEK = {"shape": (4, 512, 64), "block_size": 16}
_SPLIT: Table = {
    "split-padded": {**_DEEPSEEK, **_PADDED},
    "split-odd-sizes": {"shape": (3, 24, 6), "block_size": 5, "lengths": lambda block: [19, block + 45], "width": 19},
}
_DELTA = {"make": recurrent.gated_delta, "heads": 4, "key_heads": 2, "key_size": 128, "value_size": 64}
_PROMISES: dict[str, tokens.Options] = {
    "greedy": {"temperature": [0], "top_k": [0, 2], "top_p": [1, 0.5, 0.9]},
    "small_top_k": {"temperature": [1, 0, 0.6, 2], "top_k": [128, 3, 20], "top_p": [1, 0.9], "min_p": [0, 0, 0.1]},
}

_CHUNKS = [(1, 40), PADDING, (37, 37), (4, 17), (19, 70), PADDING]
_RAGGED: Table = {
    "ragged-mixed": {"call": Call(_CHUNKS, (3, 2))},
    "ragged-in-graph": {"call": Call(_CHUNKS, (0, 9), in_graph=True)},
}
_GROUPED, _LATENT, _EXPANDED = Grouped(4, 2, 64), Latent(4, 64, 32), Expanded(3, 64, 32, unturned=32, value=16)


def _promises(feature: str) -> list[Case]:
    name, common = f"promised-{feature.replace('_', '-')}", {"options": _PROMISES[feature], "promise": feature}
    draft = {"rows": 1, "pending": 2, "size": 3001, "columns": 2003}
    real = {"rows": 2, "size": QWEN, "lead": 6, "leaders": token_edges(QWEN)}
    return [
        *small_cases(
            "ops/sample", tokens.sample, feature, {f"{name}-ties": {"tied": True}, f"{name}-draft": draft}, **common
        ),
        *variants("ops/sample", tokens.sample_nan, {f"{name}-nan": common}, features=(feature,)),
        *real_cases("ops/sample", real_tokens.sample, feature, {name: real}, **common),
    ]


CASES = [
    *small_cases(
        "ops/add_rms_norm",
        dense.add_rms_norm,
        "add_rms_norm",
        {
            "odd-large-values": {"tokens": 19, "size": 75, "scale": 300},
            "one-row-large-eps": {"tokens": 1, "size": 1152, "scale": 0.03, "eps": 2**-10},
        },
    ),
    *real_cases("ops/add_rms_norm", dense.add_rms_norm, "add_rms_norm", {"width": {"tokens": 300, "size": 7168}}),
    *small_cases(
        "ops/prepare_rope",
        paged.rope_cache,
        "prepared_rope",
        {"padded": {"normed": True}, "partial-rotary": {"turning": 32}, "no-rotary": {"turning": 0}},
        **GROUPED,
        **_PADDED,
        prepared=True,
    ),
    *small_cases(
        "ops/prepare_rope", latent.latent_cache, "prepared_rope", {"latent": _SPLIT["split-padded"]}, prepared=True
    ),
    *real_cases(
        "ops/prepare_rope",
        caches.write,
        "prepared_rope",
        {"far-slots": {"layer": Grouped(4, 2, 64, prepared=True), "lengths": [300, 77], "width": 70, "slots": 2 * FAR}},
    ),
    *small_cases("ops/latent_cache", latent.latent_cache, "split_latent_cache", _SPLIT, split=True),
    *real_cases(
        "ops/latent_cache",
        caches.write,
        "split_latent_cache prepared_rope",
        {"split-far-slots": {"lengths": [300, 77], "width": 70, "slots": FAR}},
        layer=Latent(16, split=True, prepared=True),
    ),
    *small_cases(
        "ops/latent_attention",
        latent.latent_attention,
        "split_latent_cache",
        {
            **_SPLIT,
            "split-decode-3-heads": {"shape": (3, 512, 64), "block_size": 16, "lengths": edges(1), "width": 1},
            "split-shared-blocks": {**_DEEPSEEK, "lengths": past_one_block, "width": 4, "shared": True},
        },
        split=True,
    ),
    *real_cases(
        "ops/latent_attention",
        attention.attention,
        "split_latent_cache",
        {
            "split-decode": {"layer": Latent(128, split=True), "lengths": [4100, 1025], "width": 1},
            "split-verify": {"lengths": [3100, 1026, 7], "width": 4, "slots": FAR},
            "split-chunk": {"lengths": [2600], "width": 70},
            "split-70-requests": {"lengths": attention.mixed_lengths(70, 2), "width": 2},
        },
        layer=Latent(16, split=True),
    ),
    *map(
        guarded,
        real_cases(
            "graphs/lengths",
            graphs.new_lengths,
            "split_latent_cache",
            {"split-latent": {"layer": Latent(16, split=True), "width": 2}},
        ),
    ),
    *small_cases(
        "ops/gated_delta",
        recurrent.passes,
        "delta_state",
        {"own-state-step": recurrent.STEP, "own-state-verify": recurrent.VERIFY, "own-state-prompt": recurrent.PROMPT},
        **_DELTA,
        own_state=True,
    ),
    *real_cases(
        "ops/gated_delta",
        recurrent.passes,
        "delta_state",
        {
            "own-state-verify": recurrent.VERIFY,
            "own-state-prompt": {"width": 70, "slots": [4, 1], "kept": [67, 0]},
            "own-state-130-requests": {**layers.BATCH, "heads": 2, "key_heads": 1, "key_size": 32, "value_size": 32},
        },
        **layers.DELTA,
        own_state=True,
    ),
    *(case for feature in _PROMISES for case in _promises(feature)),
    *small_cases("ops/rope_cache", ragged.write, "ragged", _RAGGED, layer=_GROUPED),
    *small_cases("ops/latent_cache", ragged.write, "ragged", _RAGGED, layer=_LATENT),
    *small_cases(
        "ops/prepare_rope", ragged.write, "ragged prepared_rope", _RAGGED, layer=Grouped(4, 2, 64, prepared=True)
    ),
    *small_cases(
        "ops/attention",
        ragged.attention,
        "ragged",
        {
            **_RAGGED,
            "ragged-sliding": {"call": Call(_CHUNKS, (3, 2)), "layer": Grouped(3, 1, 64, window=9)},
            "ragged-all-padding": {"call": Call([PADDING] * 2, (3, 5), in_graph=True)},
        },
        layer=_GROUPED,
    ),
    *real_cases(
        "ops/attention",
        ragged.attention,
        "ragged",
        {
            "ragged-chunks": {"call": Call([(40, 2600), (1, 1025)], (3, 2)), "layer": Grouped(28, 4, 128)},
            "ragged-prompt": {"call": Call([(1100, 1200), (2, 70)], (1, 0)), "layer": Grouped(2, 1, 128)},
            "ragged-140-requests": {"call": Call([(1 + at % 3, 3 + 37 * at % 90) for at in range(140)], (0, 0))},
        },
        layer=_GROUPED,
    ),
    *small_cases("ops/latent_attention", ragged.attention, "ragged", _RAGGED, layer=_LATENT),
    *real_cases(
        "ops/latent_attention",
        ragged.attention,
        "ragged",
        {"ragged-chunks": {"call": Call([(9, 2100), (1, 1025)], (3, 2)), "layer": Latent(16)}},
    ),
    *small_cases(
        "ops/expanded_attention",
        attention.attention,
        "expanded_attention",
        {"prompt": {"lengths": [37], "width": 37}, "chunks": {"lengths": [19, 70, 33], "width": 19}},
        layer=_EXPANDED,
    ),
    *small_cases(
        "ops/expanded_attention",
        attention.attention,
        "expanded_attention split_latent_cache",
        {"split": {"layer": replace(_EXPANDED, split=True), "lengths": [19, 70], "width": 19}},
    ),
    *real_cases(
        "ops/expanded_attention",
        attention.attention,
        "expanded_attention",
        {
            "chunk": {"layer": Expanded(4), "lengths": [1300], "width": 200},
            "128-heads": {"layer": Expanded(128), "lengths": [140], "width": 3},
        },
    ),
    *small_cases("ops/expanded_attention", ragged.attention, "expanded_attention ragged", _RAGGED, layer=_EXPANDED),
    *real_cases(
        "ops/expanded_attention",
        ragged.attention,
        "expanded_attention ragged",
        {"ragged-chunks": {"call": Call([(3, 1030), (180, 600)], (2, 0)), "layer": Expanded(2)}},
    ),
    *(
        guarded(case)
        for name, layer, features in (
            ("ragged", _GROUPED, ("ragged",)),
            ("ragged-latent", _LATENT, ("ragged",)),
            ("ragged-expanded", _EXPANDED, ("ragged", "expanded_attention")),
        )
        for case in variants("graphs/lengths", ragged.new_offsets, {name: {"layer": layer}}, features=features)
    ),
]
