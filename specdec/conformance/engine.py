"""Cases for the whole engine on tiny random models: drafters, graphs, padding and chunks change no output."""

import json
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import hal
from hal.conformance.case import Case, real_variants
from hal.conformance.graphs import require_graphs
from hal.conformance.rig import TOLERANCE, Rig, Unsupported, dtype_name, require
from specdec.conformance.comparison import require_full_steps, require_same
from specdec.llm import LLM
from specdec.outputs import CompletionOutput
from specdec.sampling import MAX_LOGPROBS, SamplingParams

VOCABULARY = MAX_LOGPROBS  # so that an output can report every token's log-probability
DRAFT_TOKENS, SEATS, CONTEXT = 3, 4, 160
# One more request than seats, ending at different times. A prompt has a verify step's width, and one crosses 128.
PROMPT_LENGTHS = (DRAFT_TOKENS + 1, 1, 122, 30, 13)
PARAMS = [
    SamplingParams(temperature=temperature, seed=seed, max_tokens=count, ignore_eos=True, logprobs=VOCABULARY)
    for seed, (temperature, count) in enumerate([(0, 22), (1, 9), (0.7, 14), (0, 6), (1.3, 20)])
]


@dataclass(frozen=True)
class Drafter:
    method: str
    config: Mapping[str, Any] | None = None  # its config.json, as changes to the target's
    always_right: bool = False
    tree_nodes: int | None = None


def _padded(drafts: int | None = None) -> dict[str, Any]:
    return {"graph_config": {"mode": "full_decode_only", "capture_sizes": [SEATS * (1 + (drafts or DRAFT_TOKENS))]}}


_EAGLE = {"num_hidden_layers": 1, "draft_vocab_size": 15, "eagle_aux_hidden_state_layer_ids": [0, 1]}
# Dummy weights are seeded by name, so a draft model with the target's config is the target.
DRAFTERS = {
    "plain": None,
    "ngram": Drafter("ngram"),
    "draft-model": Drafter("draft_model", {}, always_right=True),
    "weak-draft-model": Drafter("draft_model", {"num_hidden_layers": 1}),
    "eagle3": Drafter("eagle3", _EAGLE),
}
_BLOCK = {
    "architectures": ["DFlashDraftModel"],
    "model_type": "qwen3",
    "num_hidden_layers": 1,
    "use_sliding_window": False,
    "block_size": 6,
    "dflash_config": {"mask_token_id": 0, "target_layer_ids": [0]},
}
# These run in padded graphs alone.
MORE_DRAFTERS = {
    "suffix": Drafter("suffix"),
    "dflash": Drafter("dflash", _BLOCK),
    "dflash-tree": Drafter("dflash", _BLOCK, tree_nodes=7),
    "eagle3-tree": Drafter("eagle3", _EAGLE, tree_nodes=7),
}
SETUPS: dict[str, dict[str, Any]] = {
    **{mode: {"graph_config": {"mode": mode}} for mode in ("none", "piecewise", "full_decode_only", "auto", "full")},
    "padded": _padded(),
    "chunked-prefill": {"max_num_batched_tokens": 24},
}

# The second layer sees two tokens, so that a length off by one changes the token.
_WINDOWED: dict[str, Any] = {
    "model_type": "qwen2",
    "use_sliding_window": True,
    "sliding_window": 2,
    "max_window_layers": 1,
}
# The families that are run with their own MTP heads, as changes to the config, at their published head sizes.
_EVERY_EXPERT = {"n_routed_experts": 4, "num_experts_per_tok": 4}  # since rounding may change a choice among them
MTP_FAMILIES: dict[str, dict[str, Any]] = {
    "deepseek": {
        **_EVERY_EXPERT,
        "model_type": "deepseek_v3",
        "num_key_value_heads": 4,
        "head_dim": 64,
        "q_lora_rank": 64,
        "first_k_dense_replace": 1,
        "moe_intermediate_size": 32,
        "n_group": 1,
        "topk_group": 1,
    },
    "qwen3.5": {
        "model_type": "qwen3_5_text",
        "head_dim": 256,
        "layer_types": ["linear_attention", "full_attention"],
        "linear_num_key_heads": 1,
        "linear_num_value_heads": 2,
    },
}


@dataclass(frozen=True)
class _Run:
    outputs: list[CompletionOutput]
    steps: list[list[int]]  # the tokens that each step added, by request
    stats: dict[str, Any]


def same_as_plain(rig: Rig, drafter: Drafter | None, setup: Mapping[str, Any], family: str | None = None) -> None:
    graphed = setup.get("graph_config", {}).get("mode", "none") != "none"
    if graphed:
        require_graphs(rig)
    job = _Job(rig, family, window=1 + DRAFT_TOKENS if drafter and drafter.tree_nodes else None)
    run = job.run(rig.create(), drafter, setup)
    _compare(rig, "Against plain eager decoding", run, job.run(rig.create(), None, SETUPS["none"]))
    if graphed:
        eager = run.stats["eager_decode_steps"]
        require(not eager, f"{eager} decode steps ran without a graph.")
    if drafter:
        _check_acceptance(rig, drafter, run)


def same_as_reference(rig: Rig) -> None:
    job = _Job(rig)
    runs = (job.run(backend, None, SETUPS["none"]) for backend in (rig.create(), hal.Backend()))
    _compare(rig, "Against the reference ops", *runs)


def _compare(rig: Rig, what: str, actual: _Run, expected: _Run) -> None:
    for at, row in enumerate(zip(actual.outputs, expected.outputs, PARAMS, strict=True)):
        require_same(f"{what}, request {at}", *row, rig.dtype)


def _check_acceptance(rig: Rig, drafter: Drafter, run: _Run) -> None:
    """Right text does not prove a right drafter: one that reads wrong lengths is only accepted less."""
    accepted, drafted = run.stats["accepted_tokens"], run.stats["drafted_tokens"]
    if not run.stats["num_speculative_tokens"]:
        raise Unsupported("the backend limits draft_tokens to 0")
    if drafter.tree_nodes and not run.stats["tree_steps"]:
        raise Unsupported("the backend has no tree mask")
    if not drafter.always_right:
        require(0 < accepted < drafted, f"{accepted} of {drafted} drafts were accepted, not some of them.")
        return
    width = 1 + run.stats["num_speculative_tokens"]
    for at, (output, steps, params) in enumerate(zip(run.outputs, run.steps, PARAMS, strict=True)):
        require_full_steps(
            f"With a copy of the target as drafter, request {at}", output, steps, width, params, rig.dtype
        )


class _Job:
    """The same prompts for the same model, on any backend and with any options."""

    def __init__(self, rig: Rig, family: str | None = None, window: int | None = None) -> None:
        """A tree needs a longer `window` than the usual one."""
        own = MTP_FAMILIES[family] if family else _WINDOWED | ({"sliding_window": window} if window else {})
        heads, kv_heads, head_size = rig.ordinary_shape()
        rig.settle((heads, kv_heads, max(head_size, own.get("head_dim", 0))), 16, SEATS, CONTEXT)
        self._dtype = rig.dtype
        self._folder = Path(rig.cleanup.enter_context(tempfile.TemporaryDirectory()))
        self._prompts = [{"prompt_token_ids": rig.randint(VOCABULARY, length).tolist()} for length in PROMPT_LENGTHS]
        self._config = {
            "vocab_size": VOCABULARY,
            "hidden_size": 64,
            "intermediate_size": 80,
            "num_hidden_layers": 2,
            "num_attention_heads": heads,
            "num_key_value_heads": kv_heads,
            "head_dim": head_size,
            "max_position_embeddings": CONTEXT,
            "initializer_range": 0.15,  # large enough for attention to be sharp and to decide the token
            **own,
        }

    def run(self, backend: hal.Backend, drafter: Drafter | None, setup: Mapping[str, Any]) -> _Run:
        options = {"backend": backend, "dtype": dtype_name(self._dtype), "max_num_seqs": SEATS, **setup}
        if drafter:
            model = None if drafter.config is None else self._model("drafter", drafter.config)
            options["speculative_config"] = {
                "method": drafter.method,
                "model": model,
                "num_speculative_tokens": DRAFT_TOKENS,
                "tree_nodes": drafter.tree_nodes,
            }
        with LLM(self._model("target", {}), load_format="dummy", **options) as llm:
            deltas = sorted(llm.stream(self._prompts, PARAMS), key=lambda delta: delta.prompt_index)
            # The engine may recover from a NaN by reading the request again, which would hide the fault.
            require(not llm.stats()["non_finite_rechecks"], "A request's logits held a NaN or an infinity.")
            outputs = [delta.output.outputs[0] for delta in deltas if delta.output]
            steps = [[len(each.token_ids) for each in deltas if each.prompt_index == at] for at in range(len(PARAMS))]
            return _Run(outputs, steps, llm.stats())

    def _model(self, name: str, changes: Mapping[str, Any]) -> str:
        folder = self._folder / name
        folder.mkdir(exist_ok=True)
        (folder / "config.json").write_text(json.dumps({**self._config, **changes}))
        return str(folder)


CASES = [
    Case("engine/plain/reference", same_as_reference),
    *(
        Case(f"engine/{name}/{variant}", partial(same_as_plain, drafter=drafter, setup=setup))
        for name, drafter in DRAFTERS.items()
        for variant, setup in SETUPS.items()
        if drafter or variant != "none"
    ),
    *(
        Case(f"engine/{name}/padded", partial(same_as_plain, drafter=drafter, setup=_padded(drafter.tree_nodes)))
        for name, drafter in MORE_DRAFTERS.items()
    ),
    *real_variants(
        "engine/mtp",
        partial(same_as_plain, drafter=Drafter("mtp"), setup=SETUPS["padded"]),
        {family: {"family": family} for family in MTP_FAMILIES},
    ),
    *(
        Case(
            f"engine/dtypes/{dtype_name(dtype)}",
            partial(same_as_plain, drafter=DRAFTERS["draft-model"], setup={}),
            dtype,
        )
        for dtype in TOLERANCE
    ),
]
