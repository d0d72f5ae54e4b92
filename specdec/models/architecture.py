"""A decoder's shape, from its config."""

from dataclasses import dataclass
from typing import Any

import torch
import transformers
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from specdec import checks
from specdec.errors import SpecdecError

FAMILIES = {"llama": "Llama", "mistral": "Mistral", "qwen2": "Qwen2", "qwen3": "Qwen3"}
ROPE_TYPES = ("default", "linear", "llama3", "yarn")
MAX_LAYERS = 1024

_SIZES = ("hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads", "vocab_size")


@dataclass(frozen=True)
class Architecture:
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    head_size: int
    vocabulary: int
    eps: float
    windows: tuple[int | None, ...]  # one for each layer
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool
    qk_norm: bool
    tied: bool
    max_positions: int
    dtype: torch.dtype
    init_std: float
    frequencies: torch.Tensor  # (head_size / 2,), on the host
    rotary_scale: float

    @classmethod
    def from_config(cls, name: str, raw: dict[str, Any]) -> "Architecture":
        """`raw` is a config.json in any of the spellings that transformers reads. `name` is for messages."""
        family = _supported_family(name, raw)
        try:
            if "num_hidden_layers" in raw:
                checks.integer("num_hidden_layers", raw["num_hidden_layers"], 1, MAX_LAYERS)
            return cls._read(transformers.AutoConfig.for_model(**raw), family)
        except Exception as error:  # transformers raises many types for a bad config
            raise SpecdecError(f"The config of {name} cannot be used: {' '.join(str(error).split())}") from error

    @classmethod
    def _read(cls, config: Any, family: str) -> "Architecture":
        hidden, intermediate, heads, kv_heads, vocabulary = (
            checks.integer(key, getattr(config, key), 1, 2**24) for key in _SIZES
        )
        head_size = checks.integer("head_dim", getattr(config, "head_dim", None) or hidden // heads, 2, 1024)
        if heads % kv_heads or head_size % 2:
            raise SpecdecError(f"{heads} heads of size {head_size} over {kv_heads} KV heads make no attention layer.")
        checks.choice("hidden_act", config.hidden_act, ["silu"])
        bias = family in ("llama", "qwen3") and config.attention_bias
        frequencies, rotary_scale = _frequencies(config, head_size)
        return cls(
            hidden=hidden,
            intermediate=intermediate,
            heads=heads,
            kv_heads=kv_heads,
            head_size=head_size,
            vocabulary=vocabulary,
            eps=config.rms_norm_eps,
            windows=_windows(config, family),
            qkv_bias=bias or family == "qwen2",
            output_bias=bias,
            mlp_bias=family == "llama" and config.mlp_bias,
            qk_norm=family == "qwen3",
            tied=config.tie_word_embeddings,
            max_positions=_max_positions(config),
            dtype=config.dtype if config.dtype in (torch.bfloat16, torch.float16) else torch.float32,
            init_std=config.initializer_range,
            frequencies=frequencies,
            rotary_scale=rotary_scale,
        )


def _supported_family(name: str, raw: dict[str, Any]) -> str:
    family, classes = raw.get("model_type"), raw.get("architectures")
    supported = ", ".join(f"{title}ForCausalLM" for title in FAMILIES.values())
    if not isinstance(family, str) or family not in FAMILIES or (classes and classes != [_class_of(family)]):
        raise SpecdecError(
            f"{name} has an unsupported architecture: {classes or family!r:.200} (model_type {family!r:.60}). "
            f"Supported: {supported}."
        )
    if quantization := raw.get("quantization_config"):
        method = quantization.get("quant_method") if isinstance(quantization, dict) else quantization
        raise SpecdecError(f"{name} uses unsupported quantization ({method!r:.60}). Use an unquantized checkpoint.")
    return family


def _class_of(family: str) -> str:
    return f"{FAMILIES[family]}ForCausalLM"


def _windows(config: Any, family: str) -> tuple[int | None, ...]:
    window = getattr(config, "sliding_window", None)
    if window is not None:
        checks.integer("sliding_window", window, 1, 2**31 - 1)
    everywhere = "sliding_attention" if family == "mistral" else "full_attention"
    kinds = getattr(config, "layer_types", None) or [everywhere] * config.num_hidden_layers
    known = {"full_attention": None, "sliding_attention": window}
    return tuple(known[checks.choice("layer type", kind, known)] for kind in kinds)


def _frequencies(config: Any, head_size: int) -> tuple[torch.Tensor, float]:
    rope = config.rope_parameters
    kind = checks.choice("RoPE type", rope.get("rope_type", "default"), ROPE_TYPES)
    if kind != "default":
        return ROPE_INIT_FUNCTIONS[kind](config)
    return 1 / rope["rope_theta"] ** (torch.arange(0, head_size, 2, dtype=torch.float32) / head_size), 1.0


def _max_positions(config: Any) -> int:
    """YaRN is often switched on by adding its factor alone, leaving the stated length as it was."""
    rope, stated = config.rope_parameters, config.max_position_embeddings
    if rope.get("rope_type") != "yarn":
        return stated
    return max(stated, int(rope.get("original_max_position_embeddings", stated) * (rope.get("factor") or 1)))
