"""Op features: arguments and record fields that came after version 1, and which ops know them.

To add one, make it keyword-only with a default that means "unused", teach the reference ops, add a row to `FEATURES`
and write conformance cases that name it. Callers use it only once `Backend.negotiate_ops` has granted it.
"""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from hal.errors import HalError, unknown
from hal.ops.reference import KERNELS, Ops

F = TypeVar("F", bound=Callable[..., Any])

# Each feature's name, and every op that is handed its argument, or a record in which its field is set.
FEATURES: dict[str, tuple[str, ...]] = {
    "add_rms_norm": ("add_rms_norm",),
    "prepared_rope": ("prepare_rope", "rope_cache", "latent_cache"),
    "split_latent_cache": ("new_latent_cache", "latent_cache", "latent_attention", "expanded_attention"),
    "delta_state": ("new_delta_state", "gated_delta"),
    "greedy": ("sample",),
    "small_top_k": ("sample",),
    "expanded_attention": ("expanded_attention",),
    "ragged": (
        *("prepare_rope", "rope_cache", "attention", "latent_cache", "latent_attention", "expanded_attention"),
        *("conv", "selective_scan", "mamba2_scan", "gated_delta"),
    ),
    "quantized": ("quantized_bytes", "pack", "linear"),
    "quantized_experts": ("pack_experts", "experts"),
    "quantized_rows": ("quantized_rows",),
    "fp8_cache": ("new_cache", "rope_cache", "attention"),
    "bidirectional": ("attention",),
    "tree": ("attention", "sample", "move_entries"),
    "latent_tree": ("latent_attention",),
    "candidates": ("top_logits", "sampling_scores", "best_first"),
    "suffix_lookup": ("suffix_lookup",),
    "sinks": ("attention",),
    "softcap": ("attention",),
    "activation": ("pack", "linear"),
    "expert_activation": ("pack_experts", "experts"),
    "expert_bias": ("pack_experts", "experts"),
    "router_bias": ("route",),
    "mamba2": ("mamba2_scan",),
}
# These suit some devices and would slow others, so they are granted only where one of their ops declares them.
OPT_IN = frozenset(
    {"add_rms_norm", "prepared_rope", "split_latent_cache", "delta_state", "greedy", "small_top_k"}
    | {"expanded_attention", "ragged", "quantized", "quantized_experts", "quantized_rows", "fp8_cache"}
)
# The ops that came after version 1, and the feature that each came with.
_LATER_OPS = {
    "add_rms_norm": "add_rms_norm",
    "prepare_rope": "prepared_rope",
    "new_delta_state": "delta_state",
    "expanded_attention": "expanded_attention",
    "quantized_bytes": "quantized",
    "quantized_rows": "quantized_rows",
    "move_entries": "tree",
    **dict.fromkeys(FEATURES["candidates"], "candidates"),
    "suffix_lookup": "suffix_lookup",
    "mamba2_scan": "mamba2",
}

# Ops that share a layout of weights or cache, which no other backend's ops can read.
LAYOUTS = (
    ("quantized_bytes", "pack", "linear", "quantized_rows"),
    ("pack_experts", "experts"),
    ("new_cache", "rope_cache", "attention"),
    ("new_latent_cache", "latent_cache", "latent_attention", "expanded_attention"),
    ("new_delta_state", "gated_delta"),
)
OPS = frozenset(KERNELS).union(*LAYOUTS)


def supports(*features: str) -> Callable[[F], F]:
    """Declare that an op's override handles these features. Make it the outermost decorator.

    The claim is the function's own, so one that overrides or wraps it must claim again. A name that this release does
    not know has no effect, which lets a plugin written for a later release load.
    """
    if not all(isinstance(name, str) for name in features):
        raise HalError(f'hal.supports takes names of features, as in @hal.supports("name"), not {features!r}.')

    def mark(op: F) -> F:
        function = _function(op)
        function._hal_supports = function, _claims(op).union(features)
        return op

    return mark


def lacking(ops: Ops, features: Iterable[str]) -> dict[str, list[str]]:
    """Those of `features` that `ops` does not fully support, each with the overrides that do not claim it."""
    found = {}
    for feature in features:
        if feature not in FEATURES:
            raise HalError(unknown("op feature", feature, FEATURES))
        overrides = [name for name in FEATURES[feature] if is_overridden(ops, name)]
        if names := [name for name in overrides if feature not in _claims(getattr(ops, name))]:
            found[feature] = names
    return found


def is_declared(ops: Ops, feature: str) -> bool:
    """By any of the feature's ops."""
    return any(feature in _claims(getattr(ops, name)) for name in FEATURES[feature])


def present(ops: Ops, names: Iterable[str]) -> list[str]:
    """`names`, less each later op's name that a plugin written before that op uses for something else."""
    taken = {name for name, feature in _LATER_OPS.items() if name in lacking(ops, [feature]).get(feature, ())}
    return [name for name in names if name not in taken]


def describe(ops: Ops, lacks: dict[str, list[str]]) -> str:
    """A result of `lacking` in words. Claims that this release does not know are named too: they may be misspelt."""
    words = "; ".join(f"{feature!r} in {', '.join(names)}" for feature, names in lacks.items())
    claimed = {claim for names in lacks.values() for name in names for claim in _claims(getattr(ops, name))}
    strange = ", ".join(map(repr, sorted(claimed - FEATURES.keys())))
    return f"{words} (it declares {strange}, which this release does not know)" if strange else words


def is_overridden(ops: Ops, name: str) -> bool:
    """By a subclass or by an attribute of the instance."""
    op = getattr(ops, name)
    return _function(op) is not getattr(Ops, name) or getattr(op, "__self__", None) is not ops


def _function(op: Callable[..., Any]) -> Any:
    return getattr(op, "__func__", op)


def _claims(op: Callable[..., Any]) -> frozenset[str]:
    function = _function(op)
    owner, features = getattr(function, "_hal_supports", (None, frozenset()))
    return features if owner is function else frozenset()  # `functools.wraps` copies the attribute to a wrapper
