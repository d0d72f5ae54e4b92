"""The reference for ragged calls. The kit checks its values."""

import torch

import hal
from hal.ops import ragged


def test_a_long_chunk_beside_short_ones_is_not_padded():
    offsets, rows, calls = (2, 102, 103, 103, 106), torch.arange(1.0, 109)[:, None], []
    spans = hal.Spans(torch.tensor(offsets, dtype=torch.int32), 100, offsets)

    def op(x, slots, kept):
        calls.append((len(x), slots.tolist(), kept.tolist()))
        return x

    result = ragged.recur(op, spans, torch.tensor([5, 6, 0, 7]), spans.offsets.diff(), rows)
    assert calls == [(100, [5], [100]), (1, [6], [1]), (3, [7], [3])]
    assert result[:, 0].tolist() == [0, 0, *range(3, 107), 0, 0]
