"""The cache manager: which blocks each request holds, and which prefixes are found again."""

import hashlib
from array import array

from specdec.engine.blocks import SCRATCH_BLOCK, BlockPool, BlockTable
from specdec.engine.executor import CacheNeeds
from specdec.engine.prompt_image import overlapping
from specdec.engine.request import Request


class CacheManager:
    """It speaks in tokens, so the scheduler knows nothing of blocks.

    A full block is published under a hash of all tokens up to its end, once no cache will write to it again.
    """

    def __init__(self, pool: BlockPool, block_size: int, prefix_caching: bool, needs: CacheNeeds) -> None:
        self.pool = pool
        self._block_size, self._prefix_caching, self._needs = block_size, prefix_caching, needs
        self._tainted: set[int] = set()

    @property
    def free_blocks(self) -> int:
        """For each cache group."""
        return self.pool.free

    def allocate(self, request: Request, tokens: int) -> tuple[BlockTable, int] | None:
        """A table with room for `tokens`, and how many of them it holds already. None if there is no room."""
        shared = [] if request.suspect else self._cached_prefix(request)
        blocks = self.pool.take(self._blocks_for(tokens) - len(shared), shared)
        return None if blocks is None else (BlockTable(blocks, published=len(shared)), len(shared) * self._block_size)

    def grow(self, table: BlockTable, tokens: int) -> bool:
        """Make room for `tokens` in all, if that can be done."""
        if tokens <= len(table.blocks) * self._block_size:
            return True
        blocks = self.pool.take(self._blocks_for(tokens) - len(table.blocks))
        table.blocks += blocks or ()
        return blocks is not None

    def publish(self, request: Request, table: BlockTable, read: int) -> None:
        """Offer the blocks that are final, now that the target and the drafter have both `read` this many tokens."""
        if self._prefix_caching:
            final = min(read - self._needs.lag, len(request.tokens) - self._needs.lookahead) // self._block_size
            while table.published < final:
                self.pool.publish(table.blocks[table.published], self._hash(request, table.published))
                table.published += 1

    def free(self, table: BlockTable) -> None:
        self.pool.release(reversed(table.blocks))

    def taint(self, table: BlockTable) -> None:
        """Before `free`: these blocks may hold NaN, and so may scratch. None is shared again, and all get wiped.

        One that another request holds is left to it: if it does hold NaN, that request's turn will come.
        """
        for block in table.blocks:
            self.pool.withdraw(block)
        self._tainted.update([SCRATCH_BLOCK], (block for block in table.blocks if self.pool.holders[block] == 1))

    def take_tainted(self) -> list[int]:
        """The blocks to wipe before the next step writes anything."""
        tainted, self._tainted = sorted(self._tainted), set()
        return tainted

    def unsent(self, slot: int, table: BlockTable) -> list[tuple[int, int, int, int]]:
        """The entries that the device's copy of `table` lacks, as in `StepPlan.new_blocks`. Each is given once."""
        if (first := table.sent) == len(table.blocks):
            return []
        table.sent = len(table.blocks)
        return [(0, slot, place, table.blocks[place]) for place in range(first, table.sent)]

    def _blocks_for(self, tokens: int) -> int:
        return -(-tokens // self._block_size)

    def _cached_prefix(self, request: Request) -> list[int]:
        """The last token is always read, because its pass gives the first output."""
        blocks = []
        for at in range((len(request.tokens) - 1) // self._block_size if self._prefix_caching else 0):
            if (block := self.pool.find(self._hash(request, at))) is None:
                break
            blocks.append(block)
        return blocks

    def _hash(self, request: Request, place: int) -> bytes:
        """It covers the digests of the images that have a token there, since all placeholders are alike."""
        hashes, size = request.block_hashes, self._block_size
        for at in range(len(hashes), place + 1):
            tokens = request.tokens[at * size : (at + 1) * size + self._needs.lookahead]
            images = [image.digest for image in overlapping(request.images, at * size, at * size + len(tokens))]
            parent = hashes[-1] if hashes else b""
            hashes.append(hashlib.sha256(parent + array("q", tokens).tobytes() + b"".join(images)).digest())
        return hashes[place]
