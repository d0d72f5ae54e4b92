"""The kernels that prompts take: ragged and chunked recurrences, and experts with many tokens each."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import hal
from hal.conformance import Status, ragged_recurrent, recurrent, routed, select
from hal.conformance.case import Case, variants
from hal.conformance.rig import REFERENCE, TOLERANCE, widened

GPU = torch.cuda.is_available()
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::DeprecationWarning")]


@pytest.fixture
def create(create, monkeypatch):
    """With no GPU, the interpreter is taught to round as a card does: to bfloat16, and to TF32 in a product."""
    if GPU:
        return create

    import triton.language as tl
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    plain_cast, plain_dot = InterpreterBuilder.cast_impl, InterpreterBuilder.create_dot

    def cast(self, source, dtype):
        if source.dtype.scalar == tl.bfloat16:
            source = TensorHandle((source.data.astype(np.uint32) << 16).view(np.float32), tl.float32)
        if dtype.scalar != tl.bfloat16:
            return plain_cast(self, source, dtype)
        return TensorHandle(torch.tensor(source.data).bfloat16().view(torch.uint16).numpy(), tl.bfloat16)

    def dot(self, left, right, sums, precision, *rest):
        bits = np.uint32(0xFFFFE000 if precision.name == "TF32" else 0xFFFFFFFF)
        kept = (cast(self, each, tl.float32).data.view(np.uint32) & bits for each in (left, right))
        return plain_dot(self, *(TensorHandle(x.view(np.float32), tl.float32) for x in kept), sums, precision, *rest)

    monkeypatch.setattr(InterpreterBuilder, "cast_impl", cast)
    monkeypatch.setattr(InterpreterBuilder, "create_dot", dot)
    monkeypatch.setattr(create, "capabilities", hal.Capabilities())
    return create


def rectangle(rig, make, **sizes):
    """Wide enough to go in chunks, with requests that keep all, none or one whole chunk, and scratch twice."""
    subject, width = make(rig, **sizes), 66
    slots, kept = torch.tensor([4, 1, 2, 0, 0]), torch.tensor([width, 0, 64, 1, 3])
    inputs = rig.randn(len(slots) * width, sum(subject.columns)).split(subject.columns, 1)
    given, exact = (move((*inputs, subject.layer, subject.state, slots, kept)) for move in (rig.put, widened))
    actual, expected = rig.result(getattr(rig.ops, subject.op)(*given)), getattr(REFERENCE, subject.op)(*exact)
    live = (torch.arange(width) < (kept * (slots > 0))[:, None]).flatten()
    assert actual.isfinite().all()
    rig.close_to("The output", actual[live], expected[live])
    rig.close_to("The states", given[-3][1:], exact[-3][1:])


def repeated_keys_stay_close(rig):
    """The kit's hardest case, which it does not ask of bfloat16."""
    (case,) = select(ragged_recurrent.CASES, "repeated-keys/float32")
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(TOLERANCE, rig.dtype, 3 * TOLERANCE[rig.dtype])
        case.check(rig)


def on_a_small_card(rig, **sizes):
    """With no tensor copy engine."""
    rig.ops = type(rig.ops)(replace(rig.ops._card, shared_bytes=99 * 1024))
    routed.experts(rig, **sizes)


def sorting_places_every_pair_once(rig):
    """More blocks than the kernel sums at once, and experts with no pair, with a whole tile, and with one more."""
    from hal_cuda.kernels import crowded_experts

    counts = torch.tensor([0, 64, 1, 0, 33 * 1024, 63, 65])
    chosen = torch.arange(7).repeat_interleave(counts)[rig.shuffled(int(counts.sum()))].to(torch.int32)
    order, tiles, total = rig.get(tuple(crowded_experts._sort(rig.ops._card, rig.put(chosen), 7, 64)))
    rig.same("The pairs", order.sort().values, torch.arange(len(chosen)))
    rig.same("Their experts", chosen[order], chosen.sort().values)
    ends = enumerate(zip(counts.tolist(), counts.cumsum(0).tolist(), strict=True))
    expected = [[expert, first, end] for expert, (count, end) in ends for first in range(end - count, end, 64)]
    rig.same("The tiles", tiles[: int(total)], torch.tensor(expected))


def long_routing(rig, **sizes):
    from hal_cuda.kernels import route

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(route, "_MANY_TOKENS", 8)
        routed.route(rig, **sizes)


SCAN = {"make": recurrent.selective_scan, "channels": 16, "rank": 8, "size": 4, "spread": 0.25}
DELTA = {"make": recurrent.gated_delta, "heads": 2, "key_heads": 1, "key_size": 16, "value_size": 16}
PAST_ONE_SEARCH = {"counts": [0] * 126 + [2, 0, 3, 1], "unowned": (1, 1)}
CROWDS = {  # in small tiles, then in large ones
    "whole-tiles": {"tokens": (70, 200), "hidden": 256, "inner": 128, "experts": 4, "count": 2},
    "edges": {"tokens": (40, 140), "hidden": 264, "inner": 136, "experts": 5, "count": 3, "residual": True},
    "unaligned": {"tokens": (40, 140), "hidden": 43, "inner": 21, "experts": 5, "count": 3},
}
OWN = [
    *variants("rectangle", rectangle, {"scan": SCAN, "delta": DELTA}, each_dtype=True),
    Case("ragged/repeated-keys", repeated_keys_stay_close, torch.bfloat16),
    *variants(
        "ragged",
        ragged_recurrent.ragged,
        {
            "130-requests": {"make": recurrent.conv, "channels": 5, **PAST_ONE_SEARCH},
            "18-taps": {"make": recurrent.conv, "channels": 5, "taps": 18, "counts": [40, 3]},
            "only-padding": {**DELTA, "counts": [0, 0], "unowned": (0, 5)},
            "scan-of-32": {**SCAN, "channels": 40, "size": 32, "counts": [66]},
        },
    ),
    *select(variants("experts", routed.experts, CROWDS, each_dtype=True), "float16"),
    *select(variants("experts/small-card", on_a_small_card, CROWDS, each_dtype=True), "bfloat16"),
    Case("experts/sorting", sorting_places_every_pair_once),
    *variants("route", long_routing, {"one-part": {"tokens": 17, "hidden": 200, "experts": 5, "count": 3}}),
]
# The kit runs the other dtypes, and on a card this one too.
ROUNDED = [] if GPU else select(ragged_recurrent.CASES, "bfloat16 !real-")


@pytest.mark.parametrize("case", select(OWN, "!float64") + ROUNDED, ids=lambda case: case.name)
def test_case(case, create):
    result = replace(case, features=()).run(create)
    assert result.status is Status.PASSED, result.trace or result.detail


def test_exact_mode_takes_the_same_kernels_and_tiles_for_a_prompt_as_for_a_few_tokens(create):
    from hal_cuda.kernels.card import Card

    def launches(tokens):
        seen = []

        class Recorder(Card):
            def launch(self, kernel, grid, *args, **options):
                seen.append((kernel, options))

        ops, x = type(create().ops)(Recorder(-1, 132, 227 * 1024, chains=False)).exact(), empty(tokens, 64)
        ops.experts(x, hal.Experts(empty(8, 64, 64), empty(8, 64, 32)), *ops.route(x, hal.Router(empty(8, 64), 2)))
        return seen

    def empty(*shape):
        return torch.empty(shape, dtype=torch.bfloat16)

    assert launches(8192) == launches(17) != []
