"""The cases of Mamba-2's scan catch the faults that its kernels are prone to."""

import math
from dataclasses import replace

import pytest
import torch

import hal
from tests.hal.conformance.test_broken_ragged_recurrences import (
    first_offset_taken_for_zero,
    last_token_not_kept,
    state_not_carried_between_chunks,
    unowned_rows_left_as_they_were,
)
from tests.support.kit import failures, with_kernel

SCAN = hal.Ops().mamba2_scan


def backend(kernel):
    return with_kernel("mamba2_scan", hal.supports("mamba2", "ragged")(kernel))


def parts(xbc, state):
    """x, B and C."""
    channels = state.shape[1] * state.shape[2]
    return xbc[:, :channels], *xbc[:, channels:].chunk(2, 1)


def b_and_c_swapped(xbc, gate, steps, layer, state, *rest):
    x, writes, reads = parts(xbc, state)
    return SCAN(torch.cat([x, reads, writes], 1), gate, steps, layer, state, *rest)


def every_head_reads_the_first_group(xbc, gate, steps, layer, state, *rest):
    x, writes, reads = parts(xbc, state)
    first = reads[:, : state.shape[3]].repeat(1, reads.shape[1] // state.shape[3])
    return SCAN(torch.cat([x, writes, first], 1), gate, steps, layer, state, *rest)


def with_layer(change):
    return lambda xbc, gate, steps, layer, *rest: SCAN(xbc, gate, steps, replace(layer, **change(layer)), *rest)


def advances_while_verifying(xbc, gate, steps, layer, state, slots, kept):
    return SCAN(xbc, gate, steps, layer, state, slots, torch.full_like(slots, len(xbc) // len(slots)))


def keeps_at_least_one(*arguments):
    *rest, kept = arguments
    return SCAN(*rest, None if kept is None else kept.clamp(min=1))


def gate_taken_for_contiguous(xbc, gate, *rest):
    return SCAN(xbc, gate.as_strided(gate.shape, (gate.shape[1], 1)), *rest)


@pytest.mark.parametrize(
    ("kernel", "complaint"),
    [
        (b_and_c_swapped, "The output"),
        (every_head_reads_the_first_group, "The output"),
        (gate_taken_for_contiguous, "The output"),
        pytest.param(with_layer(lambda layer: {"step_limits": (0, layer.step_limits[1])}), "The output", id="shortest"),
        pytest.param(
            with_layer(lambda layer: {"step_limits": (layer.step_limits[0], math.inf)}), "The output", id="longest"
        ),
        pytest.param(with_layer(lambda layer: {"skip": layer.skip * 0}), "The output", id="skip"),
        pytest.param(with_layer(lambda layer: {"norm": replace(layer.norm, eps=1e-5)}), "The output", id="eps"),
        (advances_while_verifying, "keeps nothing"),
        (keeps_at_least_one, "kept no token"),
    ],
)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_fault_is_caught(kernel, complaint, dtype):
    (detail,) = failures(backend(kernel), f"mamba2_scan/odd-verify/{dtype}").values()
    assert complaint in detail


@pytest.mark.parametrize(
    "fault",
    [
        state_not_carried_between_chunks,
        first_offset_taken_for_zero,
        unowned_rows_left_as_they_were,
        last_token_not_kept,
    ],
)
def test_a_ragged_fault_is_caught(fault):
    broken = backend(lambda *arguments, spans: fault(SCAN, *arguments, spans=spans))
    (detail,) = failures(broken, "mamba2_scan/ragged-edges/float32").values()
    assert "differs" in detail


def test_a_sound_kernel_passes():
    assert not failures(backend(lambda *arguments, **spans: SCAN(*arguments, **spans)), "mamba2_scan float32")
