"""Laying decodes and chunks out in passes."""

import random

import pytest

from specdec.engine.plan import Chunk
from specdec.worker import prompt_graphs
from specdec.worker.packing import MAX_CHUNK_PADDING, Packer

MOST, SEATS = 3000, 80
PACKERS = {
    "rectangles": Packer(False, MOST),
    "rectangles-in-graphs": Packer(False, MOST, prompt_graphs.rectangles(700), strict=True),
    "ragged": Packer(True, MOST, prompt_graphs.ragged(700, SEATS, [0, 3])),
    "ragged-in-graphs": Packer(True, MOST, prompt_graphs.ragged(700, SEATS, [3]), strict=True),
}


def tokens_of(chunks):
    return [(chunk.slot, at) for chunk in chunks for at in range(chunk.start, chunk.start + chunk.count)]


def random_chunks(rng, room):
    counts = [rng.randint(1, rng.choice([8, 20, 20, 900])) for _ in range(rng.randint(1, 20))]
    return [Chunk(at, rng.randint(0, 50), count) for at, count in enumerate(counts) if sum(counts[: at + 1]) <= room]


def check(passes, chunks):
    covered = tokens_of(chunk for each in passes for chunk in each.chunks)
    assert sorted(covered, key=lambda token: token[0]) == tokens_of(chunks)  # each request's in order
    for each in passes:
        layout, offsets = each.layout, each.offsets
        assert each.decodes <= layout.decodes <= layout.tokens // layout.width
        assert len({chunk.slot for chunk in each.chunks}) == len(each.chunks) <= layout.chunks
        assert offsets[-1] <= layout.tokens <= MOST
        for chunk, first, end in zip(each.chunks, offsets, offsets[1:], strict=False):
            assert 0 <= end - first - chunk.count <= (0 if layout.ragged else MAX_CHUNK_PADDING)


@pytest.mark.parametrize("name", PACKERS)
def test_every_token_is_covered_once_with_bounded_padding(name):
    packer, graphed = PACKERS[name], 0
    for seed in range(100):
        rng = random.Random(seed)
        decodes, width = rng.choice([0, 1, 33, 60]), 4
        chunks = random_chunks(rng, MOST - decodes * width)
        passes = list(packer.passes(decodes, width, chunks))
        check(passes, chunks)
        assert [each.decodes for each in passes] == [decodes, *[0] * (len(passes) - 1)]
        assert len(passes) == 1 or packer.strict
        assert not packer.strict or all(each.layout in packer.graphs for each in passes if each.chunks)
        graphed += passes[-1].layout in packer.graphs
    assert graphed > 10 or not packer.graphs


@pytest.mark.parametrize("ragged", [False, True])
def test_a_catch_up_of_any_length_goes_in_turns(ragged):
    chunks = [*random_chunks(random.Random(1), 10**6), Chunk(99, 7, 2 * MOST + 5)]
    check(list(Packer(ragged, MOST).in_turns(chunks)), chunks)


def test_the_smallest_graph_that_fits_is_taken():
    packer = PACKERS["ragged-in-graphs"]
    for decodes, count, shape in ((0, 128, (0, 128)), (2, 121, (47, 192)), (3, 500, (32, 512)), (33, 300, (79, 512))):
        (only,) = packer.passes(decodes, 4, [Chunk(1, 0, count)])
        assert (only.layout.decodes, only.layout.tokens) == shape
