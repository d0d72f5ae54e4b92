"""Refusing host reads in the same words on every device. A driver's error names no line, or there is no error."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from hal.graphs.cuts import cutting, uncut
from hal.ops.features import present
from hal.ops.reference import KERNELS, Ops
from hal.tracing.lines import user_line
from hal.tracing.tracer import Tracer


def refuse_host_reads(fn: Callable[[], object], ops: Ops, device: torch.device) -> None:
    """Run `fn`, and raise `CaptureError` at a host read or a data-dependent shape.

    `hal.eager` functions may have either, and what a backend's own ops do is up to the backend.
    """
    tracer = Tracer(lambda op, args, kwargs: op(*args, **kwargs))

    def exempt(op: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with tracer.paused(), uncut():
            result = op(*args, **kwargs)
        for x in result if isinstance(result, tuple) else ():
            if isinstance(x, Tensor) and x.device != device:
                raise user_line().error(
                    f"This hal.eager function returns a tensor on {x.device}, and a graph on {device} would keep the "
                    "value seen at capture. Move it to the device inside the function."
                )
        return result

    with ExitStack() as stack:
        stack.enter_context(cutting(ops, frozenset(present(ops, KERNELS)), exempt))
        stack.callback(tracer.stop)
        tracer.start()
        fn()
    tracer.check()
