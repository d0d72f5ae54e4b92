"""One graph of a `hal.graphed` function: its static inputs, and the copies in and out."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from hal.backend import Backend
from hal.graphs.forms import split
from hal.graphs.host_reads import refuse_host_reads
from hal.graphs.padding import Result
from hal.graphs.params import GraphParams

RESULT = "the result of a hal.graphed function"


class Bucket:
    """`call(tensors)`, captured at `size` rows."""

    def __init__(
        self, backend: Backend, call: Callable[[Sequence[Tensor]], Any], tensors: Sequence[Tensor], size: int
    ) -> None:
        self._size = size
        self._inference = torch.is_inference_mode_enabled()
        with torch.inference_mode(False):  # Only normal tensors count their writes.
            self._inputs = inputs = [x.new_empty((size, *x.shape[1:]) if x.ndim else ()) for x in tensors]

        def run() -> Any:
            return call([x.view_as(x) for x in inputs])  # so that `x.unsqueeze_(0)` and the like leave them in shape

        self._load(tensors)
        before = self._versions()
        split(run(), RESULT)  # One-time work may read the host.
        self._written = self._written_since(before)
        self._load(tensors)
        refuse_host_reads(run, backend.ops, inputs[0].device)
        self._load(tensors)
        self._graph = backend.capture(run, GraphParams(requests=size, tokens_per_request=1))

    @property
    def writes_inputs(self) -> bool:
        return bool(self._written)

    def replay(self, tensors: Sequence[Tensor], rows: int | None = None) -> Result:
        """The function's result on `tensors`, copied out of the graph's memory and cut to `rows`, if given."""
        self._load(tensors)
        before = self._versions()
        with torch.inference_mode(self._inference), torch.no_grad():
            form, results = split(self._graph.replay(), RESULT, any_rows=True)
        results = [(x if rows in (None, self._size) else x[:rows]).clone() for x in results]
        for at in self._written | self._written_since(before):  # A `hal.eager` function may write only at times.
            given, static = tensors[at], self._inputs[at]
            given.copy_(static[: len(given)] if given.ndim else static)
        return form, results

    def close(self) -> None:
        self._graph.close()

    def _load(self, tensors: Sequence[Tensor]) -> None:
        """Padding repeats the last row: unlike zeros, it is sure to be something that the function can take."""
        for static, given in zip(self._inputs, tensors, strict=True):
            if static.shape == given.shape:
                static.copy_(given)
            else:
                static[: len(given)].copy_(given)
                static[len(given) :].copy_(given[-1:])

    def _versions(self) -> list[int]:
        return [x._version for x in self._inputs]

    def _written_since(self, before: list[int]) -> set[int]:
        return {at for at, version in enumerate(self._versions()) if version != before[at]}
