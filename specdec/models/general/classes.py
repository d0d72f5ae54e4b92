"""Finding transformers' class for a config, building it without weights, and naming its main parts."""

import threading
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import nn

from specdec.common import checks
from specdec.models.architecture import MAX_LAYERS, max_positions
from specdec.models.general import UnsupportedError, llama4
from specdec.models.names import EMBEDDING, HEAD, standard_name

BUILDING = threading.RLock()  # transformers changes the process's default dtype while it builds a model

_LIMITS = {"num_hidden_layers": MAX_LAYERS, "hidden_size": 2**16, "vocab_size": 2**24}
_MOST_BUFFER_BYTES = 2**31
_PAGED_LAYERS = {"full_attention", "sliding_attention", "chunked_attention", "attention"}


@dataclass(frozen=True)
class Anatomy:
    """Paths of modules."""

    trunk: str  # from tokens to the last hidden state
    layers: str
    embedding: str
    head: str

    @classmethod
    def of(cls, model: Any) -> "Anatomy":
        paths = {module: path for path, module in model.named_modules()}
        embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
        if not isinstance(embedding, nn.Embedding) or type(head) is not nn.Linear:
            raise UnsupportedError("it lacks a plain token embedding or output head")
        trunk = paths[embedding].rpartition(".")[0]
        stacks = [each for each in model.get_submodule(trunk).modules() if isinstance(each, nn.ModuleList)]
        if not trunk or not stacks:
            raise UnsupportedError("it has no stack of layers beside its embedding")
        layers = max(stacks, key=lambda stack: sum(each.numel() for each in stack.parameters()))
        return cls(trunk, paths[layers], paths[embedding], paths[head])

    def name(self, path: str) -> str:
        """The standard name of a module or a tensor."""
        for own, standard in ((self.embedding, EMBEDDING), (self.head, HEAD), (self.trunk, "model")):
            if is_within(path, own):
                return standard + path.removeprefix(own)
        return standard_name(path)


def is_within(path: str, ancestor: str) -> bool:
    return f"{path}.".startswith(f"{ancestor}.")


def model_class(config: Any) -> Any:
    """The class that generates text with this config, unless the config alone rules it out."""
    text, kind = config.get_text_config(decoder=True), type(config)
    if config.is_encoder_decoder or getattr(text, "add_cross_attention", False):
        raise UnsupportedError("it is an encoder-decoder model, and only decoders are supported")
    mappings = [transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING] * (text is not config)
    found = next((each[kind] for each in [*mappings, transformers.MODEL_FOR_CAUSAL_LM_MAPPING] if kind in each), None)
    if kind in transformers.MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", False):
        raise UnsupportedError("it is an encoder, and only decoders are supported")
    if found is None:
        raise UnsupportedError("transformers has no class that generates text with it")
    for key, most in _LIMITS.items():
        checks.integer(key, getattr(text, key, 1), 1, most)
    if others := sorted(set(getattr(text, "layer_types", None) or ()) - _PAGED_LAYERS):
        raise UnsupportedError(f"its {others[0]!r:.60} layers keep a cache that paged attention cannot express")
    if getattr(found, "_is_stateful", False):
        raise UnsupportedError("it has recurrent layers, whose state paged attention cannot express")
    return found


def context_limit(text: Any) -> int:
    """The most positions for which RoPE's frequencies, and the scale of the queries, stay as they begin."""
    rope = getattr(text, "rope_parameters", None) or {}
    layer_types: list[str | None] = [kind for kind, own in rope.items() if isinstance(own, dict)]
    limit = min(max_positions(text, kind) for kind in layer_types or [None])
    return min(limit, text.floor_scale - 1) if tunes_temperature(text) else limit


def tunes_temperature(text: Any) -> bool:
    """As Llama 4 does, by positions that its attention counts for itself."""
    return bool(getattr(text, "attn_temperature_tuning", False))


def construct(config: Any, dtype: torch.dtype) -> Any:
    """With eager attention. Its parameters are on the meta device, and its buffers on the host."""
    with BUILDING, torch.device("meta"):
        model = model_class(config)._from_config(
            deepcopy(config), dtype=dtype, attn_implementation="eager", experts_implementation="eager"
        )
    checks.integer("The size of its buffers", sum(each.nbytes for each in model.buffers()), 0, _MOST_BUFFER_BYTES)
    for module in model.modules():
        module._is_hf_initialized = next(module.buffers(), None) is None  # only buffers need their values
        for name, buffer in list(module.named_buffers(recurse=False)):
            module._buffers[name] = torch.zeros_like(buffer, device="cpu")
    with torch.random.fork_rng(devices=[]):
        model.initialize_weights()
    for module in model.modules():
        _drop_host_reads(module)
        if type(module).__name__ == "Llama4TextMoe":
            llama4.route_experts(module)
    return model.eval().requires_grad_(False)


def use_attention(trunk: Any, implementation: str) -> None:
    """Also in layers that have a config of their own."""
    for module in trunk.modules():
        if isinstance(config := getattr(module, "config", None), transformers.PreTrainedConfig):
            config._attn_implementation_internal = implementation


def _drop_host_reads(module: Any) -> None:
    """Neither changes a result: one only warns, and the other renews RoPE's frequencies past `context_limit`."""
    if isinstance(module, transformers.PreTrainedModel):
        module.warn_if_padding_and_no_attention_mask = lambda *_: None
    kinds = getattr(module, "rope_type", None)
    if isinstance(kinds, dict):
        module.rope_type = {layer: _fixed(kind) for layer, kind in kinds.items()}
    elif isinstance(kinds, str):
        module.rope_type = _fixed(kinds)


def _fixed(rope_type: str) -> str:
    return "default" if rope_type in ("dynamic", "longrope") else rope_type
