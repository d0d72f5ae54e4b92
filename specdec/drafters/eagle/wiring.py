"""From any dialect's config to one description of the head, checked against the target."""

import logging
from dataclasses import dataclass, replace

from torch import Tensor

from specdec.common import checks
from specdec.config import MAX_DRAFT_TOKENS, MAX_TAPS, SpeculativeConfig
from specdec.drafters.source import HeadSource
from specdec.drafters.wiring import check_hidden_size, draft_vocabulary, read_layers
from specdec.errors import SpecdecError
from specdec.models.architecture import Architecture

log = logging.getLogger(__name__)

DEFAULT_DEPTH = 3
_TAPS_KEY = "eagle_aux_hidden_state_layer_ids"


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
    check_hidden_size(source, arch.hidden, target)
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
    check_hidden_size(source, (tapped and source.config.get("target_hidden_size")) or arch.hidden, target)
    first = "midlayer" if any(name.startswith("midlayer.") for name in source.tensors or ()) else "layers.0"
    return Eagle3Wiring(
        arch=arch,
        prefixes=_prefixes(first, arch),
        vocabulary=draft_vocabulary(source, target.vocabulary),
        taps=_taps(source, target.num_layers, options) if tapped else None,
        norm_before_fc=_flag(source, "norm_before_fc"),
        fc_norm=_flag(source, "fc_norm"),
        norm_before_residual=_flag(source, "norm_before_residual", source.speculators),
        norm_output=_flag(source, "norm_output") if options.norm_output is None else options.norm_output,
    )


def default_depth(source: HeadSource) -> int:
    name = f"proposal_methods of {source.name}"
    methods = checks.sequence(name, source.section("speculators_config").get("proposal_methods") or [], 64)
    stated = checks.mapping(name, methods[0]).get("speculative_tokens") if methods else None
    return checks.integer(f"speculative_tokens of {source.name}", stated or DEFAULT_DEPTH, 1, MAX_DRAFT_TOKENS)


def _arch(source: HeadSource, target: Architecture, options: SpeculativeConfig) -> Architecture:
    """Whatever model a head's config names, its layers are Llama's, or Qwen3's with their query and key norms."""
    given = source.section("transformer_layer_config") if source.speculators else source.config
    if source.speculators:
        families = ["llama", "mistral", "qwen2", "qwen3"]
        qk_norm = checks.choice(f"model_type of {source.name}", given.get("model_type", "llama"), families) == "qwen3"
    elif source.tensors is None or source.architecture.startswith("Eagle3"):
        qk_norm = source.architecture.removeprefix("Eagle3") == "Qwen3ForCausalLM"
    else:
        qk_norm = any(name.endswith(".q_norm.weight") for name in source.tensors)
    arch = read_layers(source, given, target, options.rope_theta)
    return replace(arch, qk_norm=qk_norm, mlp_bias=bool(given.get("mlp_bias")))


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
    for section, shift in ((source.config, 0), (source.section("eagle_config"), 1)):
        if ids := section.get(_TAPS_KEY):
            return tuple(checks.integer(name, at, -shift, 2**24) + shift for at in checks.sequence(name, ids, MAX_TAPS))
    return None


def _flag(source: HeadSource, key: str, default: bool = False) -> bool:
    value = source.section("eagle_config").get(key, source.config.get(key))
    return default if value is None else checks.flag(f"{key} of {source.name}", value)
