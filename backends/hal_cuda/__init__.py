"""The backend for NVIDIA GPUs: CUDA graphs and Triton kernels."""

from contextlib import AbstractContextManager, nullcontext
from importlib.util import find_spec

import torch

import hal


@hal.hookimpl
def hal_backends() -> list[hal.BackendInfo]:
    return [hal.BackendInfo(name="cuda", api_version=1, priority=100, probe=_probe, create=_create, claim=_claim)]


def _probe() -> str | None:
    if torch.version.cuda is None:
        return f"torch {torch.__version__} was built without CUDA; install a CUDA build of torch"
    if not torch.cuda.is_available():
        return "no CUDA device is visible; check the driver with nvidia-smi, and CUDA_VISIBLE_DEVICES"
    if find_spec("triton") is None:
        return "Triton is not installed; run: pip install 'specdec-hal[cuda]'"
    major, minor = torch.cuda.get_device_capability()
    if major < 8:
        name = torch.cuda.get_device_name()
        return f"{name} has compute capability {major}.{minor}, and the kernels need 8.0 (Ampere) or later"
    return None


def _claim(index: int, count: int) -> AbstractContextManager[object]:
    if count > (visible := torch.cuda.device_count()):
        raise hal.HalError(
            f"{count} ranks on this machine need {count} CUDA devices, and it shows {visible}. "
            "Use fewer ranks, or check CUDA_VISIBLE_DEVICES."
        )
    torch.cuda.set_device(index)
    return nullcontext()


def _create() -> hal.Backend:
    from hal_cuda.backend import CudaBackend

    return CudaBackend()
