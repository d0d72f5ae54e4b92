"""How fast a device reads its memory. An underestimate would flatter every ratio, so this keeps the best it sees."""

import time
from collections.abc import Callable

import torch

import hal

SMALLEST, LARGEST = 2**30, 2**33  # of the buffer; far over any cache
_SHORTEST_READ = 0.002  # seconds, under which the cost of launching shows
_SECONDS_A_KERNEL = 0.3
_ROW = 4096


def read_bandwidth(backend: hal.Backend) -> float:
    """Bytes a second."""
    memory = backend.memory()
    room = memory.free // 2 if memory else SMALLEST
    best = _best_rate(backend, min(SMALLEST, room))
    if best * _SHORTEST_READ > SMALLEST and room > SMALLEST:
        best = max(best, _best_rate(backend, min(LARGEST, room)))
    return best


def _best_rate(backend: hal.Backend, size: int) -> float:
    rows = torch.ones(max(1, size // (8 * _ROW)) * 2, _ROW, device=backend.device)
    flat, vector = rows.view(-1), rows[0].clone()
    kernels: list[Callable[[], object]] = [
        flat.sum,
        lambda: rows.sum(1),
        lambda: rows.amax(1),
        lambda: rows @ vector,
        lambda: torch.dot(*flat.chunk(2)),
    ]
    return rows.nbytes / min(_least_seconds(backend, kernel) for kernel in kernels)


def _least_seconds(backend: hal.Backend, kernel: Callable[[], object]) -> float:
    def timed(calls: int) -> float:
        backend.fence()()
        start = time.perf_counter()
        for _ in range(calls):
            kernel()
        backend.fence()()
        return (time.perf_counter() - start) / calls

    timed(1)
    least, end = timed(1), time.perf_counter() + _SECONDS_A_KERNEL
    calls = max(1, int(_SECONDS_A_KERNEL / 10 / least))  # queued together, they hide the wait at each end
    while time.perf_counter() < end:
        least = min(least, timed(calls))
    return least
