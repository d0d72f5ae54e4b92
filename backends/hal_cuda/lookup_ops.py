"""The ops that draft from earlier text."""

from torch import Tensor

from hal import Ops
from hal_cuda.kernels import lookup
from hal_cuda.kernels.card import Card


class LookupOps(Ops):
    _card: Card

    def lookup(
        self, tokens: Tensor, lengths: Tensor, slots: Tensor, count: int, shortest: int, longest: int
    ) -> tuple[Tensor, Tensor]:
        return lookup.lookup(self._card, tokens, lengths, slots, count, shortest, longest)
