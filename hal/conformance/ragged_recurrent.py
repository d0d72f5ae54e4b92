"""Cases for ragged calls of `conv` and the scans."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hal.conformance import recurrent
from hal.conformance.case import Case, real_variants, select, variants
from hal.conformance.graphs import capture, guarded, rewrite
from hal.conformance.recurrent import Subject
from hal.conformance.rig import REFERENCE, Rig, widened
from hal.ops.types import DeltaRule, Mamba2, Spans

_FEATURES = ("ragged",)


class _Call(NamedTuple):
    rows: Tensor  # the op's inputs, side by side
    offsets: Tensor
    slots: Tensor
    kept: Tensor


def _new_call(rig: Rig, subject: Subject, counts: Sequence[int], before: int, tokens: int) -> _Call:
    """Requests with no rows are padding, in the scratch slot. Rows that no request owns are NaN."""
    offsets, kept = list(accumulate(counts, initial=before)), torch.tensor(counts)
    rows = rig.randn(tokens, sum(subject.columns))
    rows[:before] = rows[offsets[-1] :] = torch.nan
    slots = (1 + rig.shuffled(len(subject.state) - 1)[: len(counts)]) * (kept > 0)
    return _Call(rows, torch.tensor(offsets, dtype=torch.int32), slots, kept)


def _run(rig: Rig, subject: Subject, call: _Call, longest: int, host: tuple[int, ...] | None = None) -> Tensor:
    inputs, spans = call.rows.split(subject.columns, 1), Spans(call.offsets, longest, host)
    return getattr(rig.ops, subject.op)(*inputs, subject.layer, subject.state, call.slots, call.kept, spans=spans)


def _compare(rig: Rig, subject: Subject, call: _Call, actual: Tensor, after: Tensor) -> None:
    """With each request alone through the reference, as a rectangle."""
    offsets, slots, state = call.offsets.tolist(), call.slots.tolist(), widened(subject.state)
    for unowned in (actual[: offsets[0]], actual[offsets[-1] :]):
        rig.same("The output of rows that no request owns", unowned, torch.zeros_like(unowned))
    for request in call.kept.nonzero()[:, 0].tolist():
        own, alone = slice(offsets[request], offsets[request + 1]), slice(request, request + 1)
        inputs = widened(call.rows[own]).split(subject.columns, 1)
        rest = widened(subject.layer), state, call.slots[alone], call.kept[alone]
        rig.close_to(f"The output of request {request}", actual[own], getattr(REFERENCE, subject.op)(*inputs, *rest))
    for slot in range(1, len(state)):
        if slot in slots:
            rig.close_to(f"The state of slot {slot}", after[slot], state[slot])
        else:
            rig.same(f"Slot {slot} had no token, but its state", after[slot], subject.state[slot])


def ragged(
    rig: Rig,
    make: Callable[..., Subject],
    counts: Sequence[int],
    unowned: tuple[int, int] = (0, 0),
    host: bool = True,
    harden: Callable[[Subject, Tensor], Subject] | None = None,
    **sizes: Any,
) -> None:
    """One call, with `unowned` rows before and after the requests'. `harden` may change the layer and the rows."""
    subject = make(rig, capacity=len(counts) + 2, **sizes)
    call = _new_call(rig, subject, counts, unowned[0], sum(counts) + sum(unowned))
    subject = harden(subject, call.rows) if harden else subject
    placed = subject._replace(layer=rig.input(subject.layer), state=rig.put(subject.state))
    known = (max(counts), tuple(call.offsets.tolist())) if host else (len(call.rows), None)
    actual = rig.result(_run(rig, placed, _Call(*rig.input(tuple(call))), *known))
    _compare(rig, subject, call, actual, rig.get(placed.state))


def new_offsets(rig: Rig, make: Callable[..., Subject], **sizes: Any) -> None:
    """A graph is captured on padding alone, and replayed on requests that move and go on from the state left."""
    subject, tokens = make(rig, **sizes), 72
    placed = subject._replace(layer=rig.put(subject.layer), state=rig.put(subject.state))
    static = _Call(*rig.put(tuple(_new_call(rig, subject, [0, 0, 0], 0, tokens))))
    graph = capture(rig, lambda: _run(rig, placed, static, tokens))
    for before, counts in ((0, [tokens, 0, 0]), (5, [1, 30, 17]), (40, [0, 2, 0])):
        call = _new_call(rig, subject, counts, before, tokens)
        rewrite(static, rig.put(tuple(call)))
        actual, after = rig.get((graph.replay(), placed.state))
        _compare(rig, subject, call, actual, after)
        subject = subject._replace(state=after)


def _steep_decays(subject: Subject, rows: Tensor) -> Subject:
    """Of the delta rule: runs of tokens that forget everything, between runs that forget little."""
    heads = subject.state.shape[1]
    rows[torch.arange(len(rows)) % 29 < 20, -heads:] += 300
    return subject


def _steep_rates(subject: Subject, rows: Tensor) -> Subject:
    """The same of Mamba-2, where a long step also writes more. So the rates are high, and most steps very short."""
    assert isinstance(subject.layer, Mamba2)
    rows[torch.arange(len(rows)) % 29 >= 20, -subject.state.shape[1] :] -= 12
    return subject._replace(layer=replace(subject.layer, rates=subject.layer.rates * 2**14))


def _repeated_keys(subject: Subject, rows: Tensor) -> Subject:
    """Of the delta rule: one query and key throughout, written at nearly full strength, and hardly any decay."""
    assert isinstance(subject.layer, DeltaRule)
    _, heads, _, value_size = subject.state.shape
    keys = (subject.columns[0] - heads * value_size) // 2
    rows[:, : 2 * keys] = rows[0, :keys].repeat(2)
    rows[:, -2 * heads : -heads] += 4
    return subject._replace(layer=replace(subject.layer, rates=subject.layer.rates / 1024))


def _large_state(subject: Subject, rows: Tensor) -> Subject:
    """Past float16's range."""
    return subject._replace(state=subject.state * 2**17)


_EDGES = {"counts": [63, 0, 1, 65, 64, 2, 0], "unowned": (3, 18)}
_AS_IN_A_GRAPH = {"counts": [0, 17, 3], "unowned": (33, 1), "host": False}
_LONG = {"counts": [515, 1, 0, 128, 31], "unowned": (70, 5)}
_MANY = {"counts": [at * 7 % 5 for at in range(260)], "unowned": (9, 0)}
_DELTA = {"heads": 2, "key_heads": 1, "key_size": 32, "value_size": 16}
_SCAN = {"channels": 32, "rank": 8, "size": 16, "spread": 0.25}
_REPEATED_KEYS = {
    "ragged-repeated-keys": {"make": recurrent.gated_delta, **_DELTA, "counts": [131], "harden": _repeated_keys}
}

Table = Mapping[str, Mapping[str, object]]


def _cases(
    make: Callable[..., Subject], sizes: Mapping[str, object], small: Table, real: Table, *also: str
) -> list[Case]:
    """`sizes` hold where a row gives none. `also` are the op's own features."""
    op, common, features = make.__name__, {"make": make, **sizes}, (*_FEATURES, *also)
    small, real = (
        {f"ragged-{name}": {**common, **row} for name, row in table.items()}
        for table in ({"edges": _EDGES, **small}, {"260-requests": _MANY, **real})
    )
    return [
        *variants(f"ops/{op}", ragged, small, each_dtype=True, features=features),
        *real_variants(f"ops/{op}", ragged, real, features=features),
        *map(guarded, variants("graphs/offsets", new_offsets, {f"ragged-{op}": common}, features=features)),
    ]


CASES = [
    *_cases(
        recurrent.conv,
        {"channels": 48},
        {"odd-no-host": {**_AS_IN_A_GRAPH, "channels": 267, "taps": 5, "bias": False}},
        {"prompts": {**_LONG, "channels": 8192}},
    ),
    *_cases(
        recurrent.selective_scan,
        _SCAN,
        {
            "odd-no-host": {**_AS_IN_A_GRAPH, "channels": 19, "rank": 35, "size": 5},
            "one-long": {"counts": [131], "unowned": (62, 0), "size": 4},
        },
        {"prompts": {**_LONG, "channels": 640, "rank": 160}},
    ),
    *_cases(
        recurrent.mamba2_scan,
        {**recurrent.MAMBA2, "heads": 2, "groups": 1},
        {
            "odd-no-host": {**_AS_IN_A_GRAPH, **recurrent.ODD_MAMBA2},
            "steep-decays": {"counts": [70], "harden": _steep_rates},
            "large-state": {"counts": [9], "harden": _large_state},
        },
        {
            "prompts": {**_LONG, **recurrent.REAL_MAMBA2, "heads": 4},
            "wide-state": {"counts": [70, 3], "head_size": 80, "size": 256},
        },
        "mamba2",
    ),
    *_cases(
        recurrent.gated_delta,
        _DELTA,
        {
            "odd-no-host": {**_AS_IN_A_GRAPH, "key_heads": 2, "key_size": 7, "value_size": 83},
            "steep-decays": {"counts": [70], "harden": _steep_decays},
            "large-state": {"counts": [9], "harden": _large_state},
        },
        {"prompts": {**_LONG, "heads": 4, "key_heads": 2, "key_size": 128, "value_size": 128}},
    ),
    # Here a chunk's corrections cancel, and a kernel that rounds them to bfloat16 can exceed the tolerance.
    *select(variants("ops/gated_delta", ragged, _REPEATED_KEYS, each_dtype=True, features=_FEATURES), "!bfloat16"),
]
