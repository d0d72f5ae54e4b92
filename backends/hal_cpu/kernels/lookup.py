"""N-gram drafts by a backward scan of each sequence."""

import torch
from torch import Tensor

from hal import HalError
from hal_cpu.kernels.launch import Float32s, Int64s, Kernel, expect
from hal_cpu.kernels.sampling import check_slots
from hal_cpu.kernels.scalars import skip


def lookup(
    tokens: Tensor, lengths: Tensor, slots: Tensor, count: int, shortest: int, longest: int
) -> tuple[Tensor, Tensor]:
    (rows, capacity), (requests,) = tokens.shape, slots.shape
    expect("lengths", lengths, (rows,))
    check_slots(slots, rows)
    drafts, found = torch.empty(requests, count, dtype=torch.int64), torch.empty(requests, dtype=torch.int64)
    arguments = drafts, found, tokens, lengths, slots, capacity, count, shortest, longest
    if not _lookup(torch.int64, *arguments, tasks=requests, work=requests * capacity):
        raise HalError(f"Lengths {lengths[slots].tolist()} must be from 1 to the token table's capacity, {capacity}.")
    return drafts, found


@Kernel
def _lookup(
    request: int,
    scratch: Float32s,
    drafts: Int64s,
    found: Int64s,
    tokens: Int64s,
    lengths: Int64s,
    slots: Int64s,
    capacity: int,
    count: int,
    shortest: int,
    longest: int,
) -> bool:
    history, last = skip(tokens, slots[request] * capacity), lengths[slots[request]] - 1
    if not 0 <= last < capacity:
        return False
    best, start = 0, last
    for end in range(last - 1, -1, -1):
        run = 0
        while run < min(longest, end + 1) and history[end - run] == history[last - run]:
            run += 1
        if run > best and run >= shortest:
            best, start = run, end + 1
    found[request] = count if best else 0
    for at in range(count):
        drafts[request * count + at] = history[start + at % (last + 1 - start)]
    return True
