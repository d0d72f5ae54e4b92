"""From any dialect's config to one description of a block drafter, checked against the target."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from torch import Tensor

from specdec.common import checks
from specdec.config import MAX_TAPS, SpeculativeConfig
from specdec.drafters.block.dialects import Dialect, Keys, dialect_of
from specdec.drafters.source import HeadSource
from specdec.drafters.wiring import check_hidden_size, draft_vocabulary, other_model, read_layers
from specdec.errors import SpecdecError
from specdec.models.architecture import MAX_LAYERS, Architecture

MAX_BLOCK = 128
_MAX_RANK = 2**14
_BACKBONES = ("qwen3", "llama", "mistral", "qwen2", "muse_glimmer_assistant")
_SLIDING, _FULL = "sliding_attention", "full_attention"
# Keys that call for arithmetic which is not built, unless they have one of these values.
_UNSUPPORTED: dict[str, tuple[object, ...]] = {
    "projector_type": ("dspark",),
    "is_neox_style": (True,),
    "no_rope_layers": ([],),
    "attention_sink_bias": (False,),
    "add_swa_attention_sink_bias": (False,),
    "kv_lora_rank": (0,),
}
_MASK_FILE = "mask_embedding.pt"


class Markov(NamedTuple):
    rank: int
    kind: str


class Convolutions(NamedTuple):
    taps: int
    group: int  # how many channels share a dynamic weight


class Selector(NamedTuple):
    rank: int
    candidates: int


@dataclass(frozen=True, kw_only=True)
class BlockWiring:
    arch: Architecture
    dialect: Dialect
    causal: tuple[bool, ...]  # for each layer: a row sees none of the block's later ones
    taps: tuple[int, ...]
    rows: int  # the anchor, and the masks after it
    first_row: int  # the one that gives the first draft: 0 if a row predicts the next token, and 1 if its own
    mask_token: int
    vocabulary: Tensor | None  # on the host
    embedding_scale: float
    logit_scale: float
    logit_cap: float  # 0 for none
    markov: Markov | None = None
    confidence: bool = False
    confidence_with_markov: bool = False
    convolutions: Convolutions | None = None
    selector: Selector | None = None

    @property
    def drafts(self) -> int:
        return self.rows - self.first_row


def block_wiring(method: str, source: HeadSource, target: Architecture, options: SpeculativeConfig) -> BlockWiring:
    dialect = dialect_of(source)
    keys = Keys(source, dialect)
    _refuse_unsupported(source, keys)
    arch, causal = _layers(source, dialect, keys, target, options)
    first_row = 0 if keys.flag("sample_from_anchor") else 1
    scaled_rows = dialect.scaled_rows and target.embedding_scale != 1 and not _has_embedding(source)
    wiring = BlockWiring(
        arch=arch,
        dialect=dialect,
        causal=causal,
        taps=_taps(source, dialect, keys, arch.num_layers, target.num_layers, options),
        rows=keys.integer("block_size", 1 + first_row, MAX_BLOCK),
        first_row=first_row,
        mask_token=_mask_token(source, keys, target.vocabulary),
        vocabulary=draft_vocabulary(source, target.vocabulary),
        embedding_scale=keys.number("input_embedding_scale", target.embedding_scale if scaled_rows else 1),
        logit_scale=keys.number("output_multiplier", 1),
        logit_cap=keys.number("final_logit_softcapping", 0),
    )
    if method == "dspark":
        return _with_dspark(wiring, source, keys)
    return _with_dflash2(wiring, source, keys) if dialect.second else wiring


def _has_embedding(source: HeadSource) -> bool:
    return "embed_tokens.weight" in (source.tensors or ())


def _refuse_unsupported(source: HeadSource, keys: Keys) -> None:
    for key, plain in _UNSUPPORTED.items():
        if (value := keys.get(key)) is not None and value not in plain:
            raise SpecdecError(f"The block drafter {source.name} has {key} {value!r:.80}, which is not supported.")
    if source.has_file(_MASK_FILE):
        raise SpecdecError(f"The block drafter {source.name} has a {_MASK_FILE} of its own, which is not supported.")


def _layers(
    source: HeadSource, dialect: Dialect, keys: Keys, target: Architecture, options: SpeculativeConfig
) -> tuple[Architecture, tuple[bool, ...]]:
    """Whatever model the config names, they are Qwen3's. Also, which of them are causal."""
    given = {"vocab_size": target.vocabulary} | dialect.layer_defaults | keys.layers
    checks.choice(f"model_type of {source.name}", given.get("model_type", "qwen3"), _BACKBONES)
    count = checks.integer(f"num_hidden_layers of {source.name}", given.get("num_hidden_layers"), 1, MAX_LAYERS)
    declared = _layer_types(source, given, count)
    kinds = [_SLIDING] * count if keys.flag("use_swa") and _SLIDING not in declared else declared
    window = keys.get("swa_window_size") or given.get("sliding_window")
    if _SLIDING in kinds:
        checks.integer(f"sliding_window of {source.name}", window, 1, 2**31 - 2)
    arch = read_layers(source, given | {"layer_types": kinds, "sliding_window": window}, target, options.rope_theta)
    for size in (arch.hidden, keys.get("target_hidden_size") or arch.hidden):
        check_hidden_size(source, size, target)
    windows = tuple(each and each + dialect.window_slack for each in arch.windows)

    stated = next((key for key in ("is_causal", "causal", "causal_head") if keys.get(key) is not None), None)
    sliding_causal = not keys.flag("sliding_window_non_causal")
    causal = tuple(keys.flag(stated) if stated else sliding_causal and kind == _SLIDING for kind in declared)
    return replace(arch, windows=windows, qk_norm=True), causal


def _layer_types(source: HeadSource, given: dict[str, Any], count: int) -> list[str]:
    name = f"layer_types of {source.name}"
    everywhere = _SLIDING if given.get("use_sliding_window") else _FULL
    kinds = checks.sequence(name, given.get("layer_types") or [everywhere] * count, MAX_LAYERS)
    if len(kinds) != count:
        raise checks.refuse(name, f"one for each of its {count} layers", kinds)
    return [checks.choice(name, kind, (_FULL, _SLIDING)) for kind in kinds]


def _taps(
    source: HeadSource, dialect: Dialect, keys: Keys, layers: int, depth: int, options: SpeculativeConfig
) -> tuple[int, ...]:
    """speculators counts the layer that reads a hidden state, and the others the layer that wrote it."""
    if (made_for := keys.get("num_target_layers")) not in (None, depth):
        raise other_model(source, "depth", "num_target_layers", made_for, depth)
    key, shift = ("aux_hidden_state_layer_ids", 0) if source.speculators else ("target_layer_ids", 1)
    origin = "feature_layers" if options.feature_layers else f"{key} of {source.name}"
    if options.feature_layers:
        taps = list(options.feature_layers)
    elif ids := keys.get(key):
        taps = [checks.integer(origin, at, -shift, 2**24) + shift for at in checks.sequence(origin, ids, MAX_TAPS)]
    elif dialect.spreads_taps and depth >= 4:
        spread = [round(1 + at * (depth - 4) / (layers - 1)) for at in range(layers)] if layers > 1 else [depth // 2]
        taps = [at + 1 for at in spread]
    else:
        raise SpecdecError(
            f"{source.name} has no {key}. Set speculative_config.feature_layers to those that it was trained on."
        )
    # The last layer's output is tapped after the final norm, which is how transformers gives it and vLLM does not.
    if max(taps) >= depth + shift:
        raise SpecdecError(
            f"{origin} taps the input of layer {max(taps)}, beyond the target's {depth} layers (0 to {depth - 1}). "
            "Use a drafter that was trained for this target."
        )
    return tuple(taps)


def _mask_token(source: HeadSource, keys: Keys, vocabulary: int) -> int:
    token = keys.integer("mask_token_id", 0, 2**31)
    if token >= vocabulary:
        raise SpecdecError(
            f"mask_token_id of {source.name} is {token}, outside the target's vocabulary of {vocabulary}. "
            "Use a drafter that was trained for this target."
        )
    return token


def _with_dspark(wiring: BlockWiring, source: HeadSource, keys: Keys) -> BlockWiring:
    rank = keys.integer("markov_rank", 0, _MAX_RANK)
    kind = checks.choice(
        f"markov_head_type of {source.name}", keys.get("markov_head_type") or "vanilla", ("vanilla", "gated", "rnn")
    )
    confidence = keys.flag("enable_confidence_head", keys.number("confidence_head_alpha", 0) > 0)
    with_markov = confidence and keys.flag("confidence_head_with_markov")
    if with_markov and not rank:
        raise SpecdecError(f"{source.name} sets confidence_head_with_markov, but its markov_rank is 0.")
    if rank and kind == "rnn" and wiring.first_row:
        raise SpecdecError(
            f"{source.name} has markov_head_type rnn without sample_from_anchor, which is not supported."
        )
    markov = Markov(rank, kind) if rank else None
    return replace(wiring, markov=markov, confidence=confidence, confidence_with_markov=with_markov)


def _with_dflash2(wiring: BlockWiring, source: HeadSource, keys: Keys) -> BlockWiring:
    arch = wiring.arch
    if wiring.vocabulary is not None:
        raise SpecdecError(f"{source.name} has a draft_vocab_size of its own, but DFlash 2 needs the whole vocabulary.")
    taps, group = keys.integer("conv_kernel_size", 1, MAX_BLOCK), keys.integer("conv_group_size", 1, arch.hidden)
    if arch.hidden % group:
        raise checks.refuse(f"conv_group_size of {source.name}", f"a divisor of its hidden_size, {arch.hidden}", group)
    selector = Selector(
        keys.integer("selector_rank", 1, _MAX_RANK), keys.integer("selector_top_k", 1, min(arch.vocabulary, 256))
    )
    return replace(wiring, convolutions=Convolutions(taps, group), selector=selector)
