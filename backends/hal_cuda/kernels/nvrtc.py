"""Compiling CUDA C++ at run time and launching it. torch's CUDA builds bring NVRTC and its bindings."""

import ctypes
import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from triton.runtime.cache import get_cache_manager

from hal import HalError

Argument = Tensor | int | float | None

_ENTRY = b"kernel"


@dataclass(frozen=True)
class Source:
    """Files that are compiled as one, with no headers. They define `kernel`."""

    files: tuple[Path, ...]

    @classmethod
    def of(cls, *files: Path) -> "Source":
        """With `ptx.cuh` first, which wants the constants `BFLOAT16` and `CHAINED`."""
        return cls((Path(__file__).with_name("ptx.cuh"), *files))

    def text(self, constants: Mapping[str, int]) -> str:
        declared = [f"constexpr int {name} = {int(value)};" for name, value in constants.items()]
        return "\n".join([*declared, *(path.read_text() for path in self.files)])


def launch(
    source: Source,
    constants: Mapping[str, int],
    grid: tuple[int, int],
    warps: int,
    arguments: Sequence[Argument],
    device: int,
    chained: bool,
) -> None:
    from cuda.bindings import driver

    if not int(_checked(driver.cuCtxGetCurrent())):  # a thread on which torch has launched nothing yet
        _checked(driver.cuCtxSetCurrent(_checked(driver.cuDevicePrimaryCtxRetain(device))))
    config, overlap = driver.CUlaunchConfig(), driver.CUlaunchAttribute()
    overlap.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    overlap.value.programmaticStreamSerializationAllowed = 1
    config.gridDimX, config.gridDimY, config.gridDimZ = *grid, 1
    config.blockDimX, config.blockDimY, config.blockDimZ = 32 * warps, 1, 1
    config.hStream = driver.CUstream(torch.cuda.current_stream(device).cuda_stream)
    config.attrs, config.numAttrs = [overlap], int(chained)
    values = [c_value(argument) for argument in arguments]
    addresses = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
    function = _function(source, tuple(constants.items()), device)
    _checked(driver.cuLaunchKernelEx(config, function, ctypes.addressof(addresses), 0))


def aligned(x: Tensor) -> Tensor:
    """For kernels that load 16 bytes at a time."""
    return x.contiguous() if x.data_ptr() % 16 == 0 else x.clone().contiguous()


def c_value(argument: Argument) -> ctypes.c_void_p | ctypes.c_int | ctypes.c_float:
    if argument is None or isinstance(argument, Tensor):
        return ctypes.c_void_p(None if argument is None else argument.data_ptr())
    return ctypes.c_int(argument) if isinstance(argument, int) else ctypes.c_float(argument)


def compiled(text: str, architecture: int) -> bytes:
    """Machine code, kept in Triton's cache."""
    from cuda.bindings import nvrtc

    key = hashlib.sha256(f"{nvrtc.nvrtcVersion()[1:]} {architecture} {text}".encode()).hexdigest()
    folder = get_cache_manager(key)
    if path := folder.get_file("kernel.cubin"):
        return Path(path).read_bytes()
    program = _checked(nvrtc.nvrtcCreateProgram(text.encode(), b"kernel.cu", 0, [], []))
    try:
        options = [f"--gpu-architecture=sm_{architecture}".encode(), b"--std=c++17"]
        if int(nvrtc.nvrtcCompileProgram(program, len(options), options)[0]):
            log = b" " * _checked(nvrtc.nvrtcGetProgramLogSize(program))
            _checked(nvrtc.nvrtcGetProgramLog(program, log))
            raise HalError(f"NVRTC cannot compile a kernel for sm_{architecture}: {log.decode().strip(chr(0))}")
        cubin = b" " * _checked(nvrtc.nvrtcGetCUBINSize(program))
        _checked(nvrtc.nvrtcGetCUBIN(program, cubin))
    finally:
        nvrtc.nvrtcDestroyProgram(program)
    folder.put(cubin, "kernel.cubin")
    return cubin


@cache
def _function(source: Source, constants: tuple[tuple[str, int], ...], device: int) -> Any:
    from cuda.bindings import driver

    major, minor = torch.cuda.get_device_capability(device)
    module = _checked(driver.cuModuleLoadData(compiled(source.text(dict(constants)), 10 * major + minor)))
    return _checked(driver.cuModuleGetFunction(module, _ENTRY))


def _checked(returned: tuple[Any, ...]) -> Any:
    """The bindings return a status, and then any result."""
    if int(returned[0]):
        raise RuntimeError(f"CUDA error: {returned[0].name}")
    return returned[-1]
