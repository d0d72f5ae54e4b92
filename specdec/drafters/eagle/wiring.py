"""From any dialect's config to one description of the head, checked against the target."""

import logging
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from specdec.common import checks
from specdec.config import MAX_DRAFT_TOKENS, MAX_ROPE_THETA, MAX_TAPS, SpeculativeConfig
from specdec.drafters.source import HeadSource
from specdec.errors import SpecdecError
from specdec.models.architecture import MAX_LAYERS, Architecture
from specdec.models.families import read_config
from specdec.models.layers.rotary import rotary_axes

log = logging.getLogger(__name__)

DEFAULT_DEPTH = 3
_ROPE_THETA = 10_000.0
_TAPS_KEY = "eagle_aux_hidden_state_layer_ids"
_SIZES = ("hidden_size", "intermediate_size", "num_attention_heads", "vocab_size")
_OPTIONAL = ("rms_norm_eps", "hidden_act", "attention_bias", "initializer_range", "max_position_embeddings")


@dataclass(frozen=True, kw_only=True)
class Eagle1Wiring:
    arch: Architecture
    fc: str  # the projection's name
    fc_bias: bool
    prefixes: tuple[str, ...]  # one for each layer
    norms: bool  # on the embedding, before the first attention, and before the logits


@dataclass(frozen=True, kw_only=True)
class Eagle3Wiring:
    arch: Architecture
    prefixes: tuple[str, ...]
    taps: tuple[int, ...] | None  # None: the target's final hidden state, with no projection
    vocabulary: Tensor | None  # on the host
    norm_before_fc: bool
    fc_norm: bool
    norm_before_residual: bool
    norm_output: bool


def eagle1_wiring(source: HeadSource, target: Architecture, options: SpeculativeConfig) -> Eagle1Wiring:
    arch = _arch(source, target, options)
    _check_hidden_size(source, arch.hidden, target)
    fc, first = ("fusion_fc", "transformer") if source.speculators else ("fc", "layers.0")

    def has_bias(module: str, stated: bool) -> bool:
        """Published configs often disagree with their files."""
        return stated if source.tensors is None else f"{module}.bias" in source.tensors

    return Eagle1Wiring(
        arch=replace(
            arch,
            qkv_bias=has_bias(f"{first}.self_attn.q_proj", arch.qkv_bias or _flag(source, "qkv_bias")),
            output_bias=has_bias(f"{first}.self_attn.o_proj", arch.output_bias),
        ),
        fc=fc,
        fc_bias=has_bias(fc, _flag(source, "fusion_bias") if source.speculators else _flag(source, "bias", True)),
        prefixes=_prefixes(first, arch),
        norms=_flag(source, "layernorms"),
    )


def eagle3_wiring(source: HeadSource, target: Architecture, options: SpeculativeConfig) -> Eagle3Wiring:
    arch = _arch(source, target, options)
    tapped = _flag(source, "use_aux_hidden_state", True)
    if options.feature_layers and not tapped:
        raise SpecdecError(f"feature_layers does not apply: {source.name} reads only the target's final hidden state.")
    _check_hidden_size(source, (tapped and source.config.get("target_hidden_size")) or arch.hidden, target)
    first = "midlayer" if any(name.startswith("midlayer.") for name in source.tensors or ()) else "layers.0"
    return Eagle3Wiring(
        arch=arch,
        prefixes=_prefixes(first, arch),
        vocabulary=_vocabulary(source, target.vocabulary),
        taps=_taps(source, target.num_layers, options) if tapped else None,
        norm_before_fc=_flag(source, "norm_before_fc"),
        fc_norm=_flag(source, "fc_norm"),
        norm_before_residual=_flag(source, "norm_before_residual", source.speculators),
        norm_output=_flag(source, "norm_output") if options.norm_output is None else options.norm_output,
    )


def default_depth(source: HeadSource) -> int:
    name = f"proposal_methods of {source.name}"
    methods = checks.sequence(name, _section(source, "speculators_config").get("proposal_methods") or [], 64)
    stated = checks.mapping(name, methods[0]).get("speculative_tokens") if methods else None
    return checks.integer(f"speculative_tokens of {source.name}", stated or DEFAULT_DEPTH, 1, MAX_DRAFT_TOKENS)


def _arch(source: HeadSource, target: Architecture, options: SpeculativeConfig) -> Architecture:
    """Whatever model a head's config names, its layers are Llama's, or Qwen3's with their query and key norms."""
    given = _section(source, "transformer_layer_config") if source.speculators else source.config
    if source.speculators:
        families = ["llama", "mistral", "qwen2", "qwen3"]
        qk_norm = checks.choice(f"model_type of {source.name}", given.get("model_type", "llama"), families) == "qwen3"
    elif source.tensors is None or source.architecture.startswith("Eagle3"):
        qk_norm = source.architecture.removeprefix("Eagle3") == "Qwen3ForCausalLM"
    else:
        qk_norm = any(name.endswith(".q_norm.weight") for name in source.tensors)
    config = _layer_config(source.name, given, options.rope_theta)
    section, interleaved = (config["rope_parameters"].pop(f"mrope_{key}", None) for key in ("section", "interleaved"))
    arch = read_config(source.name, config, _read_layers)
    if section is not None:
        arch = replace(arch, rotary_axes=rotary_axes(arch, section, bool(interleaved)))
    if arch.vocabulary != target.vocabulary:
        raise _other_model(source, "vocabulary", "vocab_size", arch.vocabulary, target.vocabulary)
    return replace(arch, qk_norm=qk_norm, mlp_bias=bool(given.get("mlp_bias")))


def _read_layers(config: Any) -> Architecture:
    bias = config.attention_bias
    return Architecture.read(config, "by_type", partial_rotary=True, qkv_bias=bias, output_bias=bias)


def _layer_config(name: str, given: dict[str, Any], rope_theta: float | None) -> dict[str, Any]:
    """`given` as a Qwen3 config, which unlike Llama's allows windows and any head size, with Llama's defaults."""
    config: dict[str, Any] = {key: checks.integer(f"{key} of {name}", given.get(key), 1, 2**24) for key in _SIZES}
    config |= {key: given[key] for key in _OPTIONAL if given.get(key) is not None}
    config["rope_parameters"] = _rope(name, given, rope_theta)
    count = checks.integer(f"num_hidden_layers of {name}", given.get("num_hidden_layers", 1), 1, MAX_LAYERS)
    everywhere = "sliding_attention" if given.get("use_sliding_window") else "full_attention"
    return config | {
        "model_type": "qwen3",
        "num_hidden_layers": count,
        "num_key_value_heads": given.get("num_key_value_heads") or config["num_attention_heads"],
        "head_dim": given.get("head_dim") or config["hidden_size"] // config["num_attention_heads"],
        "layer_types": given.get("layer_types") or [everywhere] * count,
        "sliding_window": given.get("sliding_window"),
        "use_sliding_window": True,
    }


def _rope(name: str, given: dict[str, Any], override: float | None) -> dict[str, Any]:
    """The head's own, never the target's. Of parameters given by kind of layer, speculators uses the sliding kind's."""
    label = f"The RoPE parameters of {name}"
    rope = checks.mapping(label, given.get("rope_scaling") or given.get("rope_parameters") or {})
    rope = checks.mapping(label, rope.get("sliding_attention") or rope.get("full_attention") or rope)
    rope |= {key: "default" for key in ("type", "rope_type") if rope.get(key) == "mrope"}
    theta = override or rope.get("rope_theta") or given.get("rope_theta") or _ROPE_THETA
    return rope | {"rope_theta": checks.number(f"rope_theta of {name}", theta, 1, MAX_ROPE_THETA)}


def _prefixes(first: str, arch: Architecture) -> tuple[str, ...]:
    return (first, *(f"layers.{at}" for at in range(1, arch.num_layers)))


def _taps(source: HeadSource, depth: int, options: SpeculativeConfig) -> tuple[int, ...]:
    taps = options.feature_layers or _declared_taps(source)
    if taps is None:
        taps = 2, depth // 2, depth - 3
        if not taps[0] < taps[1] < taps[2]:
            raise SpecdecError(
                f"{source.name} names no feature layers, and a target of {depth} layers is too shallow for the usual "
                "ones. Set speculative_config.feature_layers to those that it was trained on."
            )
        log.warning(
            "%s names no feature layers, so it reads the inputs of the usual ones, %s. If it was trained on others, "
            "set speculative_config.feature_layers.",
            *(source.name, list(taps)),
        )
    if max(taps) >= depth:
        origin = "feature_layers" if options.feature_layers else f"{_TAPS_KEY} of {source.name}"
        raise SpecdecError(
            f"{origin} taps the input of layer {max(taps)}, beyond the target's {depth} layers (0 to {depth - 1}). "
            "Use a head that was trained for this target."
        )
    return tuple(sorted(taps))


def _declared_taps(source: HeadSource) -> tuple[int, ...] | None:
    """speculators counts the layer that reads a hidden state, and SpecForge the layer that wrote it."""
    name = f"{_TAPS_KEY} of {source.name}"
    for section, shift in ((source.config, 0), (_section(source, "eagle_config"), 1)):
        if ids := section.get(_TAPS_KEY):
            return tuple(checks.integer(name, at, -shift, 2**24) + shift for at in checks.sequence(name, ids, MAX_TAPS))
    return None


def _vocabulary(source: HeadSource, full: int) -> Tensor | None:
    size = checks.integer(f"draft_vocab_size of {source.name}", source.config.get("draft_vocab_size") or full, 1, full)
    if size == full:
        return None
    if source.tensors is None:
        return torch.arange(size) * full // size
    if (offsets := source.tensors.get("d2t")) is None:
        raise SpecdecError(f"{source.name} is missing the tensor d2t, which maps its {size} tokens to the target's.")
    if offsets.shape != (size,) or offsets.dtype not in ("I64", "I32"):
        raise SpecdecError(
            f"d2t in {source.name} is {offsets.dtype} {offsets.shape}, but its config calls for {size} integers."
        )
    ids = torch.arange(size) + offsets.read()
    if len(outside := ids[(ids < 0) | (ids >= full)]):
        cause = f"gives token {int(outside[0])}, outside the target's vocabulary of {full}"
    elif len(ids.unique()) < size:
        cause = f"gives token {int(ids.bincount().argmax())} more than once"
    else:
        return ids
    raise SpecdecError(f"d2t in {source.name} {cause}. Each entry must be the target's id minus the draft's id.")


def _check_hidden_size(source: HeadSource, size: object, target: Architecture) -> None:
    if size != target.hidden:
        raise _other_model(source, "hidden size", "hidden_size", size, target.hidden)


def _other_model(source: HeadSource, what: str, key: str, found: object, wanted: int) -> SpecdecError:
    verifier = _section(source, "speculators_config").get("verifier")
    made_for = verifier.get("name_or_path") if isinstance(verifier, dict) else None
    return SpecdecError(
        f"The head {source.name} is for another {what}: it needs {key} {found!r:.40}, and the target has {wanted}. "
        + (f"It was trained for {made_for!r:.200}." if made_for else "Use a head that was trained for this target.")
    )


def _section(source: HeadSource, key: str) -> dict[str, Any]:
    return checks.mapping(f"{key} of {source.name}", source.config.get(key) or {})


def _flag(source: HeadSource, key: str, default: bool = False) -> bool:
    value = _section(source, "eagle_config").get(key, source.config.get(key))
    return default if value is None else checks.flag(f"{key} of {source.name}", value)
