"""What images bring to a pass over prompts."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class ImageRows:
    """A row for each token. The last entry of `mask` and of `features` is the following token's, for a drafter."""

    positions: Tensor  # (3, tokens)
    mask: Tensor  # (tokens, 2): which are an image's
    features: Tensor  # (tokens, levels + 1, hidden); anything, even NaN, outside the mask

    @property
    def levels(self) -> int:
        """The tower makes features for the embedding, and for the outputs of one layer fewer than this."""
        return self.features.shape[1] - 1

    def embed(self, embedded: Tensor, following: bool = False) -> Tensor:
        """`embedded` tokens, with an image's features in place of each placeholder.

        They are the pass's own tokens or, if `following`, the token after each, which is what a drafter's head reads.
        """
        at = -1 if following else 0
        return torch.where(self.mask[:, at, None], self.features[:, at], embedded)

    def deepen(self, x: Tensor, layer: int) -> Tensor:
        """`layer`'s output, plus the features that the tower makes for that depth."""
        return torch.where(self.mask[:, :1], x + self.features[:, layer + 1], x)
