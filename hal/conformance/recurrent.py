"""Cases for `conv` and the scans."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hal.conformance.case import real_cases, small_cases, variants
from hal.conformance.dense import random_norm
from hal.conformance.rig import REFERENCE, Rig, require, widened
from hal.ops.arithmetic import wide
from hal.ops.types import Conv, DeltaRule, Mamba2, StateSpace

SLOTS = 6


class Subject(NamedTuple):
    """A recurrent op with its parameters, and a state table that is in use."""

    op: str
    columns: tuple[int, ...]  # of each input
    layer: Conv | StateSpace | Mamba2 | DeltaRule
    state: Tensor


def conv(rig: Rig, channels: int, taps: int = 4, bias: bool = True, capacity: int = SLOTS) -> Subject:
    layer = Conv(rig.randn(taps, channels, scale=0.5), rig.randn(channels) if bias else None)
    return Subject("conv", (channels,), layer, rig.randn(capacity, taps - 1, channels))


def selective_scan(rig: Rig, channels: int, rank: int, size: int, spread: float = 1, capacity: int = SLOTS) -> Subject:
    """`spread` scales how much the steps vary."""
    layer = StateSpace(
        (random_norm(rig, rank), random_norm(rig, size, eps=2**-3), random_norm(rig, size, eps=2**-2)),
        rig.randn(channels, rank, scale=spread * rank**-0.5),
        wide(rig.randn(channels, scale=spread, mean=-3)),
        -wide(rig.randn(channels, size)).exp(),
        wide(rig.randn(channels)),
    )
    state = wide(rig.randn(capacity, channels, size))
    return Subject("selective_scan", (channels, channels, rank + 2 * size), layer, state)


def mamba2_scan(
    rig: Rig,
    heads: int,
    groups: int,
    head_size: int,
    size: int,
    limits: tuple[float, float] = (0.0, math.inf),
    capacity: int = SLOTS,
) -> Subject:
    channels = heads * head_size
    rates, norm = -wide(rig.randn(heads)).exp(), random_norm(rig, channels, eps=2**-1)
    layer = Mamba2(wide(rig.randn(heads, mean=-3)), rates, wide(rig.randn(heads)), norm, limits)
    state = wide(rig.randn(capacity, heads, head_size, size, scale=size**-0.5))
    return Subject("mamba2_scan", (channels + 2 * groups * size, channels, heads), layer, state)


def gated_delta(rig: Rig, heads: int, key_heads: int, key_size: int, value_size: int, capacity: int = SLOTS) -> Subject:
    layer = DeltaRule(
        wide(rig.randn(heads, mean=-2)), -wide(rig.randn(heads)).exp(), random_norm(rig, value_size, 2**-6)
    )
    columns = 2 * key_heads * key_size + heads * value_size, heads * (value_size + 2)
    return Subject("gated_delta", columns, layer, wide(rig.randn(capacity, heads, key_size, value_size)))


def passes(
    rig: Rig,
    make: Callable[..., Subject],
    width: int,
    slots: list[int],
    kept: list[int],
    own_state: bool = False,
    **sizes: Any,
) -> None:
    """A pass that keeps nothing, and then the same pass keeping some tokens, on views of one wide tensor.

    With `own_state`, the table is from `new_delta_state`.
    """
    subject = make(rig, **sizes)
    joined, rows = rig.randn(len(slots) * width, sum(subject.columns)), torch.tensor(slots)
    state = _own_table(rig, subject.state) if own_state else rig.put(subject.state)
    before = subject.state.to(state.dtype)
    expected_state = widened(before)
    given: Any = *rig.input(joined).split(subject.columns, 1), rig.input(subject.layer), state, rig.input(rows)
    exact: Any = *widened(joined).split(subject.columns, 1), widened(subject.layer), expected_state, rows
    op, reference = getattr(rig.ops, subject.op), getattr(REFERENCE, subject.op)

    expected = reference(*exact, None)
    real = (rows > 0).repeat_interleave(width)
    rig.close_to("The output", rig.result(op(*given, None))[real], expected[real])
    rig.same("After a pass that keeps nothing, the state", state, before)

    counts = torch.tensor(kept)
    actual, after = rig.result(op(*given, rig.input(counts))), rig.get(state)
    require(actual.isfinite().all(), "An output past the kept tokens, or of the scratch slot, is not finite.")
    require(after[0].isfinite().all(), "The scratch slot's state is not finite.")
    live = (torch.arange(width) < counts[:, None]).flatten() & real
    rig.close_to("The output of the kept tokens", actual[live], expected[live])
    reference(*exact, counts)
    advanced = {slot for slot, count in zip(slots, kept, strict=True) if count}
    for slot in range(1, len(after)):
        if slot in advanced:
            rig.close_to(f"The state of slot {slot}", after[slot], expected_state[slot])
        else:
            rig.same(f"Slot {slot} kept no token, but its state", after[slot], before[slot])


def _own_table(rig: Rig, contents: Tensor) -> Tensor:
    state = rig.ops.new_delta_state(tuple(contents.shape), rig.dtype, rig.backend.device)
    require(state.dtype in (rig.dtype, contents.dtype), f"A new state is {state.dtype}: neither wide nor the model's.")
    rig.same("A new state", state, torch.zeros_like(contents))
    return state.copy_(rig.put(contents))


STEP = {"width": 1, "slots": [5, 2], "kept": [1, 1]}
VERIFY = {"width": 4, "slots": [3, 5, 1, 2, 0, 0], "kept": [1, 4, 0, 2, 4, 1]}
PROMPT = {"width": 19, "slots": [4, 1], "kept": [19, 9]}
# Mamba-2's sizes. The odd ones leave every tile partly empty, and their steps meet both limits.
MAMBA2 = {"heads": 4, "groups": 2, "head_size": 16, "size": 16}
ODD_MAMBA2 = {"heads": 6, "groups": 2, "head_size": 19, "size": 5, "limits": (0.02, 0.125)}
REAL_MAMBA2 = {"heads": 16, "groups": 2, "head_size": 64, "size": 128}
_BATCH = {"width": 2, "slots": list(range(1, 131)), "kept": [at % 3 for at in range(130)], "capacity": 131}

CASES = [
    *variants(
        "ops/conv",
        passes,
        {
            "step": {"make": conv, **STEP, "channels": 256, "bias": False},
            "odd-verify": {"make": conv, **VERIFY, "channels": 139},
            "prompt-two-taps": {"make": conv, **PROMPT, "channels": 48, "taps": 2},
        },
        each_dtype=True,
    ),
    *variants(
        "ops/selective_scan",
        passes,
        {
            "step": {"make": selective_scan, **STEP, "channels": 32, "rank": 160, "size": 16},
            "odd-verify": {"make": selective_scan, **VERIFY, "channels": 19, "rank": 3, "size": 5},
            "prompt": {"make": selective_scan, **PROMPT, "channels": 16, "rank": 8, "size": 16},
        },
        each_dtype=True,
    ),
    *variants(
        "ops/gated_delta",
        passes,
        {
            "step": {"make": gated_delta, **STEP, "heads": 4, "key_heads": 2, "key_size": 128, "value_size": 128},
            "odd-verify": {"make": gated_delta, **VERIFY, "heads": 2, "key_heads": 2, "key_size": 7, "value_size": 19},
            "prompt": {"make": gated_delta, **PROMPT, "heads": 1, "key_heads": 1, "key_size": 32, "value_size": 16},
        },
        each_dtype=True,
    ),
    *small_cases(
        "ops/mamba2_scan",
        passes,
        "mamba2",
        {
            "step": {**STEP, "heads": 2, "groups": 1, "head_size": 32, "size": 128},
            "odd-verify": {**VERIFY, **ODD_MAMBA2, "heads": 4},
            "prompt": {**PROMPT, **MAMBA2, "heads": 2},
        },
        make=mamba2_scan,
    ),
    *real_cases(
        "ops/mamba2_scan",
        passes,
        "mamba2",
        {
            "verify": {**VERIFY, **REAL_MAMBA2, "heads": 64, "groups": 8},
            "wide-state": {**STEP, "heads": 32, "groups": 1, "head_size": 80, "size": 256},
            "prompt": {**REAL_MAMBA2, "width": 133, "slots": [4, 2], "kept": [131, 0]},
            "130-requests": {**_BATCH, **MAMBA2},
        },
        make=mamba2_scan,
    ),
]
