"""`hal.eager`: a user's function that runs between graph pieces."""

from collections.abc import Callable
from functools import partial, wraps
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn

from hal.errors import HalError
from hal.graphs.cuts import current_cutter, uncut
from hal.graphs.forms import Form, split

F = TypeVar("F", bound=Callable[..., Any])


def eager(fn: F) -> F:
    """Keep `fn` out of any graph that calls it: its Python runs in each replay, and may read the host.

    Its results are copied to the next piece, so only their tensors' contents may change between calls. Outside a
    capture it is a plain call. Given a module, this marks that module's `forward` and returns the module.
    """
    if isinstance(fn, type) or not callable(fn):
        raise HalError(f"hal.eager takes a function, a method or a module, not {fn!r}.")
    if isinstance(fn, nn.Module):
        if getattr(fn.forward, "func", None) is not _call:
            fn.forward = partial(_call, fn.forward)  # Unlike a closure, it survives deepcopy and pickle.
        return fn

    @wraps(fn)
    def marked(*args: Any, **kwargs: Any) -> Any:
        return _call(fn, *args, **kwargs)

    return cast(F, marked)


def changed_result(captured: Form, current: Form) -> str:
    return (
        f"The result of a hal.eager function has changed since capture: {captured.change_to(current)}. The graph "
        "after it is fixed, so return tensors, of the same shapes each time."
    )


def _call(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    cutter = current_cutter()
    if cutter is None or cutter.cut is None:
        return fn(*args, **kwargs)
    inference, grad = torch.is_inference_mode_enabled(), torch.is_grad_enabled()

    def between(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Form | Tensor, ...]:
        with uncut(), torch.inference_mode(inference), torch.set_grad_enabled(grad):
            form, tensors = split(fn(*args, **kwargs), "the result of a hal.eager function")
        # Each replay overwrites the first results, so they must not be the function's arguments or its own tensors.
        with torch.inference_mode(False), torch.no_grad():
            return form, *(x.clone(memory_format=torch.contiguous_format) for x in tensors)

    between.__name__ = getattr(fn, "__name__", "a hal.eager function")  # for the sanitizer's messages
    form, *tensors = cutter.cut(between, args, kwargs)
    return form.fill(tensors)
