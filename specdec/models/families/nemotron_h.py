"""Nemotron-H and Nemotron 3: each layer is one of Mamba-2, attention with no rotation, an MLP, or routed experts."""

import re
from typing import Any

import hal
from specdec.common import checks
from specdec.models.architecture import MAX_LAYERS, Architecture, Declined
from specdec.models.decoder import Decoder, Trunk
from specdec.models.families.base import Family
from specdec.models.families.mtp import MtpLayout
from specdec.models.layers.attention import Attention
from specdec.models.layers.experts import Mixture
from specdec.models.layers.halves import MixerLayer, MlpLayer
from specdec.models.layers.layer import Layer, Mlp
from specdec.models.layers.mamba2 import Mamba2, Mamba2Shape
from specdec.models.layers.residual import Sublayer
from specdec.models.layers.ungated_experts import UngatedExperts
from specdec.models.weights import Weights

MAMBA, ATTENTION, MLP, EXPERTS = _KINDS = ("M", "*", "-", "E")  # a layer's letter in a config's patterns
_ACTIVATIONS = {"relu2": "relu2", "silu": "silu", "swish": "silu", "gelu_pytorch_tanh": "gelu_tanh"}
# From the names in a checkpoint to those that the shared layers ask for.
_RENAMES = [
    (re.compile(r"^model\.backbone\."), "model."),
    (re.compile(r"^(model|mtp)\.embeddings?\."), r"\1.embed_tokens."),
    (re.compile(r"(?<=\d)\.norm\."), ".input_layernorm."),
    (re.compile(r"\.mixer\.(?=[qkvo]_proj\.|[kv]_scale$)"), ".self_attn."),
]


class NemotronH(Family):
    shardable = True

    @classmethod
    def respelt(cls, raw: dict[str, Any]) -> dict[str, Any]:
        """transformers overlooks `attention_head_dim`, and a `num_hidden_layers` that cuts the list of layers short."""
        raw = dict(raw)
        if raw.get("head_dim") is None and raw.get("attention_head_dim") is not None:
            raw["head_dim"] = raw["attention_head_dim"]
        for key in ("hybrid_override_pattern", "mtp_hybrid_override_pattern"):
            if key in raw and not (isinstance(raw[key], str) and set(raw[key]) <= set(_KINDS)):
                raise checks.refuse(key, f"a string of the letters {' '.join(_KINDS)}", raw[key])
        for key in ("hybrid_override_pattern", "layers_block_type"):
            if isinstance(raw.get(key), str | list) and isinstance(raw.get("num_hidden_layers"), int):
                raw[key] = raw[key][: raw["num_hidden_layers"]]
        return raw

    def __init__(self, config: Any) -> None:
        self._kinds, steps = config.hybrid_override_pattern, config.num_nextn_predict_layers
        checks.integer("The number of layers", len(self._kinds), 1, MAX_LAYERS)
        self._mtp_kinds = config.mtp_hybrid_override_pattern if steps else ""
        if config.mlp_hidden_act not in _ACTIVATIONS:
            raise Declined(
                f"mlp_hidden_act is {config.mlp_hidden_act!r:.60}, and not one of {', '.join(_ACTIVATIONS)}."
            )
        self._activation = hal.Activation(_ACTIVATIONS[config.mlp_hidden_act])
        config.rms_norm_eps = checks.number("layer_norm_epsilon", config.layer_norm_epsilon, 0, 1)
        config.rope_parameters = None  # Published configs have a `rope_theta` that nothing reads.
        self.arch = Architecture.read(config, silu=False, mlp_bias=config.mlp_bias)
        self._mamba = Mamba2Shape.read(config)
        if EXPERTS in self._kinds + self._mtp_kinds:
            self._mixture, self._latent = _mixture(config), config.moe_latent_size
        if checks.integer("num_nextn_predict_layers", steps, 0, MAX_LAYERS):
            self.mtp = self._mtp_layout(steps)

    def renamed(self, name: str) -> str:
        for pattern, standard in _RENAMES:
            name = pattern.sub(standard, name)
        return name

    def listed_as(self, module: str) -> str:
        return re.sub(r"^model\.", "backbone.", module.replace(".self_attn.", ".mixer."))

    def build(self, weights: Weights) -> Decoder:
        decoder = Decoder(weights, self.arch, Trunk(self._layer, norm="norm_f"))
        weights.finish()
        return decoder

    def _layer(self, weights: Weights, prefix: str, arch: Architecture, at: int) -> Layer:
        if self._kinds[at] == MAMBA:
            return MixerLayer(Mamba2(weights, prefix, arch, self._mamba))
        if self._kinds[at] == ATTENTION:
            return MixerLayer(Attention(weights, prefix, arch, None))
        return MlpLayer(self._mlp(weights, prefix, self._kinds[at]))

    def _mlp(self, weights: Weights, prefix: str, kind: str) -> Sublayer:
        arch, own = self.arch, f"{prefix}.mixer"
        norm = weights.norm(f"{prefix}.input_layernorm", arch.hidden, arch.eps)
        if kind == MLP:
            return Mlp(weights, own, arch.hidden, arch.intermediate, norm, arch.mlp_bias, self._activation, gated=False)
        return UngatedExperts(
            weights, own, arch.hidden, self._mixture, norm, self._activation, self._latent, arch.mlp_bias
        )

    def _mtp_layout(self, steps: int) -> MtpLayout:
        """Each draft step has a run of layers. The first holds what joins the inputs, and the last the final norm."""
        count, refusal = len(self._mtp_kinds), None
        if self._mtp_kinds not in (ATTENTION + EXPERTS, ATTENTION + MLP):
            refusal = f"its layers are {self._mtp_kinds!r:.60}, and not attention followed by experts or an MLP"
        return MtpLayout(
            prefix="mtp.",
            spare=tuple(f"mtp.layers.{at}." for at in range(count, count * steps)),
            embedding_norm="mtp.layers.0.enorm",
            hidden_norm="mtp.layers.0.hnorm",
            projection="mtp.layers.0.eh_proj",
            final_norm="mtp.layers.1.final_layernorm",
            embedding="mtp.embed_tokens",
            output="mtp.lm_head",
            layer=self._mtp_layer,
            refusal=refusal,
        )

    def _mtp_layer(self, weights: Weights) -> Layer:
        return Layer(
            Attention(weights, "mtp.layers.0", self.arch, None), self._mlp(weights, "mtp.layers.1", self._mtp_kinds[1])
        )


def _mixture(config: Any) -> Mixture:
    shared = config.moe_shared_expert_intermediate_size
    if config.moe_latent_size is not None:
        checks.integer("moe_latent_size", config.moe_latent_size, 1, 2**24)
    return Mixture(
        experts=config.n_routed_experts,
        inner=config.moe_intermediate_size,
        count=config.num_experts_per_tok,
        renormalise=config.norm_topk_prob,
        sigmoid=True,
        groups=config.n_group,
        kept_groups=config.topk_group,
        scale=checks.number("routed_scaling_factor", config.routed_scaling_factor, 0, 1e6),
        shared_inner=checks.integer("moe_shared_expert_intermediate_size", shared, 1, 2**24),
    )
