"""The residual stream, and how a layer's two halves read it and add to it."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

import hal
from specdec.models.context import BuildContext
from specdec.models.reads import Reads


class Sublayer:
    """A mixer or an MLP. As a rule its first projection holds its input norm, and its last adds the residual."""

    reads: Reads
    activations: int  # the most values that it holds at once for each token, besides its input and output
    input_norm: hal.Norm | None = None  # for the stream to apply, where no projection does
    output_norm: hal.Norm | None = None  # for the stream to apply before it adds
    defers_add = False  # its output is added when the stream is next read
    __call__: Callable[..., Tensor]  # takes its input first, and last the residual to add, or None

    def _place_norm(self, context: BuildContext, norm: hal.Norm) -> hal.Norm | None:
        """The norm for the first projection to hold: None on a backend that fuses it with the add before."""
        if not context.features.offers("add_rms_norm"):
            return norm
        self.input_norm, self.defers_add = norm, True
        return None


class Residual:
    """One pass's stream."""

    def __init__(self, ops: hal.Ops, x: Tensor) -> None:
        self._ops, self._sum = ops, x
        self._deferred: Tensor | None = None

    def read(self, norm: hal.Norm | None = None) -> Tensor:
        """The stream as it now stands, normed if `norm` is given."""
        deferred, self._deferred = self._deferred, None
        if deferred is not None:
            if norm:
                normed, self._sum = self._ops.add_rms_norm(deferred, self._sum, norm)
                return normed
            self._sum = deferred + self._sum
        return self._ops.rms_norm(self._sum, norm) if norm else self._sum

    def add(self, sublayer: Sublayer, *args: Any, x: Tensor | None = None) -> None:
        """Add what `sublayer` makes of the stream, or of `x` at the start of a pass."""
        x = self.read(sublayer.input_norm) if x is None else x
        if not (sublayer.defers_add or sublayer.output_norm):
            self._sum = sublayer(x, *args, self._sum)
            return
        y = sublayer(x, *args, None)
        y = self._ops.rms_norm(y, sublayer.output_norm) if sublayer.output_norm else y
        if sublayer.defers_add:
            self._deferred = y
        else:
            self._sum = y + self._sum

    def scale(self, factor: Tensor) -> None:
        self._sum = self.read() * factor
