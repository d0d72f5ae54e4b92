"""The ops that draft from earlier text."""

from torch import Tensor

from hal import Ops, supports
from hal_cpu.kernels.lookup import lookup
from hal_cpu.kernels.suffix import suffix_lookup
from hal_cpu.recording import recordable


class LookupOps(Ops):
    def lookup(
        self, tokens: Tensor, lengths: Tensor, slots: Tensor, count: int, shortest: int, longest: int
    ) -> tuple[Tensor, Tensor]:
        return lookup(tokens, lengths, slots, count, shortest, longest)

    @supports("suffix_lookup")
    @recordable
    def suffix_lookup(
        self, tokens: Tensor, lengths: Tensor, slots: Tensor, count: int, store: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        return suffix_lookup(tokens, lengths, slots, count, store)
