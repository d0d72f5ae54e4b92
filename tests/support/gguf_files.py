"""Tiny GGUF files, written by the gguf package and laid out as llama.cpp's converter lays them out."""

import itertools
import json

import gguf
import numpy as np
import torch
import transformers
from gguf import GGMLQuantizationType, TokenType
from transformers.convert_slow_tokenizer import bytes_to_unicode

from tests.support import models

BASE = models.BASE | {"hidden_size": 64, "intermediate_size": 32, "initializer_range": 0.1, "rms_norm_eps": 1e-4}
WIDE = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 64, "initializer_range": 0.05}  # for the K types
ASCII = {
    "tokenizer.ggml.model": "gpt2",
    "tokenizer.ggml.pre": "gpt-2",
    "tokenizer.ggml.tokens": [letter for byte, letter in sorted(bytes_to_unicode().items()) if byte < 128],
    "tokenizer.chat_template": "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:",
}

# The package writes no K type, so their blocks are random: (where the 16-bit scales are, and a size that suits them).
_K_SCALES = {
    "Q2_K": (slice(80, 84), 4e-3),
    "Q3_K": (slice(108, 110), 1e-3),
    "Q4_K": (slice(0, 4), 2e-4),
    "Q5_K": (slice(0, 4), 1e-4),
    "Q6_K": (slice(208, 210), 4e-5),
}


def write(path, metadata, tensors, **options):
    """`tensors` maps a name to (data, type). A value of None in `metadata` leaves its key out."""
    writer = gguf.GGUFWriter(path, metadata["general.architecture"], **options)
    for key, value in metadata.items():
        if value is not None and key != "general.architecture":
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, (data, kind) in tensors.items():
        writer.add_tensor(name, data, raw_dtype=GGMLQuantizationType[kind])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


class Model:
    """A random model whose matrices take `types` in turn. `oracle` is transformers' with the dequantized weights."""

    def __init__(self, family="llama", types=("Q8_0",), **config):
        torch.manual_seed(0)
        self._rng, self._types = np.random.default_rng(0), itertools.cycle(types)
        self.config = transformers.AutoConfig.for_model(family, **(BASE | config))
        self.oracle = transformers.AutoModelForCausalLM.from_config(self.config).eval().requires_grad_(False)
        self.architecture = {"mistral": "llama", "qwen3_moe": "qwen3moe"}.get(family, family)
        self.tensors = {}
        known = next(each for each, name in gguf.MODEL_ARCH_NAMES.items() if name == self.architecture)
        names = gguf.get_tensor_name_map(known, self.config.num_hidden_layers)
        for name, weight in self._weights():
            self._store(names.get_name(name, try_suffixes=(".weight", ".bias")), weight)

    def write(self, path, keys=None, metadata=None, **options):
        """`keys` go under the architecture's name."""
        own = {f"{self.architecture}.{key}": value for key, value in (self._keys() | (keys or {})).items()}
        everything = {"general.architecture": self.architecture, **own, **ASCII, **(metadata or {})}
        return write(path, everything, self.tensors, **options)

    def _weights(self):
        for name, weight in self.oracle.named_parameters():
            if name.endswith("gate_up_proj"):
                for part, half in zip(("gate", "up"), weight.chunk(2, 1), strict=True):
                    yield name.replace("gate_up", part) + ".weight", half
            else:
                yield name + ".weight" * name.endswith("down_proj"), weight

    def _store(self, name, weight):
        if weight.ndim == 1:
            weight += 0.2 * torch.randn_like(weight)
        rows = torch.arange(len(weight))
        if self.architecture == "llama" and (".attn_q." in name or ".attn_k." in name):
            rows = rows.view(-1, 2, self.config.head_dim // 2).transpose(1, 2).flatten()
        kind = "F32" if weight.ndim == 1 or "gate_inp" in name else next(self._types)
        data = blocks(weight[rows].numpy(), kind, self._rng)
        self.tensors[name] = data, kind
        weight[rows] = torch.from_numpy(gguf.quants.dequantize(data, GGMLQuantizationType[kind]))

    def _keys(self):
        config = self.config
        keys = {
            "block_count": config.num_hidden_layers,
            "context_length": config.max_position_embeddings,
            "embedding_length": config.hidden_size,
            "feed_forward_length": config.intermediate_size,
            "attention.head_count": config.num_attention_heads,
            "attention.head_count_kv": config.num_key_value_heads,
            "attention.key_length": config.head_dim,
            "attention.layer_norm_rms_epsilon": config.rms_norm_eps,
            "rope.freq_base": float(config.rope_parameters["rope_theta"]),
        }
        if self.architecture == "qwen3moe":
            keys["expert_count"], keys["expert_used_count"] = config.num_experts, config.num_experts_per_tok
            keys["expert_feed_forward_length"] = config.moe_intermediate_size
        return keys


def blocks(values, kind, rng):
    if kind not in _K_SCALES:
        return gguf.quants.quantize(values, GGMLQuantizationType[kind])
    (weights, size), (scales, scale) = gguf.GGML_QUANT_SIZES[GGMLQuantizationType[kind]], _K_SCALES[kind]
    data = rng.integers(0, 256, (values.size // weights, size), np.uint8)
    halves = data[:, scales].view(np.float16)
    halves[:] = rng.normal(0, scale, halves.shape)
    return data.reshape(*values.shape[:-1], -1)


def byte_level_metadata(backend, pre):
    """What a file keeps of a `tokenizers.Tokenizer`."""
    added, tokens = backend.get_added_tokens_decoder(), range(backend.get_vocab_size())
    kinds = {at: TokenType.CONTROL if token.special else TokenType.USER_DEFINED for at, token in added.items()}
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": pre,
        "tokenizer.ggml.tokens": [backend.id_to_token(at) for at in tokens],
        "tokenizer.ggml.token_type": [int(kinds.get(at, TokenType.NORMAL)) for at in tokens],
        "tokenizer.ggml.merges": [" ".join(pair) for pair in json.loads(backend.to_str())["model"]["merges"]],
    }
