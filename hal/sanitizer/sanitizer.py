"""Graphs that check themselves. A replay runs the function again, and fails where a device's would differ from it."""

import weakref
from collections.abc import Callable
from typing import TypeVar

import torch

from hal.errors import CaptureError, HalError
from hal.graphs.buffers import fill_with_poison
from hal.graphs.capture import Graph
from hal.graphs.cuts import uncut
from hal.graphs.params import GraphParams
from hal.ops.reference import Ops
from hal.sanitizer.results import Lease
from hal.sanitizer.runs import Capture, Replay, Trace
from hal.tracing.lines import user_line
from hal.tracing.memory import revive

T = TypeVar("T")


class Sanitizer:
    """Stands for one backend's memory pool, in which only the graph replayed last has valid results."""

    def __init__(self) -> None:
        self._holder: Callable[[], Lease | None] = lambda: None

    def capture(self, fn: Callable[[], T], params: GraphParams, ops: Ops, eager_ops: frozenset[str]) -> Graph[T]:
        with uncut():
            fn()  # One-time work stays outside the trace, as it stays outside a recording.
        trace = Trace()
        capture = Capture(trace)
        try:
            result = capture.run(fn, ops, eager_ops)
        except HalError:
            raise
        except Exception as error:
            raise CaptureError(f"The function runs eagerly but cannot be captured: {error}") from error
        trace.kept = capture.survivors()
        lease = Lease(list(trace.kept.values()))
        guarded: T = lease.guard(result)
        inference, grad = torch.is_inference_mode_enabled(), torch.is_grad_enabled()

        def run() -> T:
            _check_inputs(trace)
            lease.ended_at = None
            replay = Replay(trace)
            try:
                with torch.inference_mode(inference), torch.set_grad_enabled(grad):
                    replay.run(fn, ops, eager_ops)
            finally:
                self._hand_to(lease)
            for number, freed in replay.survivors().items():
                if number not in trace.kept:
                    fill_with_poison(freed)
            return guarded

        return Graph(run, params)

    def _hand_to(self, lease: Lease) -> None:
        holder = self._holder()
        if holder and holder is not lease:
            holder.end(user_line())
        self._holder = weakref.ref(lease)


def _check_inputs(trace: Trace) -> None:
    for used in trace.inputs.values():
        storage = revive(used.weak)
        if storage is None:
            raise used.line.error(
                "A tensor captured here has since been dropped or replaced, so a graph would use freed memory. "
                "Keep it alive and write new values into it with copy_, or capture again."
            )
        if storage.data_ptr() != used.pointer:
            raise used.line.error(
                "A tensor captured here has since been resized, so a graph would use freed memory. "
                "Allocate it at its largest size before capture, or capture again."
            )
