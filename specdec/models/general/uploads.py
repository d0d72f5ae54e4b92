"""Noticing code that would copy a tensor from the host in a step, which no device's graph can hold.

On the host itself no copy happens, so it goes by what the code asks for.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

_FROM_VALUES = {torch.tensor, torch.as_tensor, torch.asarray}


class Uploads(TorchFunctionMode):
    def __init__(self, report: Callable[[str], None]) -> None:
        super().__init__()
        self._report = report
        self._on_host = WeakIdKeyDictionary()  # tensors made with no device, and those made from them alone

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, given = func(*args, **(kwargs or {})), [*args, *(kwargs or {}).values()]
        if not isinstance(result, Tensor):
            return result
        tensors = [x for each in given for x in (each if isinstance(each, list | tuple) else [each])]
        on_host = [x in self._on_host for x in tensors if isinstance(x, Tensor)]
        names_device = any(isinstance(x, torch.device) for x in given)
        if func is Tensor.new_tensor:
            copies = not on_host[0]
        elif func in (Tensor.to, Tensor.type_as):
            copies = on_host[0] and (names_device or not all(on_host))
        else:
            copies = func in _FROM_VALUES and names_device and all(on_host)
        if copies:
            self._report("Copying a tensor from the host")
        if all(on_host) and not names_device:
            self._on_host[result] = True
        elif copies:
            self._on_host.pop(result, None)  # `to` gave its argument back
        return result
