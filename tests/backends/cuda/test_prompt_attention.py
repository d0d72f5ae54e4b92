"""Each path of the attention kernels for prompts, with their thresholds lowered so that small calls reach it."""

from dataclasses import replace
from functools import partial

import pytest
import torch

from hal.conformance import Case, Status, ragged
from hal.conformance.ragged import PADDING, Call
from hal.conformance.real import attention, needles
from hal.conformance.real.pages import Expanded, Grouped, Latent, Pages

GPU = torch.cuda.is_available()
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::DeprecationWarning")]

CHUNKS = [(2, 420), PADDING, (150, 290), (1, 1), (40, 40), (9, 75)]
EXPANDED = Expanded(2, 64, 32, unturned=32, value=16)


@pytest.fixture
def run(create, monkeypatch):
    """Runs a check with some of the kernels' constants changed, and returns the names of the kernels launched."""
    from hal_cuda.kernels.card import Card

    launched, launch = set(), Card.launch
    monkeypatch.setattr(
        Card, "launch", lambda card, kernel, *a, **k: launched.add(kernel.fn.__name__) or launch(card, kernel, *a, **k)
    )

    def run(check, constants=None, exact=False, dtype=torch.float16):
        def make():
            backend = create()
            backend.ops = backend.ops.exact() if exact else backend.ops
            return backend

        for name, value in {"pieces._FEWEST_KEYS": 64, **(constants or {})}.items():
            monkeypatch.setattr(f"hal_cuda.kernels.{name}", value)
        result = Case("", check, dtype).run(make)
        assert result.status is Status.PASSED, result.trace or result.detail
        return launched

    return run


@pytest.mark.parametrize(
    ("layer", "call", "block_size"),
    [
        (Grouped(3, 1, 80), Call(CHUNKS, (3, 2)), 5),
        (Grouped(2, 2, 64, window=200), Call(CHUNKS, (0, 70), in_graph=True), 16),
        (Grouped(2, 1, 64, window=1), Call(CHUNKS, (1, 0)), 16),
        (Grouped(4, 1, 64), Call([(3, 700), (1, 30)], (3, 2)), 16),
        (Grouped(4, 1, 64, window=300), Call([(40, 700)], (0, 0)), 16),
        (Grouped(1, 1, 64), Call([(65, 129)], (0, 0)), 16),
        (Grouped(1, 1, 32), Call([PADDING, (1, 5), (2, 9)] * 12, (0, 0)), 16),
        (Latent(3, 64, 32), Call([(3, 400), PADDING, (12, 12)], (3, 2)), 5),
    ],
    ids=["odd-sizes", "window", "window-of-one", "split", "split-window", "one-over", "36-requests", "split-latent"],
)
def test_ragged_attention(run, layer, call, block_size):
    assert "_finish" in run(partial(ragged.attention, layer=layer, call=call, block_size=block_size))


@pytest.mark.skipif(not GPU, reason="needs a GPU")
@pytest.mark.parametrize("layer", [Grouped(32, 8, 128), Grouped(32, 8, 64, window=700), Grouped(16, 4, 256)])
def test_repeated_calls_give_the_same_bits(run, layer, monkeypatch):
    """Groups of warps that wait for each other wrongly would seldom show it in one call."""
    from hal_cuda.kernels import ragged as kernels

    def repeated(*args, once=kernels.attention):
        first = once(*args)
        assert not torch.stack([(once(*args) != first).any() for _ in range(300)]).any()
        return first

    monkeypatch.setattr(kernels, "attention", repeated)
    call = Call([(300, 300), (7, 5000), (1000, 1900), (33, 33)], (0, 0))
    assert "_finish" in run(partial(ragged.attention, layer=layer, call=call), dtype=torch.bfloat16)


@pytest.mark.parametrize(
    ("in_graph", "constants", "expands"),
    [
        (False, {"expanded._MOST_ABSORBED": 30}, True),
        (False, {"expanded._MOST_ABSORBED": 5, "expanded._WORKSPACE_BYTES": 100 * 384}, True),
        (True, {}, True),
        (True, {"expanded._WORKSPACE_BYTES": 100 * 384}, False),
        (False, {}, False),
    ],
    ids=["eager", "eager-in-segments", "graph", "graph-too-large", "absorbed"],
)
def test_expanded_attention(run, in_graph, constants, expands):
    launched = run(partial(ragged.attention, layer=EXPANDED, call=Call(CHUNKS, (3, 2), in_graph)), constants)
    assert ("_attend_dense" in launched) == expands


def test_a_rectangle_is_expanded_too(run):
    check = partial(attention.attention, layer=EXPANDED, lengths=[40, 130], width=40)
    assert "_attend_dense" in run(check, {"expanded._MOST_ABSORBED": 30}, dtype=torch.float32)


@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.parametrize("is_ragged", [False, True])
def test_blocks_before_the_window_are_not_read(run, is_ragged, exact):
    """The engine has given them back, and their places in the table name the scratch block."""

    def check(rig):
        layer, lengths, call = Grouped(2, 1, 64, window=40), [300, 123], Call([(20, 300), (20, 123)], (0, 0))
        pages = Pages(rig, layer, call.lengths)
        scene = ragged.Scene(rig, layer, pages, call) if is_ragged else needles.Scene(rig, layer, pages, lengths, 20)
        for part in pages.parts:
            part[0] = torch.nan
        for table, length in zip(scene.batch.block_table, lengths, strict=True):
            table[: (length - 20 - layer.window + 1) // pages.block_size] = 0
        scene.check(
            "The output", rig.get(layer.attend(rig.ops, rig.put(scene.queries), pages.cache, rig.put(scene.batch)))
        )

    assert ("_divide" if is_ragged and not exact else "_attend") in run(check, exact=exact)


@pytest.mark.parametrize("window", [None, 100])
def test_exact_mode_gives_a_ragged_call_the_bits_of_rectangles(run, window):
    def check(rig):
        layer, call = Grouped(3, 1, 64, window=window), Call([(2, 600), PADDING, (50, 190), (1, 1)], (30, 2))
        pages = Pages(rig, layer, call.lengths)
        scene = ragged.Scene(rig, layer, pages, call)
        (queries,), batch = rig.put((scene.queries, scene.batch))
        whole = layer.attend(rig.ops, (queries,), pages.cache, batch)
        scene.check("The output", rig.get(whole))
        for at in (0, 2, 3):
            own, rows = slice(at, at + 1), slice(*batch.spans.host[at : at + 2])
            alone = replace(batch, block_table=batch.block_table[own], lengths=batch.lengths[own], spans=None)
            alone = replace(alone, width=rows.stop - rows.start)
            rig.same(f"Request {at}", whole[rows], layer.attend(rig.ops, (queries[rows],), pages.cache, alone))

    assert run(check, exact=True, dtype=torch.bfloat16 if GPU else torch.float16) == {"_attend", "_merge"}
