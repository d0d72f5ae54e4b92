"""Fitting chunks into passes."""

import random

import pytest

from specdec.engine.plan import Chunk
from specdec.worker import packing


@pytest.mark.parametrize("seed", range(20))
def test_packing_covers_every_token_once_with_bounded_padding(seed):
    rng = random.Random(seed)
    chunks = [Chunk(at, rng.randint(0, 50), rng.randint(1, rng.choice([20, 3000]))) for at in range(12)]
    wanted = sorted((chunk.slot, at) for chunk in chunks for at in range(chunk.start, chunk.start + chunk.count))
    for passes in (packing.grouped(chunks, 3000), packing.bucketed(chunks, packing.prefill_buckets(2500))):
        covered = []
        for group, width in passes:
            assert len(group) * width <= 3000
            assert all(0 <= width - chunk.count <= packing.MAX_CHUNK_PADDING for chunk in group)
            covered += [(chunk.slot, at) for chunk in group for at in range(chunk.start, chunk.start + chunk.count)]
        assert sorted(covered) == wanted
