"""The ops that an engine holds: the backend's own, its exact ones, or the reference where a feature is missing."""

import hal
from specdec.errors import SpecdecError
from specdec.models.context import OpFeatures
from specdec.models.matrices import packing
from specdec.models.protocol import Model
from specdec.state.slots import PROMISES


def choose_ops(backend: hal.Backend, target: Model, asked: OpFeatures, exact: bool) -> tuple[hal.Ops, OpFeatures]:
    """`asked` is from the build on the meta device, and the features returned are for the real one.

    For `exact` only the target matters: a drafter's rounding changes no output.
    """
    optional = {*asked.optional, *PROMISES, "ragged"} - (packing.FEATURES if exact else set())
    try:
        ops, granted = hal.Backend.negotiate_ops(backend, asked.required, optional, exact)
    except hal.HalError as error:
        if not exact:
            raise
        raise _inexact(str(error).removesuffix(".").replace("Backend", "backend", 1)) from error
    if exact and any(spec.attention_op != "attention" for spec in target.caches.specs):
        raise _inexact("this model has recurrent or latent-attention layers, which have no batch-invariant kernels")
    if "fp8_cache" in optional - granted:
        raise SpecdecError(f"Backend {backend.name!r} has no FP8 cache. Set kv_cache_dtype to auto.")
    return ops, OpFeatures(granted)


def _inexact(cause: str) -> SpecdecError:
    return SpecdecError(f"exact cannot be met: {cause}. Leave it out; with dtype float32, differences are far rarer.")
