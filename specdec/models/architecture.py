"""The sizes and traits that all decoders have."""

from dataclasses import dataclass
from typing import Any, Literal

import torch
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from specdec.common import checks
from specdec.config import MAX_ROPE_THETA
from specdec.errors import SpecdecError

ROPE_TYPES = ("default", "linear", "llama3", "yarn", "dynamic", "longrope", "proportional")
MAX_LAYERS = 1024
SLIDING, FULL = LAYER_TYPES = "sliding_attention", "full_attention"

Sliding = Literal["none", "all", "by_type"]  # which layers a config's `sliding_window` is for

_SIZES = ("hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads", "vocab_size")


class Declined(SpecdecError):
    """A family's constructor raises it for a variant that it lacks, which transformers' own code may yet run."""


@dataclass(frozen=True, kw_only=True)
class Architecture:
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    head_size: int
    vocabulary: int
    eps: float
    windows: tuple[int | None, ...]  # one for each layer
    tied: bool
    max_positions: int
    dtype: torch.dtype
    init_std: float
    frequencies: torch.Tensor  # on the host: one for each pair of channels that turn
    rotary_scale: float
    rotary_axes: torch.Tensor | None = None  # with M-RoPE, on the host: the axis that turns each frequency
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False
    norm_offset: float = 0  # a norm's gain is its stored weight plus this
    attention_scale: float | None = None  # of the scores, if it is not head_size ** -0.5
    # The trunk applies these two. A head that borrows the embedding or the output head gets it without them.
    embedding_scale: float = 1
    logit_cap: float | None = None
    eager_calls: int = 0  # in a pass, of modules that cut its graph

    @property
    def num_layers(self) -> int:
        return len(self.windows)

    @classmethod
    def read(
        cls,
        config: Any,
        sliding: Sliding = "none",
        partial_rotary: bool = False,
        *,
        layer_type: str | None = None,
        silu: bool = True,
        **traits: Any,
    ) -> "Architecture":
        """From a transformers config. `traits` are the fields that each family spells in its own way.

        A config keeps keys that its family never reads, so the family says whether windows and partial RoPE apply.
        `layer_type` chooses among RoPE parameters that are given by type. Unless `silu`, it checks the activation too.
        """
        if layer_type is None and getattr(config, "is_heterogeneous", False):
            raise Declined("per_layer_config gives its layers different settings.")
        hidden, intermediate, heads, kv_heads, vocabulary = (
            checks.integer(key, getattr(config, key), 1, 2**24) for key in _SIZES
        )
        head_size = checks.integer("head_dim", getattr(config, "head_dim", None) or hidden // heads, 2, 1024)
        if heads % kv_heads or head_size % 2:
            raise SpecdecError(f"{heads} heads of size {head_size} over {kv_heads} KV heads make no attention layer.")
        if silu and config.hidden_act not in ("silu", "swish"):  # two names of one function
            raise Declined(f"hidden_act {config.hidden_act!r:.60} is not SiLU.")
        if getattr(config, "is_causal", True) is False:
            raise SpecdecError("is_causal is false, and only causal attention is supported.")
        frequencies, rotary_scale = _frequencies(config, head_size, partial_rotary, layer_type)
        if not frequencies.isfinite().all():
            raise checks.refuse("RoPE's factors", "positive numbers", _rope(config, layer_type))
        return cls(
            hidden=hidden,
            intermediate=intermediate,
            heads=heads,
            kv_heads=kv_heads,
            head_size=head_size,
            vocabulary=vocabulary,
            eps=checks.number("rms_norm_eps", config.rms_norm_eps, 0, 1),
            windows=_windows(config, sliding),
            tied=config.tie_word_embeddings,
            max_positions=max_positions(config, layer_type),
            dtype=config.dtype if config.dtype in (torch.bfloat16, torch.float16) else torch.float32,
            init_std=config.initializer_range,
            frequencies=frequencies,
            rotary_scale=rotary_scale,
            **traits,
        )


def layer_types(config: Any) -> list[str]:
    """Of a family whose layers all attend, some of them within a window."""
    kinds = list(config.layer_types)
    if strange := [kind for kind in kinds if kind not in LAYER_TYPES]:
        raise checks.unknown("layer type", strange[0], LAYER_TYPES)
    if SLIDING in kinds:
        checks.integer("sliding_window", config.sliding_window, 1, 2**31 - 1)
    return kinds


def _windows(config: Any, sliding: Sliding) -> tuple[int | None, ...]:
    window = None if sliding == "none" else config.sliding_window
    if window is not None:
        checks.integer("sliding_window", window, 1, 2**31 - 1)
    if sliding == "by_type" and (kinds := getattr(config, "layer_types", None)):
        return tuple(window if kind == SLIDING else None for kind in kinds)
    return (window,) * config.num_hidden_layers


def _rope(config: Any, layer_type: str | None) -> dict[str, Any]:
    rope = getattr(config, "rope_parameters", None) or {}
    return rope[layer_type] if layer_type else rope


def _frequencies(
    config: Any, head_size: int, partial_rotary: bool, layer_type: str | None
) -> tuple[torch.Tensor, float]:
    if not (rope := _rope(config, layer_type)):
        return torch.empty(0), 1.0
    kind = checks.choice("RoPE type", rope.get("rope_type", "default"), ROPE_TYPES)
    theta = checks.number("rope_theta", rope.get("rope_theta"), 1, MAX_ROPE_THETA)
    share = checks.number("partial_rotary_factor", rope.get("partial_rotary_factor", 1), 0, 1)
    rotary_size = int(head_size * share) if partial_rotary else head_size
    if kind != "default":
        return ROPE_INIT_FUNCTIONS[kind](config, layer_type=layer_type)
    return 1 / theta ** (torch.arange(0, rotary_size, 2, dtype=torch.float32) / rotary_size), 1.0


def max_positions(config: Any, layer_type: str | None) -> int:
    """Dynamic RoPE changes its frequencies only past the stated length, and LongRoPE past the original one."""
    rope = _rope(config, layer_type)
    stated = checks.integer("max_position_embeddings", config.max_position_embeddings, 2, 2**31)
    kind, original = rope.get("rope_type"), rope.get("original_max_position_embeddings", stated)
    if kind == "yarn":  # often switched on by adding its factor alone, leaving the stated length as it was
        return max(stated, int(original * (rope.get("factor") or 1)))
    if any(rope.get(f"long_{key}") != rope.get(f"short_{key}") for key in ("factor", "mscale")):
        return checks.integer("original_max_position_embeddings", min(stated, original), 2, 2**31)
    return stated
