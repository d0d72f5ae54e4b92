"""The config.json and generation_config.json that a GGUF file's metadata stands for."""

import math
from typing import Any

from specdec.common import checks
from specdec.errors import SpecdecError
from specdec.models.checkpoint.gguf.blocks import FLOATS
from specdec.models.checkpoint.gguf.header import Header
from specdec.models.checkpoint.gguf.vocabulary import end_tokens

ROPE_DIVISORS = "rope_freqs.weight"  # Llama 3's scaling: a divisor for each frequency

_MODEL_TYPES = {"llama": "llama", "qwen2": "qwen2", "qwen3": "qwen3", "qwen3moe": "qwen3_moe"}
_SAMPLING = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}


def generation_config(header: Header) -> dict[str, Any]:
    given = {name: header.metadata.get(f"general.sampling.{key}") for key, name in _SAMPLING.items()}
    return {name: value for name, value in given.items() if value is not None}


def model_config(header: Header) -> dict[str, Any]:
    keys, tensors = _Keys(header), header.tensors
    if "token_embd.weight" not in tensors:
        raise SpecdecError(f"{header.name} is missing the tensor token_embd.weight.")
    hidden, heads = keys.size("embedding_length"), keys.size("attention.head_count")
    head_size, length = keys.size("attention.key_length", hidden // heads), keys.size("context_length")
    for key in ("attention.value_length", "rope.dimension_count"):
        if keys.size(key, head_size) != head_size:
            raise checks.refuse(keys.title(key), f"the size of a head, {head_size}", keys.get(key))
    config = {
        "model_type": _MODEL_TYPES[keys.architecture],
        "dtype": "bfloat16",  # a file states none, and this one runs well on every device
        "vocab_size": tensors["token_embd.weight"].shape[0],
        "hidden_size": hidden,
        "num_hidden_layers": keys.size("block_count"),
        "num_attention_heads": heads,
        "num_key_value_heads": keys.size("attention.head_count_kv", heads),
        "head_dim": head_size,
        "max_position_embeddings": length,
        "rms_norm_eps": keys.number("attention.layer_norm_rms_epsilon"),
        "rope_parameters": {"rope_theta": keys.number("rope.freq_base", 10_000), **_scaling(keys, head_size, length)},
        "tie_word_embeddings": "output.weight" not in tensors,
        "attention_bias": "blk.0.attn_q.bias" in tensors,
        "bos_token_id": None,
        "eos_token_id": end_tokens(header) or None,
    }
    if keys.get("attention.causal") is False:
        config["is_causal"] = False
    return config | _mlp(keys) | _window(keys)


class _Keys:
    """The metadata under the architecture's name, such as `llama.block_count`."""

    def __init__(self, header: Header) -> None:
        self.header, self.architecture = header, header.metadata.get("general.architecture", "")
        if not isinstance(self.architecture, str) or self.architecture not in _MODEL_TYPES:
            raise SpecdecError(
                f"{header.name} has an unsupported GGUF architecture, {self.architecture!r:.80}. "
                f"Supported: {', '.join(_MODEL_TYPES)}."
            )

    def get(self, key: str, default: Any = None) -> Any:
        return self.header.metadata.get(f"{self.architecture}.{key}", default)

    def title(self, key: str) -> str:
        return f"{self.architecture}.{key} in {self.header.name}"

    def size(self, key: str, default: int | None = None) -> int:
        return checks.integer(self.title(key), self.get(key, default), 1, 2**31 - 1)

    def number(self, key: str, default: float | None = None) -> float:
        return checks.number(self.title(key), self.get(key, default), 0, 1e30)


def _mlp(keys: _Keys) -> dict[str, Any]:
    if keys.architecture == "qwen3moe":
        inner = keys.size("expert_feed_forward_length")
        return {
            "intermediate_size": inner,  # every layer has experts
            "moe_intermediate_size": inner,
            "num_experts": keys.size("expert_count"),
            "num_experts_per_tok": keys.size("expert_used_count"),
            "norm_topk_prob": True,
        }
    if keys.get("expert_count"):
        raise SpecdecError(
            f"{keys.header.name} has an unsupported GGUF architecture: {keys.architecture} with experts, as in Mixtral."
        )
    return {
        "intermediate_size": keys.size("feed_forward_length"),
        "mlp_bias": "blk.0.ffn_up.bias" in keys.header.tensors,
    }


def _window(keys: _Keys) -> dict[str, Any]:
    if not keys.get("attention.sliding_window"):
        return {}
    if keys.get("attention.sliding_window_pattern") is not None:
        raise SpecdecError(f"{keys.title('attention.sliding_window_pattern')} is not supported.")
    window = {"sliding_window": keys.size("attention.sliding_window")}
    if keys.architecture == "llama":
        return window | {"model_type": "mistral"}
    return window | {"use_sliding_window": True, "max_window_layers": 0}


def _scaling(keys: _Keys, head_size: int, length: int) -> dict[str, Any]:
    """As in llama.cpp, a factor with no type is linear, and a factor of 0 is none."""
    kind = keys.get("rope.scaling.type", "linear")
    kind = checks.choice(keys.title("rope.scaling.type"), kind, ("none", "linear", "yarn"))
    factor = 1.0 if kind == "none" else keys.number("rope.scaling.factor", keys.get("rope.scale_linear", 0)) or 1.0
    gain, divisors = keys.number("rope.scaling.attn_factor", 1), _divisors(keys.header, head_size)
    if kind == "yarn":
        if divisors:
            raise SpecdecError(f"{keys.header.name} scales RoPE both by YaRN and by {ROPE_DIVISORS}.")
        return {
            "rope_type": "yarn",
            "factor": factor,
            "original_max_position_embeddings": keys.size("rope.scaling.original_context_length", length),
            "attention_factor": gain * (1 + 0.1 * math.log(max(factor, 1))),
            "beta_fast": keys.number("rope.scaling.yarn_beta_fast", 32),
            "beta_slow": keys.number("rope.scaling.yarn_beta_slow", 1),
            "truncate": keys.get("rope.scaling.yarn_truncate") is not False,
        }
    if not divisors and gain == 1:
        return {"rope_type": "default"} if factor == 1 else {"rope_type": "linear", "factor": factor}
    # LongRoPE with one list for all lengths is transformers' way to divide each frequency by its own number.
    divisors = [factor * each for each in divisors or [1] * (head_size // 2)]
    return {
        "rope_type": "longrope",
        "short_factor": divisors,
        "long_factor": divisors,
        "factor": 1.0,
        "attention_factor": gain,
        "original_max_position_embeddings": length,
    }


def _divisors(header: Header, head_size: int) -> list[float]:
    checks.integer(f"The size of a head in {header.name}", head_size, 2, 1024)
    if (entry := header.tensors.get(ROPE_DIVISORS)) is None:
        return []
    if entry.type not in FLOATS or entry.shape != (head_size // 2,):
        raise SpecdecError(f"{ROPE_DIVISORS} in {header.name} must be {head_size // 2} floats, not {entry.shape}.")
    return entry.floats().tolist()
