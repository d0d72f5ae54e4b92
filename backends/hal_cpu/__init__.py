"""The CPU backend: Numba kernels, and graphs that behave as a device's do."""

import hal
from hal_cpu.backend import CpuBackend


@hal.hookimpl
def hal_backends() -> list[hal.BackendInfo]:
    # Above 0, so that `auto` does not take a plugin that left its priority at the bottom.
    return [hal.BackendInfo(name="cpu", api_version=1, priority=10, probe=lambda: None, create=CpuBackend)]
