"""What the configs of all heads have in common: layers and a vocabulary, each checked against the target."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from specdec.common import checks
from specdec.config import MAX_ROPE_THETA
from specdec.drafters.source import HeadSource
from specdec.errors import SpecdecError
from specdec.models.architecture import MAX_LAYERS, Architecture
from specdec.models.families import read_config
from specdec.models.layers.rotary import rotary_axes

_ROPE_THETA = 10_000.0
_SIZES = ("hidden_size", "intermediate_size", "num_attention_heads", "vocab_size")
_OPTIONAL = ("rms_norm_eps", "hidden_act", "attention_bias", "initializer_range", "max_position_embeddings")


def read_layers(
    source: HeadSource, given: dict[str, Any], target: Architecture, rope_theta: float | None
) -> Architecture:
    """Llama-shaped layers, from the part of the config that is `given`. `rope_theta` overrides its own."""
    config = _layer_config(source.name, given, rope_theta)
    section, interleaved = (config["rope_parameters"].pop(f"mrope_{key}", None) for key in ("section", "interleaved"))
    arch = read_config(source.name, config, _architecture)
    if section is not None:
        arch = replace(arch, rotary_axes=rotary_axes(arch, section, bool(interleaved)))
    if arch.vocabulary != target.vocabulary:
        raise other_model(source, "vocabulary", "vocab_size", arch.vocabulary, target.vocabulary)
    return arch


def draft_vocabulary(source: HeadSource, full: int) -> Tensor | None:
    """On the host: the target's id for each of the head's logits, if they are not all there."""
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


def check_hidden_size(source: HeadSource, size: object, target: Architecture) -> None:
    if size != target.hidden:
        raise other_model(source, "hidden size", "hidden_size", size, target.hidden)


def other_model(source: HeadSource, what: str, key: str, found: object, wanted: int) -> SpecdecError:
    verifier = source.section("speculators_config").get("verifier")
    made_for = verifier.get("name_or_path") if isinstance(verifier, dict) else None
    return SpecdecError(
        f"The head {source.name} is for another {what}: it needs {key} {found!r:.40}, and the target has {wanted}. "
        + (f"It was trained for {made_for!r:.200}." if made_for else "Use a head that was trained for this target.")
    )


def _architecture(config: Any) -> Architecture:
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
