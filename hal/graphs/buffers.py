"""Static buffers: the fixed memory through which the host and the graphs talk."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from hal.errors import HalError


@dataclass(frozen=True)
class BufferSpec:
    name: str
    shape: tuple[int, ...]  # at the largest batch
    dtype: torch.dtype
    dim: int = 0  # the dimension that follows the batch
    pad: float = 0  # what padded rows hold
    per_token: bool = False  # `dim` counts tokens, not requests
    output: bool = False  # graphs write it for the host, so its padded rows mean nothing
    host: bool = False  # pinned host memory, for what a backend must know without asking the device


class StaticBuffer:
    """One tensor, sized for the largest graph. Every graph type and size sees a view of it."""

    def __init__(
        self, spec: BufferSpec, device: torch.device, pin: Callable[[torch.Tensor], torch.Tensor], poison: bool
    ) -> None:
        self.spec = spec
        self._pin = pin
        self._poisons = poison
        tensor = torch.full(spec.shape, spec.pad, dtype=spec.dtype, device="cpu" if spec.host else device)
        self.tensor = pin(tensor) if spec.host else tensor

    def view(self, size: int) -> torch.Tensor:
        """The first `size` entries along the batch dimension. Unlike a slice, it never comes up short."""
        capacity = self.spec.shape[self.spec.dim]
        if not 0 <= size <= capacity:
            raise HalError(f"Buffer {self.spec.name!r} holds {capacity} along its batch dimension, not {size}.")
        return self.tensor.narrow(self.spec.dim, 0, size)

    def write(self, values: Sequence[object] | torch.Tensor, size: int) -> None:
        """Queue a copy of `values`, padded to `size`, so that nothing stale is left in a graph's view."""
        spec, view = self.spec, self.view(size)
        try:
            given = torch.as_tensor(values, dtype=spec.dtype)
        except (TypeError, ValueError) as error:
            raise HalError(f"The values do not fit buffer {spec.name!r}: {error}.") from error
        count = given.shape[spec.dim] if given.ndim == view.ndim else size + 1
        if count > size or given.shape != view.narrow(spec.dim, 0, count).shape:
            raise HalError(
                f"Values of shape {tuple(given.shape)} do not fit buffer {spec.name!r} at shape {tuple(view.shape)}, "
                f"whose dimension {spec.dim} follows the batch."
            )
        padded = torch.full(view.shape, spec.pad, dtype=spec.dtype, device=given.device)
        padded.narrow(spec.dim, 0, count).copy_(given)
        # Staging is fresh each time: an earlier copy from it could still be queued.
        staged = self._pin(padded) if padded.is_cpu and not spec.host else padded
        view.copy_(staged, non_blocking=not spec.host)
        self.poison_from(size)

    def poison_from(self, start: int) -> None:
        """On a sanitizing backend, make any use of the entries from `start` on show."""
        if not self._poisons or self.spec.dtype == torch.bool:
            return
        dim = self.spec.dim
        start = min(start, self.spec.shape[dim])
        fill_with_poison(self.tensor.narrow(dim, start, self.spec.shape[dim] - start))


def fill_with_poison(x: torch.Tensor) -> None:
    """Fill `x` with what spoils any sum or index that it reaches."""
    if x.is_floating_point() or x.is_complex():
        x.fill_(torch.nan)
    else:
        x.fill_(True if x.dtype == torch.bool else min(torch.iinfo(x.dtype).max, 2**30))
