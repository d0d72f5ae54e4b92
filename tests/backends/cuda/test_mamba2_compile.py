"""Mamba-2's kernels compile at published sizes, fit the card, and do not compile again for another shape."""

import os
import subprocess
import sys
from importlib.util import find_spec

import pytest
import torch

import hal
from tests.backends.cuda.test_prompt_compile import compiling_ops, empty, wide

pytestmark = pytest.mark.slow


@pytest.mark.skipif(find_spec("triton") is None, reason="Triton is not installed")
def test_kernels_compile_once():
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.backends.cuda.test_mamba2_compile"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    warm_up, later = done.stdout.split("warm")
    assert set(warm_up.split()) == {"_mamba2_steps", "_chunk_decays", "_mamba2_chunks", "_norm_groups"}
    assert later.split() == []


def scan(ops, tokens, requests, ragged):
    """A layer of Nemotron 3 Nano. The tables' alignment changes with `requests`."""
    heads, channels, size = 64, 4096, 128
    slots = torch.empty(2 * requests, dtype=torch.int64)[requests:]
    spans = hal.Spans(torch.empty(2 * requests + 1, dtype=torch.int32)[requests:], tokens) if ragged else None
    columns = channels, channels + 16 * size, heads
    gate, _, steps = empty(tokens, sum(columns)).split(columns, 1)
    layer = hal.Mamba2(wide(heads), wide(heads), wide(heads), hal.Norm(empty(channels), 1e-5))
    xbc = empty(tokens, columns[1])
    ops.mamba2_scan(xbc, gate, steps, layer, wide(9, heads, 64, size), slots, slots, spans=spans)


def main():
    ops = compiling_ops(90)
    scan(ops, 4, 1, ragged=False)
    scan(ops, 513, 3, ragged=True)
    print("warm")
    for tokens, requests, ragged in ((1, 1, False), (48, 16, False), (2048, 256, True), (8191, 7, True)):
        scan(ops, tokens, requests, ragged)


if __name__ == "__main__":
    main()
