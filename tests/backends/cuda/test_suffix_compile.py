"""The kernels of suffix lookup compile for real cards, with and without a store."""

import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

from tests.backends.cuda.test_compile import SHARED_BYTES, compiling_ops


@pytest.mark.slow
@pytest.mark.skipif(find_spec("triton") is None, reason="Triton is not installed")
def test_the_kernels_compile():
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command, root = [sys.executable, "-m", "tests.backends.cuda.test_suffix_compile"], Path(__file__).parents[3]
    done = subprocess.run(command, cwd=root, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout.split() == ["_scan_places", "_vote"] * 2


if __name__ == "__main__":
    tokens, slots = torch.zeros(2, 4097, dtype=torch.int64), torch.zeros(2, dtype=torch.int64)
    for architecture, store in zip(SHARED_BYTES, (torch.zeros(64, dtype=torch.int32), None), strict=True):
        compiling_ops(architecture).suffix_lookup(tokens, slots, slots, 15, store)
