"""A GGUF file's tensors, under transformers' names and in its order of rows."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from torch import Tensor

from specdec.errors import SpecdecError
from specdec.models.checkpoint.formats.base import Format
from specdec.models.checkpoint.gguf.blocks import FLOATS, QUANTIZED, Entry
from specdec.models.checkpoint.gguf.config import ROPE_DIVISORS
from specdec.models.checkpoint.tensors import Index, Stored

_OUTER = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
_ATTENTION = {
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
}
_HEAD_NORMS = {"attn_q_norm": "self_attn.q_norm", "attn_k_norm": "self_attn.k_norm"}
_DENSE = {f"ffn_{part}": f"mlp.{part}_proj" for part in ("gate", "up", "down")}
_ROUTED = {"ffn_gate_inp": "mlp.gate"} | {
    f"ffn_{part}_exps": f"mlp.experts.*.{part}_proj" for part in ("gate", "up", "down")
}
_LAYERS = {
    "llama": _ATTENTION | _DENSE,
    "qwen2": _ATTENTION | _DENSE,
    "qwen3": _ATTENTION | _HEAD_NORMS | _DENSE,
    "qwen3moe": _ATTENTION | _HEAD_NORMS | _ROUTED,
}


class Gguf(Format):
    names = ("gguf",)

    def tensors(self) -> dict[str, Stored]:
        header = self.checkpoint.gguf
        assert header
        architecture = header.metadata["general.architecture"]
        modules = {}
        for module, ours in _modules(architecture, self.config["num_hidden_layers"]):
            modules[module] = ours
            if module != "output" and f"{module}.weight" not in header.tensors:
                raise SpecdecError(f"{header.name} is missing the tensor {module}.weight ({ours}.weight).")
        tensors: dict[str, Stored] = {}
        for name, entry in header.tensors.items():
            if name == ROPE_DIVISORS:
                continue
            module, _, role = name.rpartition(".")
            if module not in modules or not (role == "weight" or (role == "bias" and entry.type in FLOATS)):
                raise SpecdecError(f"{header.name} holds a tensor that its metadata does not call for: {name!r:.80}.")
            if "*" in (ours := f"{modules[module]}.{role}"):
                tensors |= {ours.replace("*", str(at)): _stored(entry[at]) for at in self._experts(name, entry)}
            else:
                paired = architecture == "llama" and module.endswith((".attn_q", ".attn_k"))
                tensors[ours] = _stored(entry, self.config["head_dim"] if paired else None)
        return tensors

    def _experts(self, name: str, entry: Entry) -> range:
        count = self.config["num_experts"]
        if len(entry.shape) != 3 or entry.shape[0] != count:
            raise SpecdecError(f"{name} in {self.checkpoint.name} has shape {entry.shape}, not {count} matrices.")
        return range(count)


def _modules(architecture: str, layers: int) -> Iterator[tuple[str, str]]:
    """Each module's name in the file, and ours. A `*` stands for each expert of a stack."""
    yield from _OUTER.items()
    for at in range(layers):
        yield from ((f"blk.{at}.{own}", f"model.layers.{at}.{ours}") for own, ours in _LAYERS[architecture].items())


def _stored(entry: Entry, paired_head: int | None = None) -> Stored:
    """With `paired_head`, rows j and j + half of each head of that size, which RoPE turns together, are neighbours."""

    def order() -> np.ndarray | None:
        if paired_head is None or entry.shape[0] % paired_head:  # the model refuses such a shape
            return None
        return np.arange(entry.shape[0]).reshape(-1, paired_head // 2, 2).swapaxes(1, 2).ravel()

    def read_part(index: Index) -> Tensor:
        return _stored(entry[range(entry.shape[0])[index[0]]]).read()[:, *index[1:]]

    if entry.type in FLOATS:
        stored = Stored(entry.shape, entry.type, lambda: entry.floats(order()))
    else:
        stored = Stored.quantized(entry.shape, QUANTIZED[entry.type].scheme, lambda: entry.codes(order()))
    return stored if paired_head or len(entry.shape) < 2 else replace(stored, read_part=read_part)
