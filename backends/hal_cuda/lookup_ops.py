"""The ops that draft from earlier text."""

from torch import Tensor

from hal import Ops, supports
from hal_cuda.kernels import lookup, suffix
from hal_cuda.kernels.card import Card


class LookupOps(Ops):
    _card: Card

    def lookup(
        self, tokens: Tensor, lengths: Tensor, slots: Tensor, count: int, shortest: int, longest: int
    ) -> tuple[Tensor, Tensor]:
        return lookup.lookup(self._card, tokens, lengths, slots, count, shortest, longest)

    @supports("suffix_lookup")
    def suffix_lookup(
        self, tokens: Tensor, lengths: Tensor, slots: Tensor, count: int, store: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        return suffix.suffix_lookup(self._card, tokens, lengths, slots, count, store)
