"""The ops that draft from earlier text."""

from torch import Tensor

from hal import Ops
from hal_cpu.kernels.lookup import lookup


class LookupOps(Ops):
    def lookup(
        self, tokens: Tensor, lengths: Tensor, slots: Tensor, count: int, shortest: int, longest: int
    ) -> tuple[Tensor, Tensor]:
        return lookup(tokens, lengths, slots, count, shortest, longest)
