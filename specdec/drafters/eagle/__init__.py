"""EAGLE-1/2 and EAGLE-3 heads, as SafeAILab, SpecForge and speculators publish them."""

from specdec.config import SpeculativeConfig
from specdec.drafters.base import Blueprint
from specdec.drafters.chain import Chain
from specdec.drafters.eagle.heads import Eagle1, Eagle3
from specdec.drafters.eagle.source import HeadSource
from specdec.drafters.eagle.wiring import default_draft_tokens, eagle1_wiring, eagle3_wiring
from specdec.models.architecture import Architecture


def blueprint(method: str, source: HeadSource, target: Architecture, options: SpeculativeConfig) -> Blueprint:
    count = default_draft_tokens(source)
    if method == "eagle3":
        third = eagle3_wiring(source, target, options)
        return Blueprint(method, count, lambda site, model: Chain(Eagle3(source.weights(site), third, model)))
    first = eagle1_wiring(source, target, options)
    return Blueprint(method, count, lambda site, model: Chain(Eagle1(source.weights(site), first, model)))
