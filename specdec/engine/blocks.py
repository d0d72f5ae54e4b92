"""Who holds each block of the KV cache, and which full blocks can be shared."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

SCRATCH_BLOCK = 0

BlockKey = tuple[int, bytes]  # a cache group, and the hash of all tokens up to the block's end


@dataclass(eq=False, slots=True)
class BlockTable:
    """One request's blocks in each cache group, in the order of its tokens. Places behind a window hold scratch."""

    groups: list[list[int]]
    firsts: list[int]  # each group's first place that is not behind its window
    expected: int  # tokens that it was admitted for
    room: int = 0  # tokens that every group has places for
    published: int = 0  # leading places that were offered to the prefix cache
    unsent: dict[tuple[int, int], int] = field(default_factory=dict)  # (group, place) -> block, news to the device
    released: set[int] = field(default_factory=set)  # blocks that a window has left behind
    snapshots: list[bytes] = field(default_factory=list)  # the hashes of those that it started from or made

    @property
    def blocks(self) -> list[int]:
        """The first group's."""
        return self.groups[0]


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
        self._by_key: dict[BlockKey, int] = {}
        self._keys: dict[int, BlockKey] = {}
        self._tainted: set[int] = set()  # and still held
        self._to_wipe: set[int] = set()

    @property
    def free(self) -> int:
        return len(self._blank) + len(self._idle)

    def find(self, key: BlockKey) -> int | None:
        return self._by_key.get(key)

    def take(self, count: int, shared: Sequence[int] = ()) -> list[int] | None:
        """Hold the `shared` blocks and `count` new ones, or nothing if they do not all fit. Returns the new ones."""
        holds = self._holds + count + len(shared)
        if count + self.unheld(shared) > self.free:
            return None
        if holds > self.size and not self._oversubscribe:
            return None
        for block in shared:
            self._idle.pop(block, None)
        blocks = [self._blank.pop() if self._blank else self._evict() for _ in range(count)]
        for block in (*shared, *blocks):
            self.holders[block] = self.holders.get(block, 0) + 1
        self._holds = holds
        return blocks

    def unheld(self, published: Sequence[int]) -> int:
        """How many of these blocks count as free."""
        return sum(block in self._idle for block in published)

    def publish(self, block: int, key: BlockKey) -> None:
        """Offer a block that no pass after those queued will write. Of twins, the first stays."""
        if block not in self._tainted and self._by_key.setdefault(key, block) == block:
            self._keys[block] = key

    def release(self, blocks: Iterable[int]) -> None:
        """Those given first are evicted first."""
        for block in blocks:
            self._holds -= 1
            self.holders[block] -= 1
            if self.holders[block] == 0:
                del self.holders[block]
                if block in self._keys:
                    self._idle[block] = None
                else:
                    self._blank.append(block)
                if block in self._tainted:
                    self._tainted.remove(block)
                    self._to_wipe.add(block)

    def taint(self, block: int) -> None:
        """It may hold NaN: nobody finds it from now on, and it gets wiped as soon as nobody holds it."""
        if block in self._keys:
            del self._by_key[self._keys.pop(block)]
        if block in self._idle:
            del self._idle[block]
            self._blank.append(block)
        (self._tainted if block in self.holders else self._to_wipe).add(block)

    def take_tainted(self) -> list[int]:
        """The blocks to wipe before the next step writes anything."""
        blocks, self._to_wipe = sorted(self._to_wipe), set()
        return blocks

    def _evict(self) -> int:
        block, _ = self._idle.popitem(last=False)
        del self._by_key[self._keys.pop(block)]
        return block
