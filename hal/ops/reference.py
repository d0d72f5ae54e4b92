"""Every op in readable torch, with static shapes and no host read, so that any device can capture it.

The methods themselves are in `hal.ops.topics`.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from hal.errors import HalError, unknown
from hal.ops.topics.attention import AttentionOps
from hal.ops.topics.dense import DenseOps
from hal.ops.topics.recurrent import RecurrentOps
from hal.ops.topics.tokens import TokenOps

# The ops that run in a step, as opposed to at load.
KERNELS = (
    "linear",
    "quantized_rows",
    "rms_norm",
    "add_rms_norm",
    "swiglu",
    "prepare_rope",
    "rope_cache",
    "attention",
    "latent_cache",
    "latent_attention",
    "expanded_attention",
    "sample",
    "lookup",
    "suffix_lookup",
    "top_logits",
    "sampling_scores",
    "best_first",
    "move_entries",
    "conv",
    "selective_scan",
    "mamba2_scan",
    "gated_delta",
    "route",
    "experts",
)


class Ops(DenseOps, AttentionOps, RecurrentOps, TokenOps):
    """The kernels that models call. A backend overrides those that it can do better.

    Inputs are contiguous and left unchanged, and results are new contiguous tensors. No op waits for the device.
    Keyword-only arguments belong to the features in `hal.ops.features`.
    """

    def exact(self) -> "Ops | None":
        """At load: ops that give a token the same bits whatever else is in its pass, or None if there are none.

        The promise covers `linear`, `rms_norm`, `rope_cache`, `attention`, `route`, `experts` and `sample`.
        """
        return None


@contextmanager
def intercept(ops: Ops, names: Iterable[str], handler: Callable[..., Any]) -> Iterator[None]:
    """Meanwhile, send calls of these kernels to `handler(kernel, *args, **kwargs)`. Costs nothing outside."""
    before = {name: vars(ops).get(name) for name in check_kernels(names)}
    try:
        for name in before:
            setattr(ops, name, partial(handler, getattr(ops, name)))
        yield
    finally:
        for name, outer in before.items():
            if outer is None:
                vars(ops).pop(name, None)
            else:
                setattr(ops, name, outer)


def check_kernels(names: Iterable[str]) -> frozenset[str]:
    names = list(names)
    for name in names:
        if name not in KERNELS:
            raise HalError(unknown("op", name, KERNELS))
    return frozenset(names)
