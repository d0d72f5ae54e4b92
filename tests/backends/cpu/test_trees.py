"""The CPU kernels for blocks, trees and candidates, at their own edges. The reference is the oracle."""

from dataclasses import replace

import pytest
import torch

import hal
from hal_cpu.kernels import jobs
from tests.backends.cpu.test_ops import OPS, REFERENCE, assert_rounded_once, in_float64, random_pass, random_state

pytestmark = pytest.mark.usefixtures("seeded_on_two_threads")


def random_marks(requests, width, span):
    return (torch.rand(requests, span, span) < 0.3).tril().logical_or(torch.eye(span))[:, -width:].contiguous()


@pytest.mark.parametrize(("block_size", "size"), [(1, 2), (5, 24), (48, 80)])
@pytest.mark.parametrize("window", [None, 1, 21])
def test_masked_attention_across_page_and_task_edges(block_size, size, window):
    """The request of length 4 is shorter than one of the spans, as padding may be."""
    for width, group, lengths in [(1, 3, [1, 17, 96]), (4, 1, [4, 50]), (37, 3, [37, 240]), (3, 50, [33])]:
        cache, batch = random_pass(lengths, width, block_size, 2, size, torch.float32)
        queries = torch.randn(len(lengths) * width, 2 * group, size)
        trees = [{"tree": random_marks(len(lengths), width, span)} for span in (width, width + 29)]
        for mask in ({"bidirectional": True}, *trees):
            exact = REFERENCE.attention(queries.double(), in_float64(cache), batch, 0.2, window, **mask)
            assert_rounded_once(OPS.attention(queries, cache, batch, 0.2, window, **mask), exact)


@pytest.mark.parametrize("window", [None, 9])
def test_a_tree_that_is_a_chain_attends_as_one_bit_for_bit(window):
    cache, batch = random_pass([8, 90], 8, 16, 2, 32, torch.float32)
    arguments = torch.randn(16, 6, 32), cache, batch, 0.2, window
    assert torch.equal(OPS.attention(*arguments, tree=torch.ones(2, 8, 8).tril().bool()), OPS.attention(*arguments))


@pytest.mark.parametrize(("size", "columns"), [(7, None), (1003, 300)])
def test_sample_under_a_tree_gives_the_reference_tokens(size, columns):
    vocabulary = torch.randperm(size)[:columns] if columns else None
    logits, pending = torch.randn(200, 4, columns or size) * 3, torch.randint(size, (200, 5))
    arguments, tree = (
        (logits, random_state(200, size), torch.randperm(200), pending, vocabulary),
        random_marks(200, 4, 5),
    )
    assert torch.equal(OPS.sample(*arguments, tree=tree), REFERENCE.sample(*arguments, tree=tree))


@pytest.mark.parametrize("count", [1, 16, 130])
def test_sampling_scores_are_the_references(count):
    logits = torch.randn(200, 2, 3, count) * 3
    logits[::2] = logits[::2].round()
    arguments = logits, random_state(200, 500), torch.randperm(200), torch.randperm(500)[:count], 1
    torch.testing.assert_close(OPS.sampling_scores(*arguments), REFERENCE.sampling_scores(*arguments))


@pytest.mark.parametrize("size", [1, 63, 64, 65, 700])
def test_top_logits_across_tile_edges(size):
    logits = torch.stack([torch.randn(size), torch.arange(size), -torch.zeros(size), torch.randn(size).round()])
    for count in {1, min(size, 5), size}:
        values, columns = OPS.top_logits(logits, count)
        assert torch.equal(values, logits.topk(count).values) and torch.equal(values, logits.gather(1, columns))
        assert columns.sort().values.diff().all()


def test_choosing_and_verifying_a_tree_is_one_native_call(monkeypatch):
    backend, calls, run = hal.load_backend("cpu"), [], jobs.run
    (cache, batch), state = random_pass([20], 5, 16, 1, 8, torch.float32), random_state(1, 16)
    logits, queries, slots, marks = torch.randn(3, 16), torch.randn(5, 2, 8), torch.tensor([0]), random_marks(1, 5, 5)
    moves, ancestors = batch.cache_slots[[3, 1]].view(2, 1, 1), marks[..., 1:].contiguous()

    def step(ops):
        scores, tokens = ops.top_logits(ops.sampling_scores(logits[None, :, None], state, slots).view(3, 16), 4)
        drafts, tree = ops.best_first(tokens[None], scores[None, :, None], 4)
        ops.move_entries([cache.keys, cache.values], *moves)
        return ops.sample(
            ops.attention(queries, cache, batch, 1.0, tree=tree)[None], state, slots, drafts, tree=ancestors
        )

    graph = backend.capture(lambda: step(backend.ops))
    monkeypatch.setattr(jobs, "run", lambda words, *rest: calls.append(words[jobs._JOBS]) or run(words, *rest))
    logits.normal_()
    assert torch.equal(graph.replay(), step(REFERENCE))
    assert calls == [7]
    slots.fill_(1)
    with pytest.raises(hal.HalError, match="slots 0 to 0"):
        graph.replay()


@pytest.mark.parametrize("wrong", [-1, 10**6])
def test_an_index_out_of_range_is_an_error(wrong):
    pages, state, logits = torch.zeros(2, 4, 3), random_state(1, 5), torch.zeros(1, 1, 1, 1)
    index, zero = torch.tensor([[wrong]]), torch.tensor([[0]])
    calls = [
        lambda: OPS.move_entries([pages], index, zero),
        lambda: OPS.move_entries([pages], zero, index),
        lambda: OPS.sampling_scores(logits, state, zero[0], index[0]),
        lambda: OPS.sampling_scores(logits, state, index[0], zero[0]),
    ]
    for call in calls:
        with pytest.raises(hal.HalError, match=str(wrong)):
            call()


def test_a_size_that_does_not_fit_is_an_error():
    (cache, batch), state = random_pass([9], 2, 4, 2, 8, torch.float32), random_state(1, 5)
    tokens, narrow = torch.zeros(1, 2, 3, dtype=torch.int64), torch.ones(1, 2, 1, dtype=torch.bool)
    calls = [
        ("a tree's mask", lambda: OPS.attention(torch.randn(2, 2, 8), cache, batch, 1.0, tree=narrow)),
        (
            "Lengths must",
            lambda: OPS.attention(
                torch.randn(2, 2, 8), cache, replace(batch, lengths=batch.lengths * 9), 1.0, bidirectional=True
            ),
        ),
        (
            "a tree's mask",
            lambda: OPS.sample(torch.randn(1, 2, 5), state, tokens[0, 0, :1], tokens[0, :1], tree=narrow),
        ),
        ("no 6 highest", lambda: OPS.top_logits(torch.randn(1, 5), 6)),
        ("not 7", lambda: OPS.best_first(tokens, torch.zeros(1, 2, 1, 3), 7)),
        ("log-probabilities", lambda: OPS.best_first(tokens, torch.zeros(1, 2, 2, 3), 2)),
    ]
    for message, call in calls:
        with pytest.raises(hal.HalError, match=message):
            call()
