"""Choosing, at load, which of a backend's ops serve a model and which give way to the reference."""

import logging
from collections.abc import Iterable
from functools import partial
from typing import Any

from hal.errors import HalError
from hal.graphs.cuts import current_cutter
from hal.ops.features import FEATURES, LAYOUTS, OPS, OPT_IN, describe, is_declared, is_overridden, lacking
from hal.ops.reference import Ops

log = logging.getLogger(__name__)

# The reference `linear` calls these on its own instance, so an override that calls `super()` reaches them too.
_CALLED_BY_LINEAR = {"rms_norm", "swiglu"}


class FallbackOps(Ops):
    """The reference for the ops in `replaced`, and `base` for the others. `base` itself is left as it is."""

    def __init__(self, base: Ops, replaced: frozenset[str]) -> None:
        self.base = base
        for name in OPS:
            setattr(self, name, partial(self._reference if name in replaced else self._forward, name))

    def _forward(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        return getattr(self.base, name)(*args, **kwargs)  # looked up for each call, as a capture intercepts `base`

    def _reference(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        op, cutter = getattr(Ops, name).__get__(self), current_cutter()
        if cutter and cutter.cut and name in cutter.eager_ops:
            return cutter.cut(op, *args, **kwargs)
        return op(*args, **kwargs)


def negotiate(
    backend: str, own: Ops, required: Iterable[str], optional: Iterable[str], exact: bool
) -> tuple[Ops, frozenset[str]]:
    """See `Backend.negotiate_ops`."""
    base = own.exact() if exact else own
    if base is None:
        raise HalError(f"Backend {backend!r} has no batch-invariant kernels.")
    required, optional = sorted(required), sorted(optional)
    lacks = lacking(base, required)
    if lacks and exact:  # The reference is not batch-invariant.
        raise HalError(f"Backend {backend!r} has no batch-invariant kernels that support {describe(base, lacks)}.")
    replaced = _with_dependants({name for names in lacks.values() for name in names})
    refused = {feature for feature, names in lacking(base, optional).items() if not replaced.issuperset(names)}
    for feature in OPT_IN.intersection(optional):
        if not is_declared(base, feature) or replaced.intersection(FEATURES[feature]):
            refused.add(feature)
    if lacking(base, ["quantized"]):  # A subclass with a `pack` of its own may have inherited the lookup.
        refused.add("quantized_rows")
    granted = frozenset(required) | (frozenset(optional) - refused)
    if not replaced:
        return base, granted
    log.warning(
        "Backend %r does not support %s, so these ops run on hal's slower reference: %s.",
        *(backend, describe(base, lacks), ", ".join(sorted(name for name in replaced if is_overridden(base, name)))),
    )
    return FallbackOps(base, replaced), granted


def _with_dependants(names: set[str]) -> frozenset[str]:
    if names & _CALLED_BY_LINEAR:
        names = names | {"linear"}
    return frozenset(names).union(*(group for group in LAYOUTS if names.intersection(group)))
