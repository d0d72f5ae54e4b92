"""Any decoder that transformers has code for, and whose attention our paged cache can express."""

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

import torch

from specdec.models.architecture import Architecture
from specdec.models.checkpoint.tensors import Stored
from specdec.models.families.base import Family
from specdec.models.general.conversion import checkpoint_names, converted
from specdec.models.general.model import GeneralModel
from specdec.models.general.plan import study
from specdec.models.weights import Weights


class General(Family):
    shardable = True  # but for attention, which every rank holds whole

    def __init__(self, config: Any, why: str = "") -> None:
        self._config, self.why_general = config, why
        self._plan = plan = study(config)
        text, first = config.get_text_config(decoder=True), plan.attention[0]
        dtype, intermediate = config.dtype or text.dtype, getattr(text, "intermediate_size", None)
        self.arch = Architecture(
            hidden=plan.hidden,
            intermediate=intermediate if isinstance(intermediate, int) else 4 * plan.hidden,
            heads=first.heads,
            kv_heads=first.kv_heads,
            head_size=first.key_size,
            vocabulary=plan.vocabulary,
            eps=next((norm.eps for norm in plan.norms.values()), 1e-6),
            windows=(None,) * len(plan.layers),  # each attention call knows its own
            tied=plan.tied,
            max_positions=plan.max_positions,
            dtype=dtype if dtype in (torch.bfloat16, torch.float16) else torch.float32,
            init_std=getattr(text, "initializer_range", None) or 0.02,
            frequencies=torch.empty(0),
            rotary_scale=1.0,
            eager_calls=len(plan.eager.keys() - {""}),
            embedding_scale=plan.embedding_scale,
            logit_cap=getattr(text, "final_logit_softcapping", None),
        )
        self.tappable = plan.plain_stream
        self.uncapturable = next(iter(plan.eager.values()), None)
        self.has_graphs = "" not in plan.eager

    def converted(self, stored: Mapping[str, Stored]) -> Mapping[str, Stored]:
        return converted(self._config, self._plan, stored)

    def listed_as(self, module: str) -> str:
        return self._checkpoint_names(module)

    @cached_property
    def _checkpoint_names(self) -> Callable[[str], str]:
        return checkpoint_names(self._config, self._plan)

    def build(self, weights: Weights) -> GeneralModel:
        model = GeneralModel(weights, self.arch, self._config, self._plan)
        weights.finish()
        return model
