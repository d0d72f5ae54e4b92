"""Finding out whether padding changes a function's real rows, as it does in a sum or a softmax over dimension 0."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from hal.graphs.forms import Form

Result = tuple[Form, list[Tensor]]  # the form has -1 for each dimension 0
Run = Callable[[Sequence[Tensor]], Result]


class PaddingCheck:
    """Tries one graph on rows that callers gave. Made-up values could be bad indices, which crash a device."""

    def __init__(self, replay: Run, run_eagerly: Run, size: int) -> None:
        self._replay, self._run_eagerly, self._size = replay, run_eagerly, size
        self._earlier: list[Tensor] = []  # a row of each batched tensor, from a check in which all rows were equal
        self.settled = False
        self.fault: str | None = None  # why this graph must not be padded

    def update(self, tensors: Sequence[Tensor]) -> None:
        """Check with arguments that need padding. Equal rows can hide a fault, so only two that differ settle it."""
        batched = [x for x in tensors if x.ndim]
        last = [x[-1:].clone() for x in batched]
        filler = _row_unlike(last, batched) or _row_unlike(last, self._earlier)
        if self._earlier and not filler:
            return
        self.fault = self._try(tensors, len(batched[0]), filler or last)
        self._earlier, self.settled = last, bool(filler or self.fault)

    def _try(self, tensors: Sequence[Tensor], rows: int, filler: list[Tensor]) -> str | None:
        """The real rows must be as in an eager run, and stay so when `filler` is the padding."""
        try:
            eager_form, expected = self._run_eagerly([x.clone() for x in tensors])
        except Exception as error:
            return f"at a batch size of {rows} it raises {error!r:.200}"
        form, padded = self._replay([x.clone() for x in tensors])
        if any(x.shape[:1] != (count,) for xs, count in ((expected, rows), (padded, self._size)) for x in xs):
            return "dimension 0 of a result does not follow the rows"
        if form != eager_form:
            return f"with padding, {eager_form.change_to(form)} in its result"
        extra = iter(filler)  # A replay pads by repeating the last row.
        _, refilled = self._replay([torch.cat([x, next(extra)]) if x.ndim else x.clone() for x in tensors])
        for eager, one, other in zip(expected, padded, refilled, strict=True):
            if not _close(one[:rows], eager, same_kernels=False) or not _close(other[:rows], one[:rows]):
                return "a row's result depends on the other rows, on their number or on chance"
        return None


def _row_unlike(row: Sequence[Tensor], tensors: Sequence[Tensor]) -> list[Tensor]:
    """A row of `tensors` that differs from `row`, or nothing."""
    for x, own in zip(tensors, row, strict=False):
        found = (x.cpu() != own.cpu()).nonzero()
        if len(found):
            return [each.narrow(0, int(found[0, 0]), 1) for each in tensors]
    return []


def _close(actual: Tensor, expected: Tensor, same_kernels: bool = True) -> bool:
    """Another batch size may take other kernels, which round differently, and in fewer bits than the result has."""
    actual, expected = actual.cpu(), expected.cpu()
    if not (expected.is_floating_point() or expected.is_complex()):
        return torch.equal(actual, expected)
    share = 2 * torch.finfo(expected.dtype).eps
    share = share if same_kernels else max(4 * share, 2**-8)
    actual, expected = actual.to(torch.complex128), expected.to(torch.complex128)
    typical = expected.abs().nan_to_num(0, 0).mean().nan_to_num(0).item()
    return torch.allclose(actual, expected, rtol=share, atol=share * typical, equal_nan=True)
