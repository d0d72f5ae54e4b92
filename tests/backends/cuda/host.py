"""Running the CUDA C++ kernels with no GPU, built by g++ over `host.h`."""

import ctypes
import shutil
import subprocess
import tempfile
from functools import cache
from pathlib import Path

from hal.conformance.rig import Unsupported

_ENTRY = (
    '\nextern "C" void run(unsigned columns, unsigned rows, void** given) { run_grid(kernel, columns, rows, given); }'
)


def launch(source, constants, grid, warps, arguments, device, chained):
    from hal_cuda.kernels import nvrtc

    files = (Path(__file__).with_suffix(".h"), *source.files[1:])
    values = [nvrtc.c_value(argument) for argument in arguments]
    addresses = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
    _built(nvrtc.Source(files).text(constants) + _ENTRY).run(*grid, addresses)


@cache
def _built(text):
    if not shutil.which("g++"):
        raise Unsupported("g++ is not installed")
    with tempfile.TemporaryDirectory() as folder:
        flags = "-std=c++17 -O1 -march=native -fno-strict-aliasing -fno-gnu-unique -shared -fPIC -x c++ -"
        subprocess.run(["g++", *flags.split(), "-o", f"{folder}/kernel.so"], input=text, text=True, check=True)
        return ctypes.CDLL(f"{folder}/kernel.so")
