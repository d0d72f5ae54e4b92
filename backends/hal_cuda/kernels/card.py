"""What launchers need to know of the GPU, and how every kernel is launched."""

from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@dataclass(frozen=True)
class Card:
    index: int  # -1 for none, as in Triton's interpreter
    processors: int
    shared_bytes: int  # the most shared memory that one program can have
    chains: bool  # programmatic dependent launch: a kernel may start while the one before it still runs
    hopper: bool = False  # compute capability 9

    @classmethod
    def of(cls, device: torch.device) -> "Card":
        card: Any = torch.cuda.get_device_properties(device)
        sizes = card.multi_processor_count, card.shared_memory_per_block_optin
        return cls(device.index, *sizes, chains=card.major >= 9, hopper=card.major == 9)

    def launch(self, kernel: Any, grid: tuple[int, ...], *args: Any, **options: Any) -> None:
        """Queue `kernel`, which may touch no memory before `take_turn` or its own `gdc_wait`."""
        elsewhere = self.index >= 0 and torch.cuda.current_device() != self.index
        with torch.cuda.device(self.index) if elsewhere else nullcontext():
            kernel[grid](*args, CHAINED=self.chains, launch_pdl=self.chains, **options)


@triton.jit
def take_turn(CHAINED: tl.constexpr):
    """Let the next kernel start up, and wait until the one before has finished."""
    if CHAINED:
        gdc_launch_dependents()
        gdc_wait()
