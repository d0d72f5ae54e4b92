"""Mixtral: Mistral with routed experts in every layer."""

import re
from typing import Any

from specdec.models.architecture import Architecture
from specdec.models.families.qwen3_moe import Mlps, Qwen3Moe
from specdec.models.layers.experts import Mixture

_PROJECTIONS = {"w1": "gate_proj", "w2": "down_proj", "w3": "up_proj"}


class Mixtral(Qwen3Moe):
    def __init__(self, config: Any) -> None:
        self.arch = Architecture.read(config, "all")
        experts, count = config.num_local_experts, config.num_experts_per_tok
        mixture = Mixture(experts=experts, inner=config.intermediate_size, count=count, renormalise=True)
        self._mlps = Mlps(mixture, range(config.num_hidden_layers))

    def renamed(self, name: str) -> str:
        name = name.replace(".block_sparse_moe.", ".mlp.")
        return re.sub(r"(?<=\.)w[123](?=\.)", lambda found: _PROJECTIONS[found[0]], name)
