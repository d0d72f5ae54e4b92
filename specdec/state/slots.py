"""The device's tables of running requests, indexed by slot."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

import hal
from specdec.engine.plan import Admission
from specdec.sampling import SamplingParams
from specdec.state.batch import ForwardBatch
from specdec.state.running import RunningBatch

SCRATCH = 0  # the slot of every padding row: a finished request whose blocks are all the scratch block
SCRATCH_LENGTH = 2  # a draft model looks two tokens back

# Features of `Ops.sample`, by which a batch with simple options gets a shorter sampler. The strongest comes first.
PROMISES = ("greedy", "small_top_k")

_GREEDY_BELOW = 1e-5
_TINY = 1e-30  # a positive top_p must stay positive in float32


class Slots:
    """A request is done when its length has reached its limit; a stop token pulls the limit in."""

    def __init__(
        self,
        backend: hal.Backend,
        requests: int,
        capacity: int,
        block_size: int,
        vocabulary: int,
        groups: int,
        images: bool,
    ) -> None:
        """`capacity` is the furthest that any pass reaches, padding and drafts included."""
        count, zeros = requests + 1, partial(torch.zeros, device=backend.device)
        self._upload = partial(hal.Backend.upload, backend)
        self.block_size = block_size
        self.tokens = zeros(count, capacity + 1, dtype=torch.int64)
        self.block_tables = zeros(groups, count, -(-capacity // block_size), dtype=torch.int32)
        self._integers = zeros(7, count, dtype=torch.int64)
        self._shifts = zeros(count, dtype=torch.int64) if images else None
        self._floats = zeros(6, count, dtype=torch.float32)
        self.limits, *integers = self._integers
        tables = [zeros(count, vocabulary, dtype=dtype) for dtype in (torch.int32, torch.int8, torch.float32)]
        self.sampling = hal.SamplingState(*integers, *self._floats, *tables)
        self.lengths = self.sampling.lengths
        for table in (self.limits, self.lengths, self.sampling.prompt_lengths):
            table.fill_(SCRATCH_LENGTH)
        for table in (self.sampling.top_p, self.sampling.repetition_penalty):
            table.fill_(1)

    @staticmethod
    def bytes_needed(requests: int, capacity: int, vocabulary: int, groups: int) -> int:
        return (requests + 1) * ((8 + 4 * groups) * capacity + 9 * vocabulary)

    def admit(self, request: Admission) -> None:
        """Overwrite all that its slot holds. A preempted request comes back with its outputs as history."""
        slot, params, state, prompt = request.slot, request.params, self.sampling, request.prompt_length
        tokens = self._upload(request.tokens)
        self.tokens[slot, : len(tokens)] = tokens
        self._integers[:, slot] = self._upload(
            [request.limit, len(tokens), prompt, params.min_tokens, *request.noise_key, max(params.top_k, 0)]
        )
        if self._shifts is not None:
            self._shifts[slot].fill_(request.position_shift)
        temperature = params.temperature if params.temperature >= _GREEDY_BELOW else 0
        penalties = params.repetition_penalty, params.frequency_penalty, params.presence_penalty
        floats = [temperature, max(params.top_p, _TINY), params.min_p, *penalties]
        self._floats[:, slot] = self._upload(floats, torch.float32)

        for table in (*self.block_tables, state.counts, state.flags, state.bias):
            table[slot].zero_()
        if len(tokens) > prompt:
            state.counts[slot].scatter_add_(0, tokens[prompt:], torch.ones_like(tokens[prompt:], dtype=torch.int32))
        flags = dict.fromkeys(request.tokens[:prompt] if params.repetition_penalty != 1 else (), state.IN_PROMPT)
        flags |= {token: flags.get(token, 0) | state.STOPS for token in request.stop_ids}
        for table, entries in ((state.flags, flags), (state.bias, params.logit_bias)):
            if entries:
                table[slot][self._upload(list(entries))] = self._upload(list(entries.values()), table.dtype)

    def map_blocks(self, entries: Sequence[tuple[int, int, int, int]]) -> None:
        """Write (cache group, slot, place, block) entries into the block tables."""
        if entries:
            groups, slots, places, blocks = self._upload(entries).unbind(1)
            self.block_tables[groups, slots, places] = blocks.to(torch.int32)

    def running(
        self, slots: Tensor, mirror: Tensor | None, starts: Tensor | None = None, promise: str | None = None
    ) -> RunningBatch:
        """Without `starts`, the requests are decoding: the target has read all but their last token."""
        starts = self.lengths[slots] - 1 if starts is None else starts
        shifts = None if self._shifts is None else self._shifts[slots]
        tables = tuple(table[slots] for table in self.block_tables)
        return RunningBatch(slots, starts, tables, self.block_size, mirror, shifts, promise)

    def sample(
        self,
        ops: hal.Ops,
        logits: Tensor,
        running: RunningBatch,
        pending: Tensor,
        vocabulary: Tensor | None = None,
        tree: Tensor | None = None,
    ) -> Tensor:
        """`Ops.sample`, with these requests' options."""
        features: dict[str, Any] = {running.promise: True} if running.promise else {}
        if tree is not None:
            features["tree"] = tree
        return ops.sample(logits, self.sampling, running.slots, pending, vocabulary, **features)

    def read(self, slots: Tensor, index: Tensor) -> Tensor:
        """The tokens at `index` (requests, width)."""
        return self.tokens[_cells(slots, index)]

    def tokens_of(self, batch: ForwardBatch, ahead: int = 0) -> Tensor:
        """The batch's tokens, or those `ahead` of them, along its token axis."""
        return batch.each(lambda own: self.read(own.owners, own.index + ahead if ahead else own.index).flatten())

    def commit(self, slots: Tensor, sampled: Tensor, counts: Tensor) -> Tensor:
        """Append up to `counts` of `sampled` (requests, width), cut at the first stop token or the limit.

        Returns how many each request took, which is none once it is done.
        """
        state, width = self.sampling, sampled.shape[1]
        column = torch.arange(width, device=slots.device)
        lengths, limits = self.lengths[slots], self.limits[slots]
        cells = torch.add(sampled, slots[:, None], alpha=state.flags.shape[1])
        index = lengths[:, None] + column
        stops = state.flags.view(-1)[cells] >= state.STOPS
        ends = torch.minimum(limits, torch.where(stops, index + 1, limits[:, None]).amin(1))
        reached = torch.minimum(lengths + counts, ends)
        _store(self.tokens, _cells(slots, index), sampled)  # what lies past the new length is never read as history
        state.counts.view(-1).index_add_(0, cells.flatten(), (index < reached[:, None]).flatten().to(torch.int32))
        _store(self.limits, slots, torch.where(reached == ends, ends, limits))
        _store(self.lengths, slots, reached)
        return reached - lengths


def promises_of(params: SamplingParams) -> tuple[str, ...]:
    """Those of `PROMISES` that hold for a request."""
    penalised = params.repetition_penalty != 1 or params.frequency_penalty or params.presence_penalty
    if penalised or params.logit_bias or params.min_tokens:
        return ()
    if params.temperature < _GREEDY_BELOW:
        return PROMISES
    return ("small_top_k",) if 0 < params.top_k <= hal.SamplingState.SMALL_TOP_K else ()


def _cells(slots: Tensor, index: Tensor) -> tuple[Tensor, Tensor]:
    """Some devices index slowly with tensors that have to be broadcast."""
    return slots[:, None].expand_as(index), index


def _store(table: Tensor, where: Tensor | tuple[Tensor, Tensor], values: Tensor) -> None:
    """`table[where] = values` for int64, moved as pairs of int32, which more devices scatter fast."""
    table[..., None].view(torch.int32)[where] = values[..., None].view(torch.int32)
