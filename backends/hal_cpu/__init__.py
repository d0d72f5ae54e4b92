"""The CPU backend: Numba kernels, and graphs that behave as a device's do."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

import hal
from hal_cpu.backend import CpuBackend
from hal_cpu.forking import guard_forks

guard_forks()  # whatever the backend, since every load runs some ops on the host


@hal.hookimpl
def hal_backends() -> list[hal.BackendInfo]:
    # Above 0, so that `auto` does not take a plugin that left its priority at the bottom.
    return [
        hal.BackendInfo(name="cpu", api_version=1, priority=10, probe=lambda: None, create=CpuBackend, claim=_claim)
    ]


@contextmanager
def _claim(index: int, count: int) -> Iterator[None]:
    """Processes share the one device, so each takes its part of the threads."""
    threads = torch.get_num_threads()
    torch.set_num_threads(max(1, threads // count))
    try:
        yield
    finally:
        torch.set_num_threads(threads)
