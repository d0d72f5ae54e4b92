"""Choosing what each step runs. Integers and lists only: no tensors, no model."""

from collections import OrderedDict
from dataclasses import dataclass, field

from specdec.engine.blocks import BlockPool
from specdec.engine.cache import CacheManager
from specdec.engine.executor import CacheNeeds, CatchUp, WorkerSpec
from specdec.engine.plan import Chunk, StepPlan
from specdec.engine.request import Placement, Request

_OUTLOOK = 4  # a request that is far from its limit is expected to write this many times what it has written


@dataclass(slots=True)  # not frozen, which would triple the cost of making one for each request in each step
class Scheduled:
    """A request's part in a step."""

    request: Request
    placement: Placement
    decoding: bool  # else it reads a chunk of its prompt
    samples: bool  # it decodes, or its chunk ends the prompt


@dataclass
class Schedule:
    """A plan for the workers, and the requests that its results belong to."""

    plan: StepPlan
    scheduled: list[Scheduled] = field(default_factory=list)
    preemptions: int = 0
    cached_tokens: int = 0


class Scheduler:
    """First come, first served; when the cache runs out the newest request gives way and is later read again.

    Slots and blocks are reused at once, even with a step in flight: the device runs work in the order queued.
    """

    def __init__(self, cache: CacheManager, max_num_seqs: int, token_budget: int, needs: CacheNeeds) -> None:
        self.cache, self._token_budget, self._needs = cache, token_budget, needs
        self.waiting: OrderedDict[Request, None] = OrderedDict()
        self.running: dict[Request, Placement] = {}  # oldest first
        self._slots = list(range(max_num_seqs, 0, -1))
        self._catches_up = needs.catch_up is not CatchUp.NOTHING
        self._skips = needs.catch_up is CatchUp.SKIPPED_TOKENS

    @classmethod
    def of(cls, spec: WorkerSpec) -> "Scheduler":
        pool = BlockPool(spec.num_blocks, spec.oversubscribed_blocks)
        cache = CacheManager(pool, spec.block_size, spec.prefix_caching, spec.cache_needs)
        return cls(cache, spec.max_num_seqs, spec.token_budget, spec.cache_needs)

    def add(self, request: Request) -> None:
        self.waiting[request] = None

    def remove(self, request: Request) -> None:
        self.waiting.pop(request, None)
        if placement := self.running.pop(request, None):
            self.cache.free(placement.table)
            self._slots.append(placement.slot)
            request.placement = None

    def recheck(self, request: Request) -> None:
        """Read a running request again from its start, in passes that hold nothing but its own tokens.

        Logits that are not finite may be no fault of the request's. Attention weighs later places by zero, and zero
        times NaN is NaN, so one can come from a rejected draft, from padding, or from what a block held before.
        """
        self._requeue(request)
        request.suspect = True

    @property
    def behind(self) -> int:
        """How many tokens the drafter would have to catch up on now."""
        if not self._catches_up:
            return 0
        return sum(self._unread(request, placement) for request, placement in self.running.items() if placement.idled)

    @property
    def ahead(self) -> int:
        """How many more tokens the running requests can be expected to write."""
        return sum(
            min(request.limit - len(request.tokens), _OUTLOOK * (len(request.tokens) - request.prompt_length))
            for request in self.running
        )

    @property
    def has_prompts(self) -> bool:
        """Whether the next step would read a prompt, given room in the cache."""
        unread = (placement.computed < placement.prefill_end for placement in self.running.values())
        return bool(self.waiting and self._slots) or any(unread)

    def schedule(self, depth: int, prompt_tokens: int | None = None) -> Schedule:
        """The token budget must hold 1 + `depth` tokens for each running request.

        If any request decodes, the step reads at most `prompt_tokens` of the prompts.
        """
        schedule = Schedule(plan := StepPlan(depth))
        for request, placement in list(self.running.items()):
            # Each pass in flight adds at least one token.
            unfinished = len(request.tokens) + len(placement.queued) < request.limit
            decoding = request in self.running and placement.computed >= placement.prefill_end
            if decoding and unfinished and self._reserve(request, placement, schedule):
                self._decode(request, placement, schedule)

        budget = self._token_budget - (1 + depth) * len(plan.decode_slots)
        if plan.decode_slots and prompt_tokens is not None:
            budget = min(budget, prompt_tokens)
        for request, placement in self.running.items():
            budget -= self._prefill(request, placement, budget, schedule)
        while budget and not schedule.preemptions and (admitted := self._admit(schedule)):
            budget -= self._prefill(*admitted, budget, schedule)

        if schedule.scheduled:  # else the plan is not sent
            plan.wiped_blocks = self.cache.take_tainted()
        for each in schedule.scheduled:
            plan.new_blocks += self.cache.unsent(each.placement.slot, each.placement.table)
            if (alternatives := each.request.params.logprobs) is not None and each.samples:
                plan.logprobs[each.placement.slot] = alternatives
        return schedule

    def complete(self, scheduled: Scheduled, depth: int) -> None:
        """Account for a request's part in a step planned at `depth`, once its new tokens have been appended."""
        request, placement = scheduled.request, scheduled.placement
        if scheduled.samples:
            placement.queued.pop(0)
        if scheduled.decoding:
            placement.computed = len(request.tokens) - 1
            if depth or not self._skips:
                placement.drafter_read = placement.computed
        self.cache.publish(request, placement.table, placement.drafter_read)
        if request.finish_reason:
            self.remove(request)

    def _decode(self, request: Request, placement: Placement, schedule: Schedule) -> None:
        plan = schedule.plan
        schedule.scheduled.append(Scheduled(request, placement, True, True))
        plan.decode_slots.append(placement.slot)
        plan.decode_starts.append(_read_end(request, placement))
        if placement.idled and plan.depth and self._catches_up:
            count = self._unread(request, placement)
            plan.catch_ups.append(Chunk(placement.slot, _read_end(request, placement) - count, count))
        placement.idled = not plan.depth
        placement.queued.append(1 + plan.depth)

    def _unread(self, request: Request, placement: Placement) -> int:
        return _read_end(request, placement) - placement.drafter_read + self._needs.lag if self._skips else 1

    def _prefill(self, request: Request, placement: Placement, budget: int, schedule: Schedule) -> int:
        """Returns the tokens that it takes of `budget`."""
        count = min(budget, placement.prefill_end - placement.computed)
        if count <= 0:
            return 0
        schedule.plan.prefills.append(Chunk(placement.slot, placement.computed, count, request.images, request.suspect))
        placement.computed += count
        placement.drafter_read = placement.computed
        if ends_prompt := placement.computed == placement.prefill_end:
            placement.queued.append(1)
        schedule.scheduled.append(Scheduled(request, placement, False, ends_prompt))
        return count

    def _reserve(self, request: Request, placement: Placement, schedule: Schedule) -> bool:
        """Make room for this step's drafts and for all that the passes in flight can add, preempting if need be."""
        tokens = min(request.limit, len(request.tokens) + sum(placement.queued) + schedule.plan.depth)
        while not self.cache.grow(placement.table, tokens):
            newest = next(reversed(self.running))
            self._requeue(newest)
            schedule.preemptions += 1
            if newest is request:
                return False
        return True

    def _requeue(self, request: Request) -> None:
        self.remove(request)
        self.add(request)
        self.waiting.move_to_end(request, last=False)

    def _admit(self, schedule: Schedule) -> tuple[Request, Placement] | None:
        """The oldest waiting request, if there is room for its prompt and its first decode step."""
        if not (self.waiting and self._slots):
            return None
        request = next(iter(self.waiting))
        allocated = self.cache.allocate(request, min(request.limit, len(request.tokens) + 1 + schedule.plan.depth))
        if allocated is None:
            return None
        del self.waiting[request]
        table, cached = allocated
        placement = Placement(self._slots.pop(), table, len(request.tokens), cached, cached)
        self.running[request] = request.placement = placement
        schedule.plan.admissions.append(request.admission(placement.slot))
        schedule.cached_tokens += cached
        return request, placement


def _read_end(request: Request, placement: Placement) -> int:
    """The last token, once the step in flight is done. Exact if that step drafted nothing, and so adds one token."""
    return len(request.tokens) - 1 + sum(placement.queued)
