"""What a case can give attention: a mask in place of the causal one, sinks and a soft cap."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from hal.conformance.rig import Rig
from hal.ops.arithmetic import wide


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


@dataclass(frozen=True)
class Softmax:
    """Plain unless it has `sinks`, which repeat over the heads, or a `softcap`."""

    sinks: tuple[float, ...] = ()
    softcap: float | None = None

    def keywords(self, queries: Tensor) -> dict[str, Any]:
        """The op's keywords for these (tokens, heads, head size), on the host."""
        keywords: dict[str, Any] = {"softcap": self.softcap} if self.softcap else {}
        if self.sinks:
            sinks = [self.sinks[head % len(self.sinks)] for head in range(queries.shape[1])]
            keywords["sinks"] = wide(queries.new_tensor(sinks))
        return keywords


PLAIN = Softmax()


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
