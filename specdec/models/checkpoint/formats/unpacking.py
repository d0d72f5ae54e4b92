"""From packed bytes to one code in each, with no copy of a matrix that is wider than its codes."""

import torch
from torch import Tensor

_AWQ_NIBBLES = (0, 4, 1, 5, 2, 6, 3, 7)  # where a word holds each of its eight outputs


def unpacked(packed: Tensor, bits: int) -> Tensor:
    """New uint8 fields of 4 or 8 `bits` from the last dimension, the lowest first."""
    data = packed.contiguous().flatten().view(torch.uint8)
    if bits == 8:
        return data.clone().view(*packed.shape[:-1], -1)
    pairs = data.to(torch.int16)  # several times as fast as writing every other byte
    return pairs.bitwise_or_(pairs << 4).bitwise_and_(0x0F0F).view(torch.uint8).view(*packed.shape[:-1], -1)


def unpacked_awq(words: Tensor) -> Tensor:
    """(rows, outputs / 8) int32 to (outputs, rows) uint8."""
    words = words.T.contiguous()
    fields = torch.empty(len(words), 8, words.shape[1], dtype=torch.uint8, device=words.device)
    for output, nibble in enumerate(_AWQ_NIBBLES):
        fields[:, output] = words >> 4 * nibble  # keeps the lowest byte
    return fields.bitwise_and_(15).flatten(0, 1)


def centred(fields: Tensor, bits: int) -> Tensor:
    """Unsigned fields as signed codes, in place."""
    return fields.sub_(1 << bits - 1).view(torch.int8)
