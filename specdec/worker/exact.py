"""Switching a backend to ops whose results do not depend on the batch, or saying why that cannot be done."""

import hal
from specdec.errors import SpecdecError
from specdec.models.protocol import Model


def make_exact(backend: hal.Backend, target: Model) -> None:
    """Only the target matters: a drafter's rounding changes no output."""
    ops = backend.ops.exact()
    if ops is None:
        cause = f"backend {backend.name!r} has no batch-invariant kernels"
    elif not all(spec.attention_op == "attention" for spec in target.caches.specs):
        cause = "this model has recurrent or latent-attention layers, which have no batch-invariant kernels"
    else:
        backend.ops = ops
        return
    raise SpecdecError(f"exact cannot be met: {cause}. Leave it out; with dtype float32, differences are far rarer.")
