"""The backend for Ascend A2 and A3 NPUs. Nothing imports torch_npu until the backend is probed."""

import importlib
import importlib.util
import os
from contextlib import AbstractContextManager, nullcontext

import torch

import hal
from hal_ascend.limits import MAX_GRAPHS

_AUTOLOAD = "TORCH_DEVICE_BACKEND_AUTOLOAD"
_NOTE = "Has not yet run on Ascend hardware; on a card, `specdec conformance --backend ascend` finds out if it works."


@hal.hookimpl
def hal_backends() -> list[hal.BackendInfo]:
    return [
        hal.BackendInfo(
            name="ascend", api_version=1, priority=50, probe=_probe, create=_create, note=_NOTE, claim=_claim
        )
    ]


def _probe() -> str | None:
    # Beside a CUDA build, torch_npu raises as it loads, and so breaks `import torch` itself.
    first = "torch's CPU build in place of this CUDA build, and then " if torch.version.cuda else ""
    if importlib.util.find_spec("torch_npu") is None:
        return f"torch_npu is not installed; on a machine with CANN, install {first}specdec-hal[ascend]"
    autoload = os.environ.get(_AUTOLOAD)
    try:
        torch_npu = importlib.import_module("torch_npu")
    except Exception as error:
        remedy = f"install {first}the torch-npu of torch's version, and source CANN's set_env.sh"
        return f"torch_npu failed to import ({error}); {remedy}"
    finally:  # A failed import leaves the variable at 0, for child processes to inherit.
        os.environ.pop(_AUTOLOAD, None)
        if autoload is not None:
            os.environ[_AUTOLOAD] = autoload
    return None if torch_npu.npu.is_available() else "no NPU is visible; check npu-smi and ASCEND_RT_VISIBLE_DEVICES"


def _claim(index: int, count: int) -> AbstractContextManager[object]:
    from torch_npu import npu

    if count > (visible := npu.device_count()):
        raise hal.HalError(
            f"{count} ranks on this machine need {count} NPUs, and it shows {visible}. "
            "Use fewer ranks, or check ASCEND_RT_VISIBLE_DEVICES."
        )
    npu.set_device(index)
    return nullcontext()


def _create(max_graphs: int = MAX_GRAPHS, state_dtype: str = "float32") -> hal.Backend:
    from hal_ascend.backend import AscendBackend

    return AscendBackend(max_graphs, state_dtype)
