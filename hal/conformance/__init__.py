"""The op and graph cases that every backend must pass. They need torch alone.

for case in select(CASES, "attention float32"):
    result = case.run(MyBackend)
"""

from hal.conformance import (
    activations,
    candidates,
    dense,
    features,
    fp8_cache,
    graphs,
    latent,
    masked,
    members,
    paged,
    programs,
    quantized,
    ragged_recurrent,
    real,
    recurrent,
    routed,
    softmax,
    suffix,
    tokens,
    trees,
)
from hal.conformance.case import Case, Result, Status, select

CASES: tuple[Case, ...] = (
    *members.CASES,
    *dense.CASES,
    *paged.CASES,
    *latent.CASES,
    *recurrent.CASES,
    *routed.CASES,
    *tokens.CASES,
    *graphs.CASES,
    *programs.CASES,
    *real.CASES,
    *features.CASES,
    *ragged_recurrent.CASES,
    *quantized.CASES,
    *fp8_cache.CASES,
    *masked.CASES,
    *trees.CASES,
    *candidates.CASES,
    *suffix.CASES,
    *softmax.CASES,
    *activations.CASES,
)

__all__ = ["CASES", "Case", "Result", "Status", "select"]
