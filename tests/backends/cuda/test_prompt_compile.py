"""The kernels of prompts compile at published sizes, fit the card, and do not compile again for another shape."""

import os
import subprocess
import sys
from importlib.util import find_spec
from types import SimpleNamespace

import pytest
import torch

import hal

pytestmark = pytest.mark.slow

SHARED_BYTES = {90: 227 * 1024, 86: 99 * 1024}
RECURRENT = {"_ragged_conv", "_solve_chunks", "_walk_chunks", "_norm_heads"}
RECURRENT |= {"_project_steps", "_scan_chunks", "_carry_states"}
ROUTED = {"_count_pairs", "_place_pairs", "_crowded_product"}


@pytest.mark.skipif(find_spec("triton") is None, reason="Triton is not installed")
@pytest.mark.parametrize("architecture", SHARED_BYTES)
def test_kernels_compile_once(architecture):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    done = subprocess.run(
        [sys.executable, __file__, str(architecture)], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    warm_up, later = done.stdout.split("warm")
    assert set(warm_up.split()) >= RECURRENT | ROUTED
    assert later.split() == []


def compiling_ops(architecture):
    """Ops that launch nothing, and print a kernel's name whenever they compile it."""
    import triton
    from triton.backends.compiler import GPUTarget

    from hal_cuda.kernels.card import Card
    from hal_cuda.ops import CudaOps

    target, known = GPUTarget("cuda", architecture, 32), set()
    triton.runtime.driver.set_active(
        SimpleNamespace(get_current_device=lambda: 0, get_current_stream=lambda _: 0, get_current_target=lambda: target)
    )

    class Compiler(Card):
        def launch(self, kernel, grid, *args, **options):
            built = kernel.warmup(*args, grid=grid, CHAINED=self.chains, **options)
            assert built.metadata.shared <= self.shared_bytes, (built.name, built.metadata.shared, options)
            if built.hash not in known:
                known.add(built.hash)
                print(built.name)

    return CudaOps(Compiler(-1, 132, SHARED_BYTES[architecture], chains=architecture >= 90))


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def wide(*shape):
    return empty(*shape, dtype=torch.float32)


def prompt(ops, tokens, requests):
    """Layers of Qwen3.5-9B, Jamba Reasoning 3B and Qwen3-30B-A3B. The tables' alignment changes with `requests`."""
    slots = torch.empty(2 * requests, dtype=torch.int64)[requests:]
    spans = hal.Spans(torch.empty(2 * requests + 1, dtype=torch.int32)[requests:], tokens)
    norm = hal.Norm(empty(160), 1e-6)
    raw, gates = empty(tokens, 12352).tensor_split([8192], 1)
    qkv = ops.conv(raw, hal.Conv(empty(4, 8192)), empty(9, 3, 8192), slots, slots, spans=spans)
    ops.gated_delta(
        qkv, gates, hal.DeltaRule(wide(32), wide(32), norm), wide(9, 32, 128, 128), slots, slots, spans=spans
    )
    x, scan = empty(tokens, 5120), hal.StateSpace((norm,) * 3, empty(5120, 160), wide(5120), wide(5120, 16), wide(5120))
    ops.selective_scan(x, x, empty(tokens, 192), scan, wide(9, 5120, 16), slots, slots, spans=spans)
    x, experts = empty(tokens, 2048), hal.Experts(empty(128, 1536, 2048), empty(128, 2048, 768))
    ops.experts(x, experts, *ops.route(x, hal.Router(empty(128, 2048), 8, True)), x)


def main(architecture):
    ops = compiling_ops(architecture)
    for tokens in (513, 2049):
        prompt(ops, tokens, 3)
    print("warm")
    for tokens, requests in ((257, 1), (512, 16), (1000, 2), (2048, 256), (8191, 7), (8192, 1)):
        prompt(ops, tokens, requests)


if __name__ == "__main__":
    main(int(sys.argv[1]))
