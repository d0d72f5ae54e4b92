"""DeepSeek-V3, Kimi K2 and GLM-4.5: dense layers, then routed ones, then an MTP layer. GLM's attention is plain."""

from abc import abstractmethod
from dataclasses import replace
from typing import Any

from specdec.common import checks
from specdec.errors import SpecdecError
from specdec.models.architecture import MAX_LAYERS, Architecture
from specdec.models.decoder import Decoder, Trunk
from specdec.models.families.base import Family
from specdec.models.families.mtp import MtpLayout
from specdec.models.layers.attention import Attention
from specdec.models.layers.experts import Experts, Mixture
from specdec.models.layers.latent import LatentAttention, LatentShape
from specdec.models.layers.layer import Layer, Mixer, Mlp
from specdec.models.weights import Weights

# Published configs have these keys, for which transformers knows one value and ignores any other.
_FIXED = {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1}


class _Routed(Family):
    shardable = True

    def __init__(self, config: Any) -> None:
        for key, value in _FIXED.items():
            if (given := getattr(config, key, value)) != value:
                raise SpecdecError(f"{key} is {given!r:.60}, and only {value!r} is supported.")
        self._dense = checks.integer("first_k_dense_replace", config.first_k_dense_replace, 0, MAX_LAYERS)
        shared = checks.integer("n_shared_experts", config.n_shared_experts, 0, 2**10)
        self._mixture = Mixture(
            experts=config.n_routed_experts,
            inner=config.moe_intermediate_size,
            count=config.num_experts_per_tok,
            renormalise=bool(config.norm_topk_prob),
            sigmoid=True,
            groups=config.n_group,
            kept_groups=config.topk_group,
            scale=config.routed_scaling_factor,
            shared_inner=shared * config.moe_intermediate_size,
        )
        count = getattr(config, "num_nextn_predict_layers", 1) or 0
        if checks.integer("num_nextn_predict_layers", count, 0, MAX_LAYERS):
            self.mtp = self._mtp_layout(config.num_hidden_layers, count)

    def build(self, weights: Weights) -> Decoder:
        trunk = Trunk(lambda weights, prefix, _, at: self._layer(weights, prefix, routed=at >= self._dense))
        decoder = Decoder(weights, self.arch, trunk)
        weights.finish()
        return decoder

    @abstractmethod
    def _attention(self, weights: Weights, prefix: str) -> Mixer: ...

    def _layer(self, weights: Weights, prefix: str, routed: bool) -> Layer:
        mixer, arch, own = self._attention(weights, prefix), self.arch, f"{prefix}.mlp"
        norm = weights.norm(f"{prefix}.post_attention_layernorm", arch.hidden, arch.eps)
        if routed:
            return Layer(mixer, Experts(weights, own, arch.hidden, self._mixture, norm))
        return Layer(mixer, Mlp(weights, own, arch.hidden, arch.intermediate, norm))

    def _mtp_layout(self, first: int, count: int) -> MtpLayout:
        own = f"model.layers.{first}"
        return MtpLayout(
            prefix=f"{own}.",
            spare=tuple(f"model.layers.{at}." for at in range(first + 1, first + count)),
            embedding_norm=f"{own}.enorm",
            hidden_norm=f"{own}.hnorm",
            projection=f"{own}.eh_proj",
            final_norm=f"{own}.shared_head.norm",
            embedding=f"{own}.embed_tokens",
            output=f"{own}.shared_head.head",
            layer=lambda weights: self._layer(weights, own, routed=True),
        )


class DeepseekV3(_Routed):
    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self._sizes = sizes = LatentShape.read(config)
        arch = Architecture.read(config, qkv_bias=config.attention_bias, output_bias=config.attention_bias)
        if (rope := 2 * len(arch.frequencies)) != sizes.rope:
            raise SpecdecError(f"RoPE turns {rope} channels, but qk_rope_head_dim is {sizes.rope}.")
        self.arch = replace(arch, head_size=sizes.nope + sizes.rope)

    def _attention(self, weights: Weights, prefix: str) -> Mixer:
        return LatentAttention(weights, prefix, self.arch, self._sizes)


class KimiK2(DeepseekV3):
    @classmethod
    def respelt(cls, raw: dict[str, Any]) -> dict[str, Any]:
        return raw | {"model_type": "deepseek_v3"}


class KimiK25(KimiK2):
    """Its language model alone."""

    @classmethod
    def respelt(cls, raw: dict[str, Any]) -> dict[str, Any]:
        text = checks.mapping("text_config", raw.get("text_config"))
        checks.choice("text_config.model_type", text.get("model_type", "kimi_k2"), ["kimi_k2", "deepseek_v3"])
        outer = {key: raw[key] for key in ("dtype", "torch_dtype", "tie_word_embeddings") if raw.get(key) is not None}
        return super().respelt(text | outer)

    def renamed(self, name: str) -> str:
        """transformers saves the decoder's layers under the word that it has for the tower's."""
        return name.replace("model.blocks.", "model.layers.", 1)


class Glm4Moe(_Routed):
    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.arch = Architecture.read(
            config, partial_rotary=True, qkv_bias=config.attention_bias, qk_norm=config.use_qk_norm
        )

    def _attention(self, weights: Weights, prefix: str) -> Mixer:
        return Attention(weights, prefix, self.arch, None)
