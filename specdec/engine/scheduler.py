"""Choosing what each step runs. Integers and lists only: no tensors, no model."""

from collections import OrderedDict
from dataclasses import dataclass, field, replace

from specdec.engine.blocks import BlockPool, block_hash
from specdec.engine.prompt_image import overlapping
from specdec.engine.request import Placement, Request

_OUTLOOK = 4  # a request that is far from its limit is expected to write this many times what it has written


@dataclass(slots=True)  # not frozen, which would triple the cost of making one for each request in each step
class Work:
    """`count` tokens of one request from `start`, in one pass."""

    request: Request
    placement: Placement
    start: int
    count: int

    @property
    def ends_prompt(self) -> bool:
        return self.start + self.count == self.placement.prefill_end

    def after(self, count: int) -> "Work":
        return replace(self, start=self.start + count, count=self.count - count)


@dataclass
class Schedule:
    """The scheduler states each request's phase, so nothing infers it from a shape."""

    depth: int  # tokens drafted for each decoding request
    admitted: list[tuple[int, Request]] = field(default_factory=list)  # by slot
    new_blocks: list[tuple[int, int, int]] = field(default_factory=list)  # slot, place, block
    prefills: list[Work] = field(default_factory=list)
    catch_ups: list[Work] = field(default_factory=list)  # for the drafter alone, before the decodes
    decodes: list[Work] = field(default_factory=list)
    preemptions: int = 0
    cached_tokens: int = 0


@dataclass(frozen=True, kw_only=True)
class Policy:
    max_num_seqs: int
    token_budget: int
    block_size: int
    prefix_caching: bool = True
    lag: int = 0  # as on `Drafter`
    peek: int = 0
    misses: int | None = 0


class Scheduler:
    """First come, first served; when blocks run out the newest request gives way and is later read again.

    Slots and blocks are reused at once, even with a step in flight: the device runs work in the order queued.
    """

    def __init__(self, policy: Policy, pool: BlockPool) -> None:
        self.policy, self.pool = policy, pool
        self.waiting: OrderedDict[Request, None] = OrderedDict()
        self.running: dict[Request, Placement] = {}  # oldest first
        self._slots = list(range(policy.max_num_seqs, 0, -1))

    def add(self, request: Request) -> None:
        self.waiting[request] = None

    def remove(self, request: Request) -> None:
        self.waiting.pop(request, None)
        if placement := self.running.pop(request, None):
            self.pool.release(reversed(placement.blocks))
            self._slots.append(placement.slot)
            request.placement = None

    @property
    def behind(self) -> int:
        """How many tokens the drafter would have to catch up on now."""
        if self.policy.misses == 0:
            return 0
        return sum(self._unread(request, placement) for request, placement in self.running.items() if placement.idled)

    @property
    def ahead(self) -> int:
        """How many more tokens the running requests can be expected to write."""
        return sum(
            min(request.limit - len(request.tokens), _OUTLOOK * (len(request.tokens) - request.prompt_length))
            for request in self.running
        )

    def schedule(self, depth: int) -> Schedule:
        """The token budget must hold 1 + `depth` tokens for each running request."""
        plan, width = Schedule(depth), 1 + depth
        for request, placement in list(self.running.items()):
            # Each pass in flight adds at least one token.
            unfinished = len(request.tokens) + len(placement.queued) < request.limit
            decoding = request in self.running and placement.computed >= placement.prefill_end
            if decoding and unfinished and self._reserve(request, placement, plan):
                plan.decodes.append(Work(request, placement, len(request.tokens) - 1, width))
                if placement.idled and depth and self.policy.misses != 0:
                    plan.catch_ups.append(self._catch_up(request, placement))
                placement.idled = not depth
                placement.queued.append(width)

        budget = self.policy.token_budget - width * len(plan.decodes)
        for request, placement in self.running.items():
            budget -= self._prefill(request, placement, budget, plan)
        while budget and not plan.preemptions and (admitted := self._admit(plan)):
            budget -= self._prefill(*admitted, budget, plan)

        for work in plan.prefills + plan.decodes:
            held = work.placement
            while held.uploaded < len(held.blocks):
                plan.new_blocks.append((held.slot, held.uploaded, held.blocks[held.uploaded]))
                held.uploaded += 1
        return plan

    def complete(self, work: Work, decoded: bool) -> None:
        """Account for a pass whose tokens have been appended to its request."""
        request, placement, policy = work.request, work.placement, self.policy
        if decoded or work.ends_prompt:
            placement.queued.pop(0)
        if decoded:
            placement.computed = len(request.tokens) - 1
            if work.count > 1 or policy.misses is not None:
                placement.drafter_read = placement.computed
        if policy.prefix_caching:
            final = min(placement.drafter_read - policy.lag, len(request.tokens) - policy.peek) // policy.block_size
            while placement.published < final:
                self.pool.publish(placement.blocks[placement.published], self._hash(request, placement.published))
                placement.published += 1
        if request.finish_reason:
            self.remove(request)

    def _catch_up(self, request: Request, placement: Placement) -> Work:
        count = self._unread(request, placement)
        return Work(request, placement, _read_end(request, placement) - count, count)

    def _unread(self, request: Request, placement: Placement) -> int:
        if self.policy.misses is not None:
            return self.policy.misses
        return _read_end(request, placement) - placement.drafter_read + self.policy.lag

    def _prefill(self, request: Request, placement: Placement, budget: int, plan: Schedule) -> int:
        count = min(budget, placement.prefill_end - placement.computed)
        if count <= 0:
            return 0
        plan.prefills.append(work := Work(request, placement, placement.computed, count))
        placement.computed += count
        placement.drafter_read = placement.computed
        if work.ends_prompt:
            placement.queued.append(1)
        return count

    def _blocks_for(self, request: Request, ahead: int) -> int:
        """Enough for the next decode step. `ahead` counts its drafts and the most tokens that can arrive first."""
        tokens = min(request.limit, len(request.tokens) + ahead)
        return -(-tokens // self.policy.block_size)

    def _reserve(self, request: Request, placement: Placement, plan: Schedule) -> bool:
        missing = self._blocks_for(request, sum(placement.queued) + plan.depth) - len(placement.blocks)
        if missing <= 0:
            return True
        while (blocks := self.pool.take(missing)) is None:
            newest = next(reversed(self.running))
            self.remove(newest)
            self.add(newest)
            self.waiting.move_to_end(newest, last=False)
            plan.preemptions += 1
            if newest is request:
                return False
        placement.blocks += blocks
        return True

    def _admit(self, plan: Schedule) -> tuple[Request, Placement] | None:
        if not (self.waiting and self._slots):
            return None
        request = next(iter(self.waiting))
        shared = self._cached_prefix(request)
        blocks = self.pool.take(self._blocks_for(request, 1 + plan.depth) - len(shared), shared)
        if blocks is None:
            return None
        del self.waiting[request]
        cached = len(shared) * self.policy.block_size
        placement = Placement(self._slots.pop(), blocks, len(request.tokens), cached, cached, published=len(shared))
        self.running[request] = request.placement = placement
        plan.admitted.append((placement.slot, request))
        plan.cached_tokens += cached
        return request, placement

    def _cached_prefix(self, request: Request) -> list[int]:
        """The last token is always read, because its pass gives the first output."""
        blocks = []
        for at in range((len(request.tokens) - 1) // self.policy.block_size if self.policy.prefix_caching else 0):
            if (block := self.pool.find(self._hash(request, at))) is None:
                break
            blocks.append(block)
        return blocks

    def _hash(self, request: Request, place: int) -> bytes:
        hashes, size = request.block_hashes, self.policy.block_size
        for at in range(len(hashes), place + 1):
            tokens = request.tokens[at * size : (at + 1) * size + self.policy.peek]
            images = [image.digest for image in overlapping(request.images, at * size, at * size + len(tokens))]
            hashes.append(block_hash(hashes[-1] if hashes else b"", tokens, images))
        return hashes[place]


def _read_end(request: Request, placement: Placement) -> int:
    """Where a catch-up ends. Exact even with a step in flight, since that one drafted nothing and so adds one token."""
    return len(request.tokens) - 1 + sum(placement.queued)
