"""Cases for graphs: a replay does what the function would do now, and nothing else."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from hal.conformance import latent, recurrent
from hal.conformance.case import Case, variants
from hal.conformance.decoder import Decoder, Shapes, Step
from hal.conformance.dense import random_norm
from hal.conformance.paged import LONGEST
from hal.conformance.rig import Rig, Unsupported, mapped, require
from hal.conformance.tokens import MIXED, REQUESTS, SLOTS, VOCABULARY, random_state
from hal.errors import CaptureError
from hal.graphs.capture import Graph
from hal.graphs.params import GraphType
from hal.ops.arithmetic import wide
from hal.ops.types import Experts, Linear, Router

TARGET, DRAFT, PREFILL = GraphType.TARGET, GraphType.DRAFT, GraphType.PREFILL


def require_graphs(rig: Rig) -> None:
    if not rig.backend.has_graphs:
        raise Unsupported("the backend has no graphs")


def capture(rig: Rig, fn: Callable[[], Any]) -> Graph[Any]:
    graph = rig.backend.capture(fn)
    rig.cleanup.callback(graph.close)
    return graph


def new_inputs(rig: Rig, op: str) -> None:
    """An op captured on one set of tensors is replayed with every one of them rewritten."""
    kernel, arguments = _bound(rig, op), _ARGUMENTS[op]
    static = rig.put(arguments(rig))
    graph = capture(rig, lambda: kernel(*static))
    for _ in range(2):
        fresh = rig.put(arguments(rig))
        rewrite(static, fresh)
        replayed = _tensors((rig.get(graph.replay()), static))  # A recurrent op's state is among its arguments.
        for actual, eager in zip(replayed, _tensors((kernel(*fresh), fresh)), strict=True):
            (rig.close_to if eager.is_floating_point() else rig.same)("The replay on new inputs", actual, eager)


def _bound(rig: Rig, op: str) -> Callable[..., Any]:
    """`op` with its packed weights, if it has any. Like a model, it looks the op up at each call."""
    if op == "linear":
        layer = rig.ops.pack(rig.put(Linear(rig.randn(160, 64, scale=1 / 8), norm=random_norm(rig, 64), gated=True)))
        return lambda x: rig.ops.linear(x, layer)
    if op == "experts":
        packed = rig.ops.pack_experts(rig.put(Experts(*(rig.randn(4, rows, 32, scale=1 / 6) for rows in (64, 32)))))
        return lambda x, *routing: rig.ops.experts(x, packed, *routing)
    return lambda *arguments: getattr(rig.ops, op)(*arguments)


def rewrite(static: object, fresh: object) -> None:
    """Copy each tensor in `fresh` into its counterpart in `static`."""
    for into, values in zip(_tensors(static), _tensors(fresh), strict=True):
        into.copy_(values)


def _tensors(value: object) -> list[Tensor]:
    found: list[Tensor] = []

    def note(tensor: Tensor) -> Tensor:
        found.append(tensor)
        return tensor

    mapped(note, value)
    return found


def _sample_arguments(rig: Rig) -> tuple[Any, ...]:
    options = {name: [values[at] for at in rig.shuffled(len(values))] for name, values in MIXED.items()}
    state, pending = random_state(rig, options, bias=True), rig.randint(VOCABULARY, REQUESTS, 3)
    return rig.randn(REQUESTS, 4, VOCABULARY), state, rig.shuffled(SLOTS)[:REQUESTS], pending


def _scan_arguments(rig: Rig, make: Callable[..., recurrent.Subject], **sizes: int) -> tuple[Any, ...]:
    subject = make(rig, **sizes)
    rows = (rig.randn(3 * 4, columns) for columns in subject.columns)
    return *rows, subject.layer, subject.state, rig.shuffled(recurrent.SLOTS - 1)[:3] + 1, rig.randint(5, 3)


def _experts_arguments(rig: Rig) -> tuple[Any, ...]:
    chosen = torch.stack([rig.shuffled(4)[:2] for _ in range(5)]).to(torch.int32)
    return rig.randn(5, 32), chosen, wide(rig.randn(5, 2)).sigmoid()


_ARGUMENTS: dict[str, Callable[[Rig], tuple[Any, ...]]] = {
    "linear": lambda rig: (rig.randn(19, 64),),
    "rms_norm": lambda rig: (rig.randn(19, 75), random_norm(rig, 75)),
    "swiglu": lambda rig: (rig.randn(19, 74),),
    "conv": partial(_scan_arguments, make=recurrent.conv, channels=139),
    "selective_scan": partial(_scan_arguments, make=recurrent.selective_scan, channels=19, rank=3, size=5),
    "gated_delta": partial(
        _scan_arguments, make=recurrent.gated_delta, heads=2, key_heads=2, key_size=7, value_size=19
    ),
    "route": lambda rig: (rig.randn(18, 75), Router(rig.randn(5, 75, scale=1 / 8), count=3)),
    "experts": _experts_arguments,
    "sample": _sample_arguments,
    "lookup": lambda rig: (rig.randint(2, 10, 13), rig.randint(13, 10) + 1, rig.shuffled(10)[1:], 5, 1, 3),
}


def plain_torch(rig: Rig) -> None:
    """Torch's own ops, views and writes in place. Each replay takes effect exactly once."""
    x, total = rig.put((torch.zeros(6, dtype=torch.int64), torch.zeros(2, 3, dtype=torch.int64)))

    def accumulate() -> Tensor:
        total[1].add_(x[::2] * 2)
        return torch.where(x > 40, x, total.sum()).view(2, 3)

    graph, expected = capture(rig, accumulate), torch.zeros(2, 3, dtype=torch.int64)
    for _ in range(3):
        values = rig.randint(100, 6)
        x.copy_(rig.put(values))
        result = graph.replay()
        expected[1] += values[::2] * 2
        rig.same("The state that a replay changes in place", total, expected)
        rig.same("The replay's result", result, torch.where(values > 40, values, expected.sum()).view(2, 3))


def no_python(rig: Rig) -> None:
    if rig.backend.capabilities.poison:
        raise Unsupported("a sanitizing backend runs the function again on purpose")
    x = rig.put(rig.randn(4))
    calls: list[None] = []

    def counted() -> Tensor:
        calls.append(None)
        return x + 1

    graph = capture(rig, counted)
    calls.clear()
    rig.get(graph.replay())
    require(not calls, "The function's Python ran again at replay.")


def replays(
    rig: Rig,
    shapes: Shapes,
    steps: Sequence[Step],
    eager_ops: Sequence[str] = (),
    up_front: bool = True,
    longest: int = LONGEST,
) -> None:
    decoder = Decoder(rig, shapes, eager_ops, longest=longest)
    if up_front:
        decoder.capture_all()
    for step in steps:
        decoder.check(step)


def capture_leaves_no_trace(rig: Rig) -> None:
    """Capture comes while the buffers hold live requests, as it does on first use."""
    decoder = Decoder(rig, _ALL_TYPES)
    decoder.check(Step(TARGET, 1, {0: 9, 1: 30, 2: 131, 3: 2}))
    decoder.capture_all()
    decoder.check_cache("Capture")


def draft_then_target(rig: Rig) -> None:
    """One step's two graphs are queued back to back, on the same host mirror."""
    decoder = Decoder(rig, {TARGET: [(2, 4)], DRAFT: [(2, 1)]})
    decoder.capture_all()
    for first, second in [(3, 40), (128, 5), (16, 17)]:
        decoder.check(Step(DRAFT, 1, {0: first, 3: second}), Step(TARGET, 4, {0: first + 3, 3: second + 3}))


def overlapped(rig: Rig) -> None:
    if not rig.backend.capabilities.overlap:
        raise Unsupported("the backend does not declare overlap")
    decoder = Decoder(rig, _ALL_TYPES, mirrored=False)
    decoder.capture_all()
    decoder.check(*_INTERLEAVED)


def failed_capture(rig: Rig, host_read: bool) -> None:
    """Graphs from before and after a failure both work. Whether a host read is refused is up to the device."""
    decoder = Decoder(rig, {TARGET: [(1, 1), (2, 1)]})
    decoder.check(Step(TARGET, 1, {1: 5}))
    x, calls = rig.put(rig.randn(4)), []

    def failing() -> None:
        calls.append(x + 1)
        if host_read:
            calls[-1].sum().item()
        elif len(calls) > 1:  # The first call is the warm-up.
            raise CaptureError("This failure is part of the case.")

    with suppress(CaptureError):
        rig.backend.capture(failing).close()
        require(host_read, "An error in the function did not come out of `capture`.")
    calls.clear()
    decoder.check(Step(TARGET, 1, {0: 7, 2: 20}))
    decoder.check(Step(TARGET, 1, {1: 6}))


def capture_after_close(rig: Rig) -> None:
    for length in (5, 40):
        decoder = Decoder(rig, {TARGET: [(1, 1)]})
        decoder.check(Step(TARGET, 1, {0: length}))
        decoder.registry.close()


def guarded(case: Case) -> Case:
    """`case`, unsupported on a backend with no graphs."""

    def check(rig: Rig) -> None:
        require_graphs(rig)
        case.check(rig)

    return replace(case, check=check)


def _lengths(graph_type: GraphType, width: int) -> dict[str, object]:
    lengths = [width, 17, 300, 5]
    steps = [Step(graph_type, width, {0: one, 2: other}) for one, other in zip(lengths, lengths[::-1], strict=True)]
    return {"shapes": {graph_type: [(2, width)]}, "steps": steps}


def _batches(width: int, counts: Sequence[int]) -> list[Step]:
    """Requests change rows and sit steps out, so that what a larger batch left in a buffer belongs to a live one."""
    return [
        Step(TARGET, width, {(turn + row) % 4: 14 + 5 * turn + 37 * row for row in range(count)})
        for turn, count in enumerate(counts)
    ]


_ALL_TYPES: Shapes = {TARGET: [(1, 4), (4, 4), (4, 1)], DRAFT: [(1, 1), (4, 1)], PREFILL: [(1, 24)]}
_INTERLEAVED = [
    Step(PREFILL, 24, {1: 24}),
    Step(DRAFT, 1, {0: 15, 1: 25, 3: 127}),
    Step(TARGET, 4, {0: 18, 1: 28, 3: 130}),
    Step(DRAFT, 1, {3: 131}),
    Step(PREFILL, 24, {2: 140}),
    Step(TARGET, 1, {2: 141, 0: 19}),
    Step(TARGET, 4, {3: 134}),
    Step(DRAFT, 1, {3: 135, 2: 142, 1: 29, 0: 20}),
]
_CASES = [
    Case("graphs/replay/plain-torch", plain_torch),
    Case("graphs/replay/no-python", no_python),
    *(Case(f"graphs/replay/{op}", partial(new_inputs, op=op)) for op in _ARGUMENTS),
    *variants("graphs/lengths", replays, {"decode": _lengths(TARGET, 1), "draft-steps": _lengths(DRAFT, 1)}),
    *variants("graphs/lengths", replays, {"verify": _lengths(TARGET, 4)}, each_dtype=True),
    Case("graphs/lengths/latent", latent.new_lengths),
    *variants(
        "graphs/batches",
        replays,
        {
            "sizes": {"shapes": {TARGET: [(1, 4), (2, 4), (4, 4)]}, "steps": _batches(4, [4, 1, 2, 4, 2])},
            "padded": {"shapes": {TARGET: [(4, 4)]}, "steps": _batches(4, [4, 1, 3, 2])},
        },
    ),
    *variants(
        "graphs/interleaved",
        partial(replays, shapes=_ALL_TYPES, steps=_INTERLEAVED),
        {"captured-up-front": {}, "captured-on-first-use": {"up_front": False}},
    ),
    Case("graphs/interleaved/draft-then-target", draft_then_target),
    Case("graphs/interleaved/overlapped", overlapped),
    *variants(
        "graphs/piecewise",
        partial(replays, shapes=_ALL_TYPES, steps=_INTERLEAVED),
        {"attention": {"eager_ops": ["attention"]}, "adjacent-ops": {"eager_ops": ["linear", "rope_cache"]}},
    ),
    Case("graphs/capture/leaves-no-trace", capture_leaves_no_trace),
    Case("graphs/capture/after-close", capture_after_close),
    *variants(
        "graphs/capture", failed_capture, {"after-error": {"host_read": False}, "after-host-read": {"host_read": True}}
    ),
]
CASES = [guarded(case) for case in _CASES]
