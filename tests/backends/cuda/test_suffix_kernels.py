"""What the small conformance cases leave out of suffix lookup: long texts, and compiling for real cards."""

import os
import subprocess
import sys
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

from hal.conformance import Status, suffix
from hal.conformance.case import Case
from tests.backends.cuda.test_compile import SHARED_BYTES, compiling_ops

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::DeprecationWarning")]


def test_a_program_scans_several_stretches_of_a_long_text(create):
    sizes = {"lengths": [12000, 8194, 30, 2], "capacity": 12000, "alphabet": 9, "count": 4, "store": 9000}
    result = Case("long", partial(suffix.suffix_lookup, **sizes)).run(create)
    assert result.status is Status.PASSED, result.trace or result.detail


@pytest.mark.skipif(find_spec("triton") is None, reason="Triton is not installed")
def test_the_kernels_compile():
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command, root = [sys.executable, "-m", "tests.backends.cuda.test_suffix_kernels"], Path(__file__).parents[3]
    done = subprocess.run(command, cwd=root, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout.split() == ["_scan_places", "_vote"] * 2


if __name__ == "__main__":
    tokens, slots = torch.zeros(2, 4097, dtype=torch.int64), torch.zeros(2, dtype=torch.int64)
    for architecture, store in zip(SHARED_BYTES, (torch.zeros(64, dtype=torch.int32), None), strict=True):
        compiling_ops(architecture).suffix_lookup(tokens, slots, slots, 15, store)
