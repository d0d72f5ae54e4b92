"""The reference ops for blocks and trees, against torch's attention, a heap, and each path run as a chain."""

import heapq
from contextlib import ExitStack
from dataclasses import replace

import pytest
import torch
from torch.nn import functional

import hal
from hal.conformance.masks import random_trees
from hal.conformance.paged import batch_of
from hal.conformance.rig import Rig
from hal.conformance.tokens import MIXED, VOCABULARY, random_draw, random_state

OPS = hal.Ops()
SPAN = 9


@pytest.fixture
def rig():
    with ExitStack() as cleanup:
        yield Rig(hal.Backend, torch.float64, cleanup)


def whole_blocks(lengths, width, block_size):
    """Request b is block b."""
    return batch_of([[at] for at in range(len(lengths))], lengths, width, block_size, 1)


@pytest.mark.parametrize("window", [None, 1, 3, 8])
def test_bidirectional_attention_is_torchs_under_a_band(rig, window):
    lengths, width = [5, 17], 5
    queries, keys, values = rig.randn(2, width, 4, 8), rig.randn(2, 20, 2, 8), rig.randn(2, 20, 2, 8)
    keys[0, 5:] = values[1, 17:] = torch.nan
    batch = whole_blocks(lengths, width, 20)
    actual = OPS.attention(queries.flatten(0, 1), hal.KVCache(keys, values), batch, 8**-0.5, window, bidirectional=True)
    for at, length in enumerate(lengths):
        seen = torch.ones(length, length, dtype=torch.bool).tril((window or 99) - 1).triu(1 - (window or 99))
        operands = (x[at, :length].transpose(0, 1) for x in (queries, keys, values))
        expected = functional.scaled_dot_product_attention(*operands, seen[-width:], enable_gqa=True)
        torch.testing.assert_close(actual.split(width)[at], expected.transpose(0, 1).flatten(1))


def paths(trees, lengths):
    """For each row: its request, and the keys of its context and then of its path."""
    for request, (tree, length) in enumerate(zip(trees, lengths, strict=True)):
        for marks in tree:
            yield request, torch.cat([torch.arange(length - SPAN), length - SPAN + marks.nonzero()[:, 0]])


@pytest.mark.parametrize("window", [None, 2, 6, 12])
@pytest.mark.parametrize("width", [SPAN, 4])
def test_a_node_attends_as_the_end_of_its_path_would_in_a_chain(rig, width, window):
    """A path that is longer than the window is seen whole."""
    lengths = [SPAN, 12, 23, 30]
    trees, queries = random_trees(rig, 4, SPAN)[:, -width:], rig.randn(4 * width, 4, 8)
    keys, values = rig.randn(4, 32, 2, 8), rig.randn(4, 32, 2, 8)
    batch = whole_blocks(lengths, width, 32)
    actual = OPS.attention(queries, hal.KVCache(keys, values), batch, 0.4, window, tree=trees)
    for row, (request, seen) in enumerate(paths(trees, lengths)):
        chain = hal.KVCache(keys[request, seen][None], values[request, seen][None])
        reach = window and max(window, len(seen) - lengths[request] + SPAN)
        expected = OPS.attention(queries[row, None], chain, whole_blocks([len(seen)], 1, len(seen)), 0.4, reach)
        torch.testing.assert_close(actual[row], expected[0])


def test_so_it_does_in_latent_attention(rig):
    lengths, trees = [SPAN, 20], random_trees(rig, 2, SPAN)[:, -4:]
    queries, cache = (rig.randn(3, 8, 6), rig.randn(3, 8, 2)), rig.randn(2, 24, 8)
    actual = OPS.latent_attention(*queries, cache, whole_blocks(lengths, 4, 24), 0.4, tree=trees)
    for row, (request, seen) in enumerate(paths(trees, lengths)):
        own, batch = (x[:, row, None] for x in queries), whole_blocks([len(seen)], 1, len(seen))
        torch.testing.assert_close(
            actual[:, row, None], OPS.latent_attention(*own, cache[request, seen][None], batch, 0.4)
        )


@pytest.mark.parametrize("columns", [None, 77])
def test_a_node_samples_as_the_end_of_its_path_would_in_a_chain(rig, columns):
    draw = random_draw(rig, MIXED, rows=SPAN, pending=SPAN - 1, columns=columns, lead=3, bias=True)
    trees = random_trees(rig, len(draw.slots), SPAN)[..., 1:]
    actual = OPS.sample(*draw, tree=trees)
    for request, tree in enumerate(trees):
        for row, marks in enumerate(tree):
            logits, pending = draw.logits[request, row][None, None], draw.pending[request, marks][None]
            assert actual[request, row] == OPS.sample(
                logits, draw.state, draw.slots[request, None], pending, draw.vocabulary
            )


@pytest.mark.parametrize("ahead", [0, 2])
def test_the_highest_sampling_score_is_what_sample_picks(rig, ahead):
    """The pending tokens are no candidates, so no penalty counts them."""
    state, slots = random_state(rig, MIXED, bias=True, slots=61), rig.shuffled(61)[:60]
    candidates = rig.shuffled(VOCABULARY - 1)[:16] + 1
    logits = rig.randn(60, 3, 2, 16)
    scores = OPS.sampling_scores(logits, state, slots, candidates, ahead)
    for row in range(2):
        expected = OPS.sample(logits[:, :, row], state, slots, torch.zeros(60, ahead + 2).long(), candidates)
        assert torch.equal(candidates[scores[:, :, row].argmax(2)], expected)


def test_sampling_scores_are_logits_plus_gumbel_noise_times_the_temperature(rig):
    state, slots = random_state(rig, {"temperature": [0.5]}, slots=40), torch.arange(40)
    logits = rig.randn(40, 1, 1, VOCABULARY)
    noise = (OPS.sampling_scores(logits, state, slots) - logits) / 0.5
    assert (noise.mean(), noise.std()) == pytest.approx((0.5772, torch.pi / 6**0.5), abs=0.05)
    assert torch.equal(OPS.sampling_scores(logits, replace(state, temperature=torch.zeros(40)), slots), logits)


def by_a_heap(logprobs, nodes):
    """The likeliest paths, as tuples of candidates. Python's floats add these multiples of 1/4 exactly."""
    found, heap = [], [(0, 0, 0, ())]
    for node in range(1 + nodes):
        cost, _, _, path = heapq.heappop(heap)
        found.append(path)
        if len(path) < len(logprobs):
            level = logprobs[len(path)]
            for candidate, logprob in enumerate(level[path[-1] if path and len(level) > 1 else 0]):
                heapq.heappush(heap, (cost - logprob, node, candidate, (*path, candidate)))
    return found


@pytest.mark.parametrize(
    ("levels", "parents", "count", "nodes"), [(4, 5, 5, 20), (6, 1, 3, 17), (1, 1, 4, 4), (5, 1, 1, 5)]
)
def test_best_first_takes_what_a_heap_takes(rig, levels, parents, count, nodes):
    logprobs, tokens = -rig.randint(12, 30, levels, parents, count) / 4, rig.randint(10**6, 30, levels, count)
    for request, (chosen, tree) in enumerate(zip(*OPS.best_first(tokens, logprobs, nodes), strict=True)):
        found = by_a_heap(logprobs[request].tolist(), nodes)
        assert chosen.tolist() == [tokens[request, len(path) - 1, path[-1]] for path in found[1:]]
        assert tree.tolist() == [[path[: len(other)] == other for other in found] for path in found]


@pytest.mark.parametrize("value", [torch.nan, -torch.inf, torch.inf])
def test_best_first_gives_distinct_nodes_whatever_the_numbers(value):
    chosen, tree = OPS.best_first(torch.arange(6).view(1, 3, 2), torch.full((1, 3, 2, 2), value), 6)
    nodes = {tuple(chosen[0, marks].tolist()) for marks in tree[0, 1:, 1:]}
    assert len(nodes) == 6
    assert all([token // 2 for token in path] == list(range(len(path))) for path in nodes)


def test_entries_move_as_they_would_one_by_one(rig):
    pages = [rig.randn(3, 2, 5, 4).permute(0, 3, 1, 2), rig.randn(3, 4, 7).half()]
    sources, destinations = torch.tensor([[5, 7, 8], [10, 0, 0]]), torch.tensor([[4, 5, 6], [10, 0, 0]])
    expected = [each.flatten(0, 1).clone() for each in pages]
    OPS.move_entries(pages, sources, destinations)
    for each, slots in zip(pages, expected, strict=True):
        for source, destination in zip(sources.flatten(), destinations.flatten(), strict=True):
            slots[destination] = slots[source]
        assert torch.equal(each.flatten(0, 1), slots)
