"""Gemma 3 and 4, as text models. Each half of a layer has a norm after it, and each type of layer its own RoPE."""

from dataclasses import replace
from typing import Any

import torch

from specdec.common import checks
from specdec.errors import SpecdecError
from specdec.models.architecture import FULL, LAYER_TYPES, Architecture, Declined, layer_types
from specdec.models.decoder import Decoder, Trunk
from specdec.models.families.base import Family
from specdec.models.layers.attention import Attention
from specdec.models.layers.experts import Mixture
from specdec.models.layers.gemma import GELU, MlpAndExperts, NormedValueAttention, ScaledLayer
from specdec.models.layers.layer import Layer, Mlp
from specdec.models.layers.residual import Sublayer
from specdec.models.weights import Weights

_TANH_GELUS = ("gelu_pytorch_tanh", "gelu_new", "gelu_fast", "gelu_accurate")  # names of one function
_TOWERS = ("model.vision_", "model.audio_tower.", "model.embed_vision.", "model.embed_audio.")
_ENCODER = "use_bidirectional_attention makes it an encoder, and only decoders are supported."


class _Gemma(Family):
    shardable = True

    def _read(self, config: Any, **traits: Any) -> None:
        """Sets `arch`, which has the first layer's heads and RoPE, and every layer's own."""
        text = _text(config)
        if text.hidden_activation not in _TANH_GELUS:
            raise Declined(f"its hidden_activation is {text.hidden_activation!r:.60}.")
        text.dtype = text.dtype or config.dtype
        if (cap := text.final_logit_softcapping) is not None:
            traits["logit_cap"] = checks.number("final_logit_softcapping", cap, 0, 1e6, above=True)
        traits |= dict.fromkeys(("qkv_bias", "output_bias"), text.attention_bias)

        def read(kind: str) -> Architecture:
            checks.mapping(f"rope_parameters.{kind}", text.rope_parameters.get(kind))
            own = text.per_layer_config[kind]
            arch = Architecture.read(own, "by_type", layer_type=kind, silu=False, qk_norm=True, **traits)
            return replace(arch, embedding_scale=arch.hidden**0.5, tied=bool(config.tie_word_embeddings))

        kinds = layer_types(text)
        by_kind = {kind: read(kind) for kind in dict.fromkeys(kinds)}
        self._archs = [by_kind[kind] for kind in kinds]
        longest = by_kind.get(FULL, self._archs[0]).max_positions  # a window never spans the context
        self.arch = replace(self._archs[0], max_positions=longest)

    def renamed(self, name: str) -> str | None:
        """Some quantizers put the experts under `moe`."""
        return None if name.startswith(_TOWERS) else name.replace(".moe.experts.", ".experts.")

    def build(self, weights: Weights) -> Decoder:
        decoder = Decoder(weights, self.arch, Trunk(self._layer, archs=self._archs))
        weights.finish()
        return decoder

    def _layer(self, weights: Weights, prefix: str, arch: Architecture, at: int) -> Layer:
        mixer, mlp = self._attention(weights, prefix, arch, at), self._mlp(weights, prefix, arch)
        mixer.output_norm, mlp.output_norm = (
            weights.norm(f"{prefix}.post_{half}_layernorm", arch.hidden, arch.eps)
            for half in ("attention", "feedforward")
        )
        return Layer(mixer, mlp)

    def _attention(self, weights: Weights, prefix: str, arch: Architecture, at: int) -> Attention:
        return Attention(weights, prefix, arch, arch.windows[at])

    def _mlp(self, weights: Weights, prefix: str, arch: Architecture) -> Sublayer:
        return _dense_mlp(weights, prefix, arch)


class Gemma3(_Gemma):
    @classmethod
    def respelt(cls, raw: dict[str, Any]) -> dict[str, Any]:
        """RoPE parameters that name no type of layer are the full layers', as `rope_scaling` is."""
        if isinstance(text := raw.get("text_config"), dict):
            return raw | {"text_config": cls.respelt(text)}
        rope = raw.get("rope_parameters")
        is_flat = isinstance(rope, dict) and rope.keys().isdisjoint(LAYER_TYPES)
        return raw | {"rope_parameters": {FULL: rope}} if is_flat else raw

    def __init__(self, config: Any) -> None:
        text = _text(config)
        if text.use_bidirectional_attention:
            raise SpecdecError(_ENCODER)
        # transformers' classes take these two keys and do not apply them, so what is meant is unclear.
        if text.attn_logit_softcapping is not None:
            raise Declined("it sets attn_logit_softcapping.")
        if text.final_logit_softcapping is not None and text is not config:
            raise Declined("it sets final_logit_softcapping, and has a tower.")
        scalar = checks.number("query_pre_attn_scalar", text.query_pre_attn_scalar, 0, 2**24, above=True)
        self._read(config, attention_scale=scalar**-0.5, norm_offset=1.0)
        if self.arch.dtype == torch.float16:  # as AWQ and GPTQ checkpoints state
            self.arch = replace(self.arch, dtype=torch.bfloat16)

    def build(self, weights: Weights) -> Decoder:
        if weights.context.dtype == torch.float16:
            raise SpecdecError("Gemma 3's residual stream overflows float16. Set dtype to bfloat16 or float32.")
        return super().build(weights)


class Gemma4(_Gemma):
    """The config of its unified kind has no keys for per-layer inputs or experts."""

    def __init__(self, config: Any) -> None:
        text = _text(config)
        if text.use_bidirectional_attention == "all":
            raise SpecdecError(_ENCODER)
        if getattr(text, "hidden_size_per_layer_input", 0):
            raise Declined("its layers have inputs of their own (hidden_size_per_layer_input).")
        if text.num_kv_shared_layers:
            raise Declined("its layers share keys and values (num_kv_shared_layers).")
        self._read(config, attention_scale=1.0)
        self._keys_are_values = [text.attention_k_eq_v and kind == FULL for kind in text.layer_types]
        self._mixture = None
        if getattr(text, "enable_moe_block", False):
            count = checks.integer("top_k_experts", text.top_k_experts, 1, text.num_experts or 2**24)
            inner = text.moe_intermediate_size
            self._mixture = Mixture(experts=text.num_experts, inner=inner, count=count, renormalise=True)

    def _layer(self, weights: Weights, prefix: str, arch: Architecture, at: int) -> Layer:
        layer = super()._layer(weights, prefix, arch, at)
        factor = weights.take_wide(f"{prefix}.layer_scalar", 1, dummy_mean=1)
        return ScaledLayer(layer.mixer, layer.mlp, factor.to(weights.context.dtype))

    def _attention(self, weights: Weights, prefix: str, arch: Architecture, at: int) -> Attention:
        return NormedValueAttention(weights, prefix, arch, arch.windows[at], self._keys_are_values[at])

    def _mlp(self, weights: Weights, prefix: str, arch: Architecture) -> Sublayer:
        dense = _dense_mlp(weights, prefix, arch)
        return MlpAndExperts(weights, prefix, arch, dense, self._mixture) if self._mixture else dense


def _text(config: Any) -> Any:
    return getattr(config, "text_config", config)


def _dense_mlp(weights: Weights, prefix: str, arch: Architecture) -> Mlp:
    norm = weights.norm(f"{prefix}.pre_feedforward_layernorm", arch.hidden, arch.eps)
    return Mlp(weights, f"{prefix}.mlp", arch.hidden, arch.intermediate, norm, activation=GELU)
