"""EAGLE-1/2 and EAGLE-3 heads, as SafeAILab, SpecForge and speculators publish them."""

from collections.abc import Callable
from typing import TypeVar

from specdec.drafters.base import DrafterSpec
from specdec.drafters.chain import Chain, Head
from specdec.drafters.choice import Choice
from specdec.drafters.eagle.heads import Eagle1, Eagle3
from specdec.drafters.eagle.wiring import Eagle1Wiring, Eagle3Wiring, default_depth, eagle1_wiring, eagle3_wiring
from specdec.models.protocol import Model
from specdec.models.weights import Weights

Wiring = TypeVar("Wiring", Eagle1Wiring, Eagle3Wiring)


def drafter_spec(method: str, choice: Choice) -> DrafterSpec:
    source, target, options = choice.head, choice.target.arch, choice.config

    def plan(head: Callable[[Weights, Wiring, Model], Head], wiring: Wiring) -> DrafterSpec:
        depth = default_depth(source)
        return DrafterSpec(
            method, depth, lambda context, model: Chain(head(source.weights(context, wiring.arch), wiring, model))
        )

    if method == "eagle3":
        return plan(Eagle3, eagle3_wiring(source, target, options))
    return plan(Eagle1, eagle1_wiring(source, target, options))
