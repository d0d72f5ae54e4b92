"""The least time in which a card could serve some requests: each step at its bandwidth or its arithmetic's limit."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

from specdec.models.source import ModelSource

FLOPS = 730e12  # what an H100 reaches on large products in bfloat16
ITEM_BYTES = 2
TOKEN_BUDGET = 8192


@dataclass
class _Request:
    prompt: int
    answer: int
    cached: int = 0


@dataclass(frozen=True)
class Floor:
    """For plain decoding with no sliding window. It counts one token's experts, and only a recurrence's matrices."""

    bandwidth: float
    seats: int  # requests that run at once
    weight_bytes: int
    kv_bytes: int  # for each token of context
    head: int  # parameters of the output head, which only a sampled token needs
    pair_flops: int  # of all attention layers, for one query and one key

    @classmethod
    def of(cls, source: ModelSource, stats: dict[str, Any], bandwidth: float) -> Self:
        arch, config, reads = source.arch, source.checkpoint.config, stats["step_bytes"]
        kv_bytes = sum(each["per_token"] for each in reads["kv"])
        if latent := config.get("kv_lora_rank"):  # a prompt is cheapest with keys and values expanded
            cached = latent + config["qk_rope_head_dim"]
            channels = config["qk_nope_head_dim"] + config["qk_rope_head_dim"] + config["v_head_dim"]
        else:
            cached, channels = 2 * arch.kv_heads * arch.head_size, 2 * arch.head_size
        layers = kv_bytes // (ITEM_BYTES * cached)  # those with attention
        head, pair_flops = arch.hidden * arch.vocabulary, 2 * layers * arch.heads * channels
        return cls(bandwidth, stats["max_num_seqs"], reads["weights"], kv_bytes, head, pair_flops)

    def seconds(self, lengths: Sequence[tuple[int, int]]) -> float:
        """For prompts and answers of these lengths, all there at once, served first come first in mixed passes."""
        waiting, running, total = deque(_Request(*each) for each in lengths), list[_Request](), 0.0
        while waiting or running:
            running += [waiting.popleft() for _ in range(min(len(waiting), self.seats - len(running)))]
            total += self._step(running)
            running = [each for each in running if each.cached < each.prompt + each.answer - 1]
        return total

    def _step(self, running: Sequence[_Request]) -> float:
        """Advances the requests. The oldest come first, so those that decode are ahead of those with a prompt left."""
        budget, read, flops = TOKEN_BUDGET, self.weight_bytes, 0.0
        for request in running:
            if not (count := min(budget, max(1, request.prompt - request.cached))):
                break
            flops += 2 * count * (self.weight_bytes / ITEM_BYTES - self.head)
            flops += self.pair_flops * count * (request.cached + (count + 1) / 2)
            read += self.kv_bytes * request.cached
            request.cached += count
            flops += 2 * self.head * (request.cached >= request.prompt)
            budget -= count
        return max(read / self.bandwidth, flops / FLOPS)
