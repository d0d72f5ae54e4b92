"""From packed words to one code in each byte, a few rows at a time, so that the codes are the only large copy."""

from collections.abc import Iterator

import torch
from torch import Tensor

_AWQ_NIBBLES = (0, 4, 1, 5, 2, 6, 3, 7)  # where a word holds each of its eight outputs
_BYTES_AT_ONCE = 2**20


def unpacked(packed: Tensor, bits: int, centred: bool = True) -> Tensor:
    """int8 codes from the unsigned fields of 4 or 8 `bits` along the last dimension, the lowest first.

    They are `centred` by taking away half of their range.
    """
    rows = packed.flatten(0, -2)
    codes = rows.new_empty(len(rows), rows.shape[1] * rows.itemsize * 8 // bits, dtype=torch.int8)
    for some, into in _in_runs(rows, codes):
        data = some.contiguous().flatten().view(torch.int8 if bits == 8 else torch.uint8)
        if bits == 4:  # faster than writing every other byte
            pairs = data.to(torch.int16)
            data = pairs.bitwise_or_(pairs << 4).bitwise_and_(0x0F0F).view(torch.int8)
        torch.add(data, -(1 << bits - 1) * centred, out=into.view(-1))
    return codes.view(*packed.shape[:-1], -1)


def unpacked_awq(words: Tensor) -> Tensor:
    """Centred codes, (outputs, inputs), from int32 words, (inputs, outputs / 8)."""
    codes = words.new_empty(words.shape[1], 8, len(words), dtype=torch.int8)
    for some, into in _in_runs(words.T, codes):
        some = some.contiguous()
        for output, nibble in enumerate(_AWQ_NIBBLES):
            into[:, output] = some >> 4 * nibble  # keeps the lowest byte
        into.bitwise_and_(15).sub_(8)
    return codes.flatten(0, 1)


def _in_runs(packed: Tensor, codes: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    count = max(16, _BYTES_AT_ONCE // codes[0].numel())  # a cache line of words, where they are transposed
    return zip(packed.split(count), codes.split(count), strict=True)
