"""The masks that a case can give attention in place of the causal one."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from hal.conformance.rig import Rig


@dataclass(frozen=True)
class Mask:
    """Causal unless it is `bidirectional`, or a tree over the last `span` keys."""

    bidirectional: bool = False
    span: int = 0

    def draw(self, rig: Rig, requests: int, width: int) -> dict[str, Any]:
        """The op's keywords, on the host."""
        if self.span:
            return {"tree": random_trees(rig, requests, self.span)[:, -width:].contiguous()}
        return {"bidirectional": True} if self.bidirectional else {}


CAUSAL, BIDIRECTIONAL = Mask(), Mask(bidirectional=True)


def random_trees(rig: Rig, requests: int, nodes: int) -> Tensor:
    """(requests, nodes, nodes), where each row marks itself and its ancestors.

    Even requests have a deep tree. Odd ones have bushy trees with several roots, as a drafter's own passes do.
    """
    masks = torch.eye(nodes, dtype=torch.bool).repeat(requests, 1, 1)
    for request, mask in enumerate(masks):
        for node, chance in enumerate(rig.randint(2**20, nodes).tolist()[1:], 1):
            parent = chance % (node + 1) - 1 if request % 2 else node - 1 - chance % min(node, 3)
            if parent >= 0:
                mask[node] |= mask[parent]
    return masks
