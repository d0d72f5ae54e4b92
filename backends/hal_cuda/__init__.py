"""The backend for NVIDIA GPUs: CUDA graphs and Triton kernels."""

from importlib.util import find_spec

import torch

import hal


@hal.hookimpl
def hal_backends() -> list[hal.BackendInfo]:
    return [hal.BackendInfo(name="cuda", api_version=1, priority=100, probe=_probe, create=_create)]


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


def _create() -> hal.Backend:
    from hal_cuda.backend import CudaBackend

    return CudaBackend()
