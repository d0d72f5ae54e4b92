"""With no GPU the kernels run in Triton's interpreter, which must be chosen before they are imported."""

import os
from importlib.util import find_spec

import pytest
import torch

import hal

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"


@pytest.fixture
def create(monkeypatch):
    """Makes the CUDA backend, or with no GPU a stand-in that interprets its kernels on the host."""
    if find_spec("triton") is None:
        pytest.skip("Triton is not installed")
    if torch.cuda.is_available():
        return lambda: hal.load_backend("cuda")

    from triton.runtime.interpreter import InterpretedFunction
    from triton.runtime.jit import JITFunction

    from hal_cuda.kernels.card import Card
    from hal_cuda.ops import CudaOps
    from tests.backends.cuda import host

    monkeypatch.setattr("hal_cuda.kernels.nvrtc.launch", host.launch)

    # If another test imported Triton first, its own library (tl.sum and the like) was set up for compiling.
    monkeypatch.setattr(JITFunction, "__call__", lambda self, *args, **kw: InterpretedFunction(self.fn)(*args, **kw))

    class Interpreted(hal.Backend):
        capabilities = hal.Capabilities(dtypes=(torch.float64, torch.float32, torch.float16))  # it has no bfloat16
        ops = CudaOps(Card(index=-1, processors=8, shared_bytes=227 * 1024, chains=False))

    return Interpreted
