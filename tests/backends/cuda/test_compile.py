"""The kernels compile for real cards and fit their shared memory. It takes a process with no interpreter."""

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


@pytest.mark.skipif(find_spec("triton") is None, reason="Triton is not installed")
@pytest.mark.parametrize("architecture", SHARED_BYTES)
def test_kernels_compile(architecture):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    done = subprocess.run(
        [sys.executable, __file__, str(architecture)], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    layer = {"_linear", "_attend", "_attend_latents", "_expert_product"}
    layer |= {"_divide", "_attend_latent_pieces", "_finish", "_gather", "_attend_dense"}
    rest = {"_merge", "_rms_norm", "_swiglu", "_rope_cache", "_latent_cache", "_score", "_choose", "_lookup"}
    rest |= {"_conv", "_selective_scan", "_gated_delta", "_logits", "_pick", "_group", "_combine"}
    rest |= {"_chunk_tops", "_top_columns", "_score_columns", "_drop_filtered", "_best_first", "_move_entries"}
    rest |= {"_one_wave", "_search_nucleus"}
    assert set(done.stdout.split()) >= (
        layer | rest | {"attend_pieces"} if architecture == 90 else layer | {"_attend_pieces"}
    )


def compiling_ops(architecture):
    """Ops that compile each kernel and print its name instead of launching it."""
    import triton
    from triton.backends.compiler import GPUTarget

    from hal_cuda.kernels.card import Card
    from hal_cuda.ops import CudaOps

    target = GPUTarget("cuda", architecture, 32)
    triton.runtime.driver.set_active(
        SimpleNamespace(get_current_device=lambda: 0, get_current_stream=lambda _: 0, get_current_target=lambda: target)
    )

    class Compiler(Card):
        def launch(self, kernel, grid, *args, **options):
            built = kernel.warmup(*args, grid=grid, CHAINED=self.chains, **options)
            assert built.metadata.shared <= self.shared_bytes, (built.name, built.metadata.shared, options)
            # Triton drops a loop whose result it wrongly takes for an alias; the interpreter cannot show that.
            assert built.name != "_choose" or built.asm["ttgir"].count("scf.while") == 2
            print(built.name)

    return CudaOps(Compiler(-1, 132, SHARED_BYTES[architecture], chains=architecture >= 90, hopper=architecture == 90))


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype)


def prompts(ops, cache, latents):
    """Ragged calls that are long enough for every kernel: eager, and as in a graph."""
    for tokens, host in ((1100, (0, 1100)), (200, (0, 200)), (200, None)):
        offsets = torch.tensor([0, tokens], dtype=torch.int32)
        table, slots, lengths = empty(1, 128, dtype=torch.int32), empty(tokens, dtype=torch.int64), offsets[1:]
        batch = hal.Batch(tokens, table, lengths, slots, lengths, spans=hal.Spans(offsets, tokens, host))
        for each in (ops, ops.exact()):
            each.attention(empty(tokens, 32, 128), cache, batch, 0.1)
        weight = empty(2, 128, 512)
        ops.expanded_attention(empty(tokens, 2, 192), empty(2, tokens, 64), weight, weight, latents, batch, 0.1)


def trees(ops, cache, latents, state):
    """A block of 16 is drafted, and a tree of 32 nodes is verified."""
    slots, paths = empty(1, dtype=torch.int64), empty(1, 15, dtype=torch.int64)
    batch = hal.Batch(33, empty(1, 64, dtype=torch.int32), empty(1, dtype=torch.int32), empty(33, dtype=torch.int64))
    tokens, logprobs = empty(1, 15, 16, dtype=torch.int64), empty(1, 15, 1, 16, dtype=torch.float32)
    ops.attention(empty(33, 32, 128), cache, batch, 0.1, bidirectional=True)
    ops.top_logits(ops.sampling_scores(empty(1, 15, 1, 151936), state, slots).flatten(0, 2), 16)
    for rows, count in ((6144, 17), (24576, 33)):
        ops.linear(empty(count, 256), ops.pack(hal.Linear(empty(rows, 256), norm=hal.Norm(empty(256), 1e-5))))
    drafts, tree = ops.best_first(tokens, logprobs, 32)
    ops.attention(empty(33, 32, 128), cache, batch, 0.1, tree=tree)
    ops.latent_attention(empty(16, 33, 512), empty(16, 33, 64), latents, batch, 0.1, tree=tree)
    ops.sample(empty(1, 33, 4096), state, slots, drafts, tree=tree[:, :, 1:])
    ops.move_entries([cache.keys, cache.values] * 36, paths, paths)


def model_features(ops, architecture):
    """The widest heads, which have the least shared memory to spare, and gpt-oss's attention and experts."""
    table, sinks = empty(1, 128, dtype=torch.int32), empty(16, dtype=torch.float32)
    for size, tokens in ((512, 4), (512, 200), (64, 200))[: 3 if architecture == 90 else 2]:
        offsets = torch.tensor([0, tokens], dtype=torch.int32)
        batch = hal.Batch(tokens, table, offsets[1:], None, spans=hal.Spans(offsets, tokens) if tokens > 4 else None)
        cache = ops.new_cache((4, 16, 2, size), torch.bfloat16, "cpu")
        ops.attention(empty(tokens, 16, size), cache, batch, 0.1, sinks=sinks, softcap=50.0)
    if architecture != 90:
        return
    biases = {"gate_up_bias": empty(4, 256), "down_bias": empty(4, 128)}
    clamped = hal.Activation("silu", slope=1.702, limit=7.0, shift=1.0)
    layer = hal.Experts(empty(4, 256, 128), empty(4, 128, 128), activation=clamped, **biases)
    ops.experts(empty(1, 128), layer, empty(1, 2, dtype=torch.int32), empty(1, 2, dtype=torch.float32))


def main(architecture):
    ops = compiling_ops(architecture)
    norm = hal.Norm(empty(2048), 1e-5)
    layer = ops.pack(hal.Linear(empty(2048, 2048), empty(2048), norm, gated=True))
    cache = ops.new_cache((4, 16, 8, 128), torch.bfloat16, "cpu")
    table, lengths = empty(1, 64, dtype=torch.int32), empty(1, dtype=torch.int32)
    for width in (16, 4):
        batch = hal.Batch(width, table, lengths, empty(width, dtype=torch.int64))
        ops.linear(empty(width, 2048), layer, empty(width, 1024))
        ops.attention(empty(width, 32, 128), cache, batch, 0.1)
    for tokens in (64, 128):
        ops.linear(empty(tokens, 256), hal.Linear(empty(12288, 256), gated=True))
        ops.linear(empty(tokens, 256), hal.Linear(empty(4096, 256)), empty(tokens, 4096))
    latents = empty(4, 16, 576)
    for heads in (128, 16):
        ops.latent_attention(empty(heads, 4, 512), empty(heads, 4, 64), latents, batch, 0.1)
    ops.exact().attention(empty(4, 32, 128), cache, batch, 0.1)
    prompts(ops, cache, latents)
    ops.exact().linear(empty(300, 2048), hal.Linear(layer.weight, gated=True))
    chosen, shares = empty(20, 2, dtype=torch.int32), empty(20, 2, dtype=torch.float32)
    ops.experts(empty(20, 2048), hal.Experts(empty(4, 1536, 2048), empty(4, 2048, 768)), chosen, shares)
    model_features(ops, architecture)
    if architecture != 90:  # The other kernels are the same on every card.
        return
    ops.swiglu(ops.rms_norm(empty(4, 2048), norm))
    ops.rope_cache(empty(4, 6144), empty(4, 128, dtype=torch.float32), cache, batch, (norm, norm))
    ops.latent_cache(empty(4, 128, 192), empty(4, 576), empty(4, 64, dtype=torch.float32), norm, latents, batch)
    slots, history = empty(1, dtype=torch.int64), empty(1, 3, dtype=torch.int64)
    tables = (empty(1, 4096, dtype=dtype) for dtype in (torch.int32, torch.int8, torch.float32))
    state = hal.SamplingState(*[slots] * 6, *[empty(1, dtype=torch.float32)] * 6, *tables)
    ops.sample(empty(1, 4, 4096), state, slots, history)
    trees(ops, cache, latents, state)
    ops.lookup(history, slots, slots, 3, 1, 3)
    x, wide = empty(4, 2048), empty(2048, 16, dtype=torch.float32)
    ops.route(x, hal.Router(empty(256, 2048), 8, True, wide, groups=8, kept_groups=4))
    ops.conv(x, hal.Conv(x), empty(1, 3, 2048), slots, slots)
    ops.selective_scan(x, x, x, hal.StateSpace((norm,) * 3, empty(2048, 160), *[wide] * 3), wide[None], slots, slots)
    memory = empty(1, 8, 128, 128, dtype=torch.float32)
    ops.gated_delta(x, x, hal.DeltaRule(wide, wide, norm), memory, slots, slots)


if __name__ == "__main__":
    main(int(sys.argv[1]))
