"""Ragged recurrences with the faults that chunked kernels are prone to."""

from dataclasses import replace
from itertools import pairwise

import pytest
import torch

import hal
from hal.conformance import Status, ragged_recurrent, select
from tests.support.kit import failures, with_kernel

OPS = hal.Ops()


def in_chunks(op, *arguments, spans, carried=True):
    """A right kernel, which takes 64 tokens of one request at a time."""
    *inputs, layer, state, slots, kept = arguments
    y = torch.zeros_like(op(*inputs, layer, state.clone(), slots, kept, spans=spans))
    for slot, (start, end) in zip(slots[:, None], pairwise(spans.offsets.tolist()), strict=True):
        for first in range(start, end, 64):
            own = slice(first, min(first + 64, end))
            count = torch.tensor([own.stop - first]) if carried or own.stop == end else None
            y[own] = op(*(x[own] for x in inputs), layer, state, slot, count)
    return y


def state_not_carried_between_chunks(op, *arguments, spans):
    return in_chunks(op, *arguments, spans=spans, carried=False)


def first_offset_taken_for_zero(op, *arguments, spans):
    return in_chunks(op, *arguments, spans=replace(spans, offsets=spans.offsets - spans.offsets[0]))


def unowned_rows_left_as_they_were(op, *arguments, spans):
    y = op(*arguments, spans=spans)
    y[int(spans.offsets[-1]) :] = 1
    return y


def last_token_not_kept(op, *arguments, spans):
    *rest, state, slots, kept = arguments
    y = op(*rest, state.clone(), slots, kept, spans=spans)
    op(*rest, state, slots, (kept - 1).clamp(min=0), spans=spans)
    return y


def host_offsets_relied_on(op, *arguments, spans):
    return op(*arguments, spans=replace(spans, offsets=torch.tensor(spans.host, dtype=torch.int32)))


def state_held_in_the_models_dtype(op, *arguments, spans):
    state = arguments[-3]
    state.copy_(state.to(arguments[0].dtype))
    return op(*arguments, spans=spans)


def complaints(name, kernel, words):
    op = hal.supports("ragged")(lambda *arguments, spans: kernel(getattr(OPS, name), *arguments, spans=spans))
    return list(failures(with_kernel(name, op), f"ops/{name}/ragged- {words}").values())


@pytest.mark.parametrize("name", ["conv", "selective_scan", "gated_delta"])
@pytest.mark.parametrize(
    ("kernel", "words", "complaint"),
    [
        (state_not_carried_between_chunks, "edges", "The output of request 3"),
        (first_offset_taken_for_zero, "edges", "no request owns"),
        (unowned_rows_left_as_they_were, "edges", "no request owns"),
        (last_token_not_kept, "edges", "The state of slot"),
        (host_offsets_relied_on, "no-host", "NoneType"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_a_wrong_kernel_is_caught(name, kernel, words, complaint):
    (found,) = complaints(name, kernel, f"{words} float32")
    assert complaint in found


def test_a_state_that_overflows_is_caught():
    (found,) = complaints("gated_delta", state_held_in_the_models_dtype, "large-state /float16")
    assert "The output of request 0" in found


@pytest.mark.parametrize("name", ["conv", "selective_scan", "gated_delta"])
def test_a_right_kernel_that_takes_chunks_passes(name):
    assert complaints(name, in_chunks, "float32") == []


def test_the_reference_passes_in_every_dtype():
    results = [case.run(hal.Backend) for case in select(ragged_recurrent.CASES, "ops/ !real-")]
    assert {result.status for result in results} == {Status.PASSED}
