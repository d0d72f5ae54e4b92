"""Device and pinned memory.

A tensor's storage only borrows a block's bytes. Queued and recorded work refers to the block, as a device refers to an
address, so the emulator sees the moment at which the program lets go of a tensor.
"""

import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from tests.support.npu.errors import require

_POISON = 0x7FFF  # repeated, it is NaN in every float type and far out of range as an index
_GRAIN = 512


@dataclass(eq=False)
class Pool:
    """Memory that graphs share. What is freed in one capture is handed out again in the next."""

    users: int = 0
    recording: bool = False
    live: int = 0  # bytes
    peak: int = 0  # what it keeps while it has users, if it packs perfectly
    free: dict[int, list[Tensor]] = field(default_factory=lambda: defaultdict(list))


@dataclass(eq=False)
class Block:
    data: Tensor  # int16
    pinned: bool
    pool: Pool | None
    freed: bool = False

    def poison(self) -> None:
        self.data.fill_(_POISON)

    def tensor(self, dtype: torch.dtype, offset: int, shape: Sequence[int], strides: Sequence[int]) -> Tensor:
        """A view with a storage of its own."""
        storage = self.data.untyped_storage()[:]
        storage.npu_block = self
        return torch.empty(0, dtype=dtype).set_(storage, offset, shape, strides)


def block_of(tensor: Tensor) -> Block | None:
    return getattr(tensor.untyped_storage(), "npu_block", None)


def on_device(tensor: Tensor) -> bool:
    block = block_of(tensor)
    return block is not None and not block.pinned


def weak_ref_tensor(tensor: Tensor) -> Tensor:
    """The same address, which does not keep the memory allocated."""
    with torch._C.DisableTorchFunction():
        return block_of(tensor).tensor(tensor.dtype, tensor.storage_offset(), tensor.shape, tensor.stride())


def span(shape: Sequence[int], strides: Sequence[int]) -> int:
    return 0 if 0 in shape else 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


class Allocator:
    def __init__(self, total: int, on_free: Callable[[Block], None]) -> None:
        self.total = total
        self.used = 0
        self._on_free = on_free

    def empty(
        self,
        shape: Sequence[int],
        strides: Sequence[int],
        dtype: torch.dtype,
        pool: Pool | None,
        pinned: bool,
        dry: bool,
    ) -> Tensor:
        """A tensor that is poisoned unless `dry`, or in a pool perhaps one that holds another graph's leavings."""
        require(pinned or dtype != torch.float64, "The NPU has no float64: it would silently give float32.")
        size = max(1, -(-span(shape, strides) * dtype.itemsize // _GRAIN)) * _GRAIN
        if not pinned:
            if self.used + size > self.total:
                raise torch.OutOfMemoryError(f"NPU out of memory. Tried to allocate {size} bytes.")
            self.used += size
        if pool:
            pool.live += size
            pool.peak = max(pool.peak, pool.live)
        reused = pool is not None and bool(pool.free[size])
        block = Block(pool.free[size].pop() if reused else torch.empty(size // 2, dtype=torch.int16), pinned, pool)
        if not (reused or dry):
            block.poison()
        tensor = block.tensor(dtype, 0, shape, strides)
        weakref.finalize(tensor.untyped_storage(), self._free, block, size).atexit = False
        return tensor

    def _free(self, block: Block, size: int) -> None:
        block.freed = True
        self.used -= 0 if block.pinned else size
        if block.pool:
            block.pool.live -= size
            block.pool.free[size].append(block.data)
        self._on_free(block)
