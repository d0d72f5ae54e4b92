"""A strict, stateful stand-in for torch_npu. Device tensors are CPU tensors whose work is queued and runs late."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.machinery import ModuleSpec
from types import ModuleType, SimpleNamespace
from unittest import mock

import torch

from tests.support.npu import kernels, runtime
from tests.support.npu.aten import Placement
from tests.support.npu.device import Device
from tests.support.npu.errors import DeviceError, Hang
from tests.support.npu.memory import weak_ref_tensor

__all__ = ["Device", "DeviceError", "Hang", "emulated"]


@contextmanager
def emulated(**traits: float) -> Iterator[Device]:
    """Meanwhile this thread has an NPU. `traits` are the arguments of `Device`.

    Leaving runs what is still queued, so a device left waiting raises `Hang`.
    """
    device = Device(**traits)
    utils = SimpleNamespace(get_cann_version=lambda module="CANN": "emulated")
    npu = _module("torch_npu.npu", {"utils": utils, **runtime.namespace(device)})
    native = SimpleNamespace(_weak_ref_tensor=weak_ref_tensor)
    torch_npu = _module("torch_npu", {"npu": npu, "_C": native, "__version__": "emulated", **kernels.namespace(device)})
    before = set(sys.modules)
    sys.modules.update({"torch_npu": torch_npu, "torch_npu.npu": npu})
    try:
        with mock.patch.object(torch, "npu", npu, create=True), Placement(device):
            yield device
            device.wait("leaving the emulator")
    finally:
        _forget(name for name in set(sys.modules) - before if name.partition(".")[0] in ("torch_npu", "hal_ascend"))


def _module(name: str, members: dict[str, object]) -> ModuleType:
    module = ModuleType(name)
    module.__spec__ = ModuleSpec(name, None)
    vars(module).update(members)
    return module


def _forget(names: Iterator[str]) -> None:
    """Modules imported meanwhile are bound to this device, so the next user imports them afresh."""
    for name in list(names):
        del sys.modules[name]
        package, _, member = name.rpartition(".")
        if package in sys.modules:
            vars(sys.modules[package]).pop(member, None)
