"""Plain torch on the emulated device: which tensors live there, and what each op costs or is forbidden to do."""

from collections.abc import Iterator
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from tests.support.npu.ai_cpu import on_ai_cpu
from tests.support.npu.device import Device
from tests.support.npu.errors import require
from tests.support.npu.memory import block_of, on_device, span

aten = torch.ops.aten

# torch's own name for a vendor's device. Renaming it to "npu", as torch_npu does, cannot be undone.
NPU = torch.device("privateuseone", 0)
_CPU = torch.device("cpu")
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_READS = {Tensor.tolist, Tensor.__repr__, Tensor.__format__}
_ATTRIBUTES = {Tensor.device.__get__: NPU, Tensor.is_cpu.__get__: False}
_INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
_UNWRITTEN = {aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.new_empty_strided}
# By default torch_npu ignores `approximate`.
_QUIRKS = {aten.gelu.default: lambda x, approximate="none": aten.gelu(x, approximate="tanh")}


class Placement(TorchFunctionMode):
    """Moves tensors between host and device, and sends every call that involves the device to `_Launcher`."""

    def __init__(self, device: Device) -> None:
        super().__init__()
        self._device = device
        self._launcher = _Launcher(device)

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func is torch.device:
            return NPU if args and str(args[0]).startswith("npu") else func(*args, **kwargs)
        if getattr(func, "__name__", "") == "__get__":
            return _ATTRIBUTES[func] if func in _ATTRIBUTES and on_device(args[0]) else func(*args)
        if func is Tensor.pin_memory:
            return self._pinned(args[0])
        if func is Tensor.is_pinned:
            return block_of(args[0]) is not None and not on_device(args[0])
        if func is Tensor.cpu:
            return self._to(args[0], _CPU)
        if func is Tensor.to:
            return self._to(*args, **kwargs)
        if func in (torch.tensor, torch.as_tensor):
            return self._from_data(func, *args, **kwargs)
        if kwargs.get("pin_memory"):
            return self._pinned(func(*args, **kwargs | {"pin_memory": False}))
        return self._call(func, args, kwargs)

    def _call(self, func, args, kwargs):
        if kwargs.get("device") is not None:
            if not _is_npu(kwargs["device"]):
                return func(*args, **kwargs)
            kwargs = kwargs | {"device": _CPU}
        elif not any(map(on_device, tensors_in((args, kwargs)))):
            return func(*args, **kwargs)
        require(func not in (Tensor.numpy, Tensor.__array__), "Can't convert an NPU tensor to numpy.")
        if func in _READS:
            self._device.wait(f"reading a tensor with {func.__name__}", self._device.current)
            return func(*args, **kwargs)
        with self._launcher:
            return func(*args, **kwargs)

    def _pinned(self, host: Tensor) -> Tensor:
        require(not on_device(host), "Only host tensors can be pinned.")
        return host if block_of(host) else self._device.empty(host.shape, host.dtype, pinned=True).copy_(host)

    def _from_data(self, func, data, dtype=None, device=None, pin_memory=False, **kwargs):
        if isinstance(data, Tensor):
            return self._to(data, device=device, dtype=dtype, copy=func is torch.tensor)
        if _is_npu(device):
            return self._to(func(data, dtype=dtype, **kwargs), NPU)
        host = func(data, dtype=dtype, device=device, **kwargs)
        return self._pinned(host) if pin_memory else host

    def _to(self, source: Tensor, *args, copy=False, **kwargs) -> Tensor:
        if args and isinstance(args[0], Tensor):
            args = (NPU if on_device(args[0]) else args[0].device, args[0].dtype, *args[1:])
        args = tuple(NPU if isinstance(each, str) and _is_npu(each) else each for each in args)
        target, dtype, non_blocking, _ = torch._C._nn._parse_to(*args, **kwargs)
        arrives = on_device(source) if target is None else _is_npu(target)
        dtype = dtype or source.dtype
        if not (arrives or on_device(source)):
            return source.to(*args, copy=copy, **kwargs)
        if arrives and on_device(source):
            with self._launcher:
                return source.to(dtype, copy=copy)
        strides = torch.empty_like(source, device="meta").stride()
        if arrives or non_blocking:
            result = self._device.empty(source.shape, dtype, strides, pinned=not arrives)
        else:
            result = torch.empty_strided(source.shape, strides, dtype=dtype)
        return _copy(self._device, result, source.detach(), non_blocking)


class _Launcher(TorchDispatchMode):
    """Gives each aten op its outputs at once, and leaves the computing to the current stream."""

    def __init__(self, device: Device) -> None:
        super().__init__()
        self._device = device

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Nothing here is compiled, and the guard against that doubles the cost of an op.

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        device, kwargs, traits = self._device, kwargs or {}, _traits(op)
        if traits.composite:
            with self:
                return op._op_dk(_COMPOSITE, *args, **kwargs)
        if traits.view:
            return op(*args, **kwargs)
        if op is aten.copy_.default:
            return _copy(device, *args, **kwargs)
        if any(not on_device(each) and (each.ndim or traits.indexes) for each in tensors_in((args, kwargs))):
            require(traits.indexes and on_device(args[0]), f"{op} expected all tensors to be on the same device.")
            device.wait(f"the blocking copy of a host index or value in {op}", device.current)
        if _reads_back(op, args, kwargs):
            device.wait(f"the read-back in {op}", device.current)
            return _map(self._moved, op(*args, **kwargs))
        name = f"{op} on the AI CPU" if on_ai_cpu(op, args, kwargs) else str(op)
        kernel = device.faulty.get(op) or _QUIRKS.get(op, op)
        if traits.written:
            device.launch(name, partial(_run, kernel), args, kwargs, [])
            if not op._schema.returns:
                return None
            written = [args[at] if at < len(args) else kwargs[key] for at, key in traits.written]
            return written[0] if len(written) == 1 else tuple(written)
        layouts = _layouts(op, _signature(args), _signature(tuple(kwargs.items())), device.dry)
        outputs = [device.empty(shape, dtype, strides) for shape, strides, dtype in layouts]
        if op.overloadpacket not in _UNWRITTEN:
            device.launch(name, partial(_run, kernel), args, kwargs, outputs)
        return outputs[0] if traits.single else tuple(outputs)

    def _moved(self, result: Tensor) -> Tensor:
        return result if on_device(result) else self._device.empty(result.shape, result.dtype).copy_(result)


class _Traits(NamedTuple):
    composite: bool
    view: bool
    indexes: bool
    single: bool
    data_dependent: bool
    written: list[tuple[int, str]]


@cache
def _traits(op: Any) -> _Traits:
    schema = op._schema
    return _Traits(
        composite=torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), _COMPOSITE),
        view=op.is_view or torch.Tag.inplace_view in op.tags or op is aten._unsafe_view.default,
        indexes=op.overloadpacket in _INDEXING,
        single=[str(result.type) for result in schema.returns] == ["Tensor"],
        data_dependent=bool({torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output} & set(op.tags)),
        written=[(at, each.name) for at, each in enumerate(schema.arguments) if each.is_write],
    )


def tensors_in(value: Any) -> Iterator[Tensor]:
    for item in value.values() if isinstance(value, dict) else value:
        if isinstance(item, Tensor):
            yield item
        elif isinstance(item, list | tuple | dict):
            yield from tensors_in(item)


def _is_npu(device: Any) -> bool:
    return str(device).startswith((NPU.type, "npu"))


def _map(function: Any, result: Any) -> Any:
    if isinstance(result, tuple):
        return tuple(map(function, result))
    return function(result) if isinstance(result, Tensor) else result


def _copy(device: Device, into: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    """A copy to or from pinned memory lands late. Any other between host and device makes the host wait."""
    host = [each for each in (into, source) if not on_device(each)]
    if host and not (non_blocking and block_of(host[0])):
        device.wait("a blocking copy", device.current)
        with torch.no_grad():
            return into.copy_(source)
    device.launch("aten.copy_.default", Tensor.copy_, into, source)
    return into


def _reads_back(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    if _traits(op).indexes:
        return any(index is not None and index.dtype in (torch.bool, torch.uint8) for index in args[1])
    hidden = op.overloadpacket in (aten.index_fill, aten.index_fill_, aten.multinomial)
    return hidden or (_traits(op).data_dependent and kwargs.get("output_size") is None)


def _run(kernel: Any, args: list[Any], kwargs: dict[str, Any], outputs: list[Tensor]) -> None:
    for into, result in zip(outputs, tensors_in([kernel(*args, **kwargs)]), strict=False):
        into.copy_(result)


class _Layout(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype


def _signature(value: Any) -> Any:
    """`value` as a cache key: tensors become layouts, and a scalar keeps its type since 1 == 1.0 == True."""
    if isinstance(value, Tensor):
        return _Layout(value.shape, value.stride(), value.dtype)
    if isinstance(value, list | tuple):
        return list, tuple(map(_signature, value))
    return type(value), value


def _stand_in(signature: Any, fill: int | None) -> Any:
    """With no `fill`, its tensors are on the meta device."""
    if isinstance(signature, _Layout):
        shape, strides, dtype = signature
        if fill is None:
            return torch.empty_strided(shape, strides, dtype=dtype, device="meta")
        return torch.full((span(shape, strides),), fill, dtype=dtype).as_strided(shape, strides)
    kind, value = signature
    return [_stand_in(item, fill) for item in value] if kind is list else value


@cache
def _layouts(op: Any, args: Any, kwargs: Any, dry: bool) -> list[_Layout]:
    """What `op` returns, found on stand-ins, which is far quicker than on meta tensors while they are small."""
    fill = None if dry else 0
    try:
        results = op(*_stand_in(args, fill), **dict(_stand_in(kwargs, fill)))
    except RuntimeError:  # 0 is a safe index, but not a safe divisor
        results = op(*_stand_in(args, 1), **dict(_stand_in(kwargs, 1)))
    return [_signature(result) for result in tensors_in([results])]
