"""What launchers need to know of the GPU, and how every kernel is launched."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from hal_cuda.kernels import nvrtc


@dataclass(frozen=True)
class Card:
    index: int  # -1 for none, as in Triton's interpreter
    processors: int
    shared_bytes: int  # the most shared memory that one program can have
    chains: bool  # programmatic dependent launch: a kernel may start while the one before it still runs
    hopper: bool = False  # compute capability 9
    fp8: bool = False  # It has instructions for e4m3: compute capability 8.9 or later.

    @classmethod
    def of(cls, device: torch.device) -> "Card":
        card: Any = torch.cuda.get_device_properties(device)
        sizes = card.multi_processor_count, card.shared_memory_per_block_optin
        fp8 = (card.major, card.minor) >= (8, 9)
        return cls(device.index, *sizes, chains=card.major >= 9, hopper=card.major == 9, fp8=fp8)

    def launch(self, kernel: Any, grid: tuple[int, ...], *args: Any, **options: Any) -> None:
        """Queue `kernel`, which may touch no memory before `take_turn` or its own `gdc_wait`."""
        with self._current():
            kernel[grid](*args, CHAINED=self.chains, launch_pdl=self.chains, **options)

    def launch_native(
        self, source: nvrtc.Source, grid: tuple[int, int], *args: nvrtc.Argument, **constants: int
    ) -> None:
        """The same for a kernel in CUDA C++, which has `WARPS` among its constants."""
        with self._current():
            chained = constants | {"CHAINED": self.chains}
            nvrtc.launch(source, chained, grid, constants["WARPS"], args, self.index, self.chains)

    def _current(self) -> AbstractContextManager[object]:
        elsewhere = self.index >= 0 and torch.cuda.current_device() != self.index
        return torch.cuda.device(self.index) if elsewhere else nullcontext()


@triton.jit
def take_turn(CHAINED: tl.constexpr):
    """Let the next kernel start up, and wait until the one before has finished."""
    if CHAINED:
        gdc_launch_dependents()
        gdc_wait()
