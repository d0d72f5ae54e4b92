"""All that passes between the host and the graphs, or from one graph to another."""

import torch
from torch import Tensor

import hal
from specdec.engine.plan import SlotResult
from specdec.state.slots import SCRATCH, SCRATCH_LENGTH
from specdec.worker.settings import Settings


class Buffers:
    def __init__(self, registry: hal.GraphRegistry, settings: Settings, vocabulary: int) -> None:
        most, drafts, long = settings.max_num_seqs, settings.max_depth, torch.int64
        self.slots = registry.buffer("slots", (most,), long, pad=SCRATCH)
        self.mirror = registry.buffer("host_starts", (most,), long, pad=SCRATCH_LENGTH - 1, host=True)
        self.chunk_starts = registry.buffer("chunk_starts", (most,), long, pad=SCRATCH_LENGTH - 1)
        self.chunk_lengths = registry.buffer("chunk_lengths", (most,), long, pad=1)
        self.drafts = registry.buffer("drafts", (most, drafts), long)
        self.draft_lengths = registry.buffer("draft_lengths", (most,), long)
        # One buffer, so that one copy brings it to the host. `pack_results` gives its columns.
        self.results = registry.buffer("results", (most, 3 + drafts), long, output=True)
        self.logits = registry.buffer("logits", (most, 1 + drafts, vocabulary), settings.dtype, output=True)


def pack_results(committed: Tensor, drafted: Tensor, sampled: Tensor) -> Tensor:
    """A row for each request: how many tokens it committed, how many were drafted for it, then the sampled ones."""
    return torch.cat([committed[:, None], drafted[:, None], sampled], 1)


def sampled_tokens(results: Tensor) -> Tensor:
    return results[:, 2:]


def unpack_results(results: Tensor) -> list[SlotResult]:
    return [SlotResult(sampled[:committed], drafted) for committed, drafted, *sampled in results.tolist()]
