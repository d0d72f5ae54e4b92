"""Who holds each block of the KV cache, and which full blocks can be shared."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

SCRATCH_BLOCK = 0


@dataclass(eq=False)
class BlockTable:
    """One request's blocks, in the order of its tokens."""

    blocks: list[int]
    published: int = 0  # leading blocks that the prefix cache knows
    sent: int = 0  # leading blocks that the device's table knows


class BlockPool:
    """Blocks 1 to `size`; block 0 is scratch. A published block stays findable until its memory is needed.

    Unless `oversubscribe`, a shared block counts against `size` once for each holder.
    """

    def __init__(self, size: int, oversubscribe: bool = True) -> None:
        self.size = size
        self._oversubscribe = oversubscribe
        self.holders: dict[int, int] = {}
        self._holds = 0
        self._blank = list(range(size, 0, -1))
        self._idle: OrderedDict[int, None] = OrderedDict()  # published and not held, oldest first
        self._by_hash: dict[bytes, int] = {}
        self._hashes: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return len(self._blank) + len(self._idle)

    def find(self, digest: bytes) -> int | None:
        return self._by_hash.get(digest)

    def take(self, count: int, shared: Sequence[int] = ()) -> list[int] | None:
        """Hold the `shared` blocks and `count` new ones, or nothing if they do not all fit."""
        holds = self._holds + count + len(shared)
        if count + sum(block in self._idle for block in shared) > self.free:
            return None
        if holds > self.size and not self._oversubscribe:
            return None
        for block in shared:
            self._idle.pop(block, None)
        blocks = [*shared, *(self._blank.pop() if self._blank else self._evict() for _ in range(count))]
        for block in blocks:
            self.holders[block] = self.holders.get(block, 0) + 1
        self._holds = holds
        return blocks

    def publish(self, block: int, digest: bytes) -> None:
        """Offer a block that will never be written again. Of twins, the first stays."""
        if self._by_hash.setdefault(digest, block) == block:
            self._hashes[block] = digest

    def withdraw(self, block: int) -> None:
        """Make a held block unfindable, if it was published."""
        if block in self._hashes:
            del self._by_hash[self._hashes.pop(block)]

    def release(self, blocks: Iterable[int]) -> None:
        """Give the tail of a sequence first: it is the least likely to be shared, and is evicted first."""
        for block in blocks:
            self._holds -= 1
            self.holders[block] -= 1
            if self.holders[block] == 0:
                del self.holders[block]
                if block in self._hashes:
                    self._idle[block] = None
                else:
                    self._blank.append(block)

    def _evict(self) -> int:
        block, _ = self._idle.popitem(last=False)
        del self._by_hash[self._hashes.pop(block)]
        return block
