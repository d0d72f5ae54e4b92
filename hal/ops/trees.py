"""The reference ops that choose a tree of drafts, and keep the path through it that was accepted."""

from collections.abc import Sequence

import torch
from torch import Tensor


def best_first(tokens: Tensor, logprobs: Tensor, nodes: int) -> tuple[Tensor, Tensor]:
    requests, levels, parents, count = logprobs.shape
    request, device = torch.arange(requests, device=tokens.device), tokens.device
    lowest = -1e30  # above -inf, which marks a candidate that is taken or does not exist
    logprobs = logprobs.float().nan_to_num(lowest, 0, lowest).clamp(lowest, 0)
    itself = torch.eye(1 + nodes, dtype=torch.bool, device=device)

    # For each node so far: its children's level, its row of the mask, and the scores of the children not yet taken.
    level, rows = torch.zeros_like(request)[:, None], itself[None, :1].expand(requests, -1, -1)
    frontier, chosen = logprobs[:, 0, 0], []
    for node in range(1, 1 + nodes):
        best = frontier.argmax(1, keepdim=True)
        parent, candidate = best[:, 0] // count, best[:, 0] % count
        own = level[request, parent]
        chosen.append(tokens[request, own, candidate])
        children = logprobs[request, (own + 1).clamp(max=levels - 1), candidate % parents] + frontier.gather(1, best)
        children = children.masked_fill(own[:, None] + 1 == levels, -torch.inf)
        frontier = torch.cat([frontier.scatter(1, best, -torch.inf), children], 1)
        level = torch.cat([level, own[:, None] + 1], 1)
        rows = torch.cat([rows, (rows[request, parent] | itself[node])[:, None]], 1)
    return torch.stack(chosen, 1), rows


def move_entries(pages: Sequence[Tensor], sources: Tensor, destinations: Tensor) -> None:
    block_size = pages[0].shape[1]
    source, destination = ((slots // block_size, slots % block_size) for slots in (sources, destinations))
    for each in pages:
        each[destination] = each[source]
