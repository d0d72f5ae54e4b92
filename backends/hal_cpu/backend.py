"""The CPU as a device."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from importlib import metadata
from typing import TypeVar

import torch

import hal
from hal.ops.reference import check_kernels
from hal.sanitizer import Sanitizer
from hal_cpu.memory import host_memory

T = TypeVar("T")


@dataclass
class _Cuts:
    """The ops at which one graph is cut."""

    names: frozenset[str] = frozenset()


class _ReferenceOps(hal.Ops):
    """They take quantized weights, as the compiled ones do."""

    @hal.supports("quantized")
    def quantized_bytes(self, layer: hal.Linear | hal.Experts) -> int | None:
        return super().quantized_bytes(layer)

    @hal.supports("quantized_experts", "expert_activation", "expert_bias")
    def pack_experts(self, layer: hal.Experts) -> hal.Experts:
        return layer

    @hal.supports("quantized_rows")
    def quantized_rows(self, index: torch.Tensor, layer: hal.Linear) -> torch.Tensor:
        return super().quantized_rows(index, layer)


class CpuBackend(hal.Backend):
    """`sanitize` checks every replay; `uncapturable` names ops to cut graphs at, as some devices must."""

    def __init__(self, sanitize: bool = False, uncapturable: Sequence[str] = ()) -> None:
        if not isinstance(sanitize, bool):
            raise hal.HalError(f"The cpu backend's option sanitize must be true or false, not {sanitize!r}.")
        if not isinstance(uncapturable, list | tuple | set | frozenset):
            raise hal.HalError(
                f"The cpu backend's option uncapturable must be a list of op names, such as ['attention'], "
                f"not {uncapturable!r}."
            )
        self.capabilities = hal.Capabilities(
            uncapturable=check_kernels(uncapturable),
            free_reads=True,
            lazy_capture=True,
            poison=sanitize,
            collective="gloo",
        )
        self._sanitizer = Sanitizer() if sanitize else None

    @cached_property
    def ops(self) -> hal.Ops:
        if self._sanitizer:  # It can see inside the reference ops, and not inside compiled ones.
            return _ReferenceOps()
        from hal_cpu.ops import CpuOps

        return CpuOps()

    def memory(self) -> hal.Memory:
        return host_memory()

    def describe(self) -> dict[str, str]:
        from llvmlite.binding import get_host_cpu_name

        return {
            **super().describe(),
            "chip": get_host_cpu_name(),
            "vectors": torch.backends.cpu.get_cpu_capability(),
            "threads": str(torch.get_num_threads()),
            "numba": metadata.version("numba"),
        }

    def record(self, params: hal.GraphParams) -> hal.Recording:
        from hal_cpu.recording import CpuRecording  # Numba comes with it

        return CpuRecording(self.ops, params.record(_Cuts).names)

    def capture(
        self, fn: Callable[[], T], params: hal.GraphParams | None = None, eager_ops: Iterable[str] = ()
    ) -> hal.Graph[T]:
        params = params or hal.GraphParams()
        cuts = self.capabilities.uncapturable | check_kernels(eager_ops)
        if self._sanitizer:
            return self._sanitizer.capture(fn, params, self.ops, cuts)
        params.record(_Cuts).names = cuts
        return super().capture(fn, params, cuts)
