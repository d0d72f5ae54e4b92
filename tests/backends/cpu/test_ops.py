"""The CPU kernels' own edges: tiles, tasks, threads and bounds. The reference in float64 is the oracle."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import psutil
import pytest
import torch

from hal import Batch, HalError, KVCache, Linear, Norm, Ops, SamplingState
from hal_cpu.kernels import jobs
from hal_cpu.ops import CpuOps

OPS, REFERENCE, CPU = CpuOps(), Ops(), torch.device("cpu")
dtypes = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
pytestmark = pytest.mark.usefixtures("seeded_on_two_threads")


def assert_rounded_once(actual, exact):
    torch.testing.assert_close(actual.double(), exact, rtol=torch.finfo(actual.dtype).eps / 2 + 1e-5, atol=2e-5)


def random_layer(outputs, inputs, dtype, fused):
    """A packed layer, and the same in float64."""
    weight = (torch.randn(outputs * (1 + fused), inputs) / inputs**0.5).to(dtype)
    if not fused:
        return OPS.pack(Linear(weight)), Linear(weight.double())
    bias, scale = torch.randn(2 * outputs).to(dtype), torch.randn(inputs).to(dtype)
    exact = Linear(weight.double(), bias.double(), Norm(scale.double(), 1e-3), gated=True)
    return OPS.pack(Linear(weight, bias, Norm(scale, 1e-3), gated=True)), exact


def random_pass(lengths, width, block_size, kv_heads, size, dtype):
    """A cache that is NaN outside the requests' own tokens, and their batch. The last request ends the cache."""
    needed = [-(-length // block_size) for length in lengths]
    cache = OPS.new_cache((1 + sum(needed), block_size, kv_heads, size), dtype, CPU)
    ids = torch.cat([torch.randperm(sum(needed) - 1) + 1, torch.tensor([sum(needed)])])
    table, slots = torch.zeros(len(lengths), max(needed) + 2, dtype=torch.int32), []
    cache.keys.fill_(torch.nan)
    cache.values.fill_(torch.nan)
    for request, (length, own) in enumerate(zip(lengths, ids.split(needed), strict=True)):
        table[request, : len(own)] = own
        at = torch.arange(length)
        for pages in (cache.keys, cache.values):
            pages[own[at // block_size], at % block_size] = torch.randn(length, kv_heads, size).to(dtype)
        slots.append((own[at // block_size] * block_size + at % block_size)[-width:])
    return cache, Batch(width, table, torch.tensor(lengths, dtype=torch.int32), torch.cat(slots))


def in_float64(cache):
    return KVCache(cache.keys.double(), cache.values.double())


def random_state(slots, size):
    def pick(*choices):
        return torch.tensor(choices)[torch.randint(len(choices), (slots,))]

    return SamplingState(
        lengths=pick(9, 10, 500),
        prompt_lengths=pick(8, 9),
        min_tokens=pick(0, 3),
        seed_low=torch.randint(2**32, (slots,)),
        seed_high=torch.randint(2**32, (slots,)),
        top_k=pick(0, 0, 1, 5, 50, size + 1),
        temperature=pick(0.0, 0.01, 0.7, 1.0, 5.0),
        top_p=pick(1.0, 1.0, 0.95, 0.4, 1e-6),
        min_p=pick(0.0, 0.0, 0.05, 1.0),
        repetition_penalty=pick(1.0, 1.3),
        frequency_penalty=pick(0.0, 0.5, -2.0),
        presence_penalty=pick(0.0, 0.4),
        counts=torch.randint(3, (slots, size), dtype=torch.int32),
        flags=torch.randint(4, (slots, size), dtype=torch.int8),
        bias=torch.randint(-1, 2, (slots, size)).float(),
    )


@dtypes
@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize(("outputs", "inputs"), [(1, 1), (17, 3), (64, 130), (2101, 37)])
def test_linear_across_tile_panel_and_task_edges(dtype, fused, outputs, inputs):
    layer, exact = random_layer(outputs, inputs, dtype, fused)
    for rows in (0, 1, 2, 3, 4, 5, 6, 7, 13, 97):
        x, residual = torch.randn(rows, inputs).to(dtype), torch.randn(rows, outputs).to(dtype)
        assert_rounded_once(OPS.linear(x, layer, residual), REFERENCE.linear(x.double(), exact, residual.double()))


@dtypes
def test_a_row_of_linear_does_not_depend_on_its_neighbours(dtype):
    layer, x = random_layer(203, 150, dtype, fused=True)[0], torch.randn(101, 150).to(dtype)
    for rows in (1, 4, 20):
        assert torch.equal(torch.cat([OPS.linear(some, layer) for some in x.split(rows)]), OPS.linear(x, layer))


@dtypes
def test_the_gate_and_the_rounding_hold_at_the_extremes(dtype):
    gates = torch.tensor([-6e4, -200, -88, -20, -1e-3, 0, 20, 88, 200, 6e4, torch.inf, torch.nan])[:, None].to(dtype)
    layer = Linear(torch.ones(2, 1, dtype=dtype), gated=True)
    expected = REFERENCE.swiglu(gates.double().expand(-1, 2)).to(dtype)
    torch.testing.assert_close(OPS.linear(gates, OPS.pack(layer)), expected, equal_nan=True)


@dtypes
@pytest.mark.parametrize(("block_size", "size"), [(1, 2), (5, 24), (16, 64), (48, 80)])
@pytest.mark.parametrize("window", [None, 1, 21])
def test_attention_across_page_and_task_edges(dtype, block_size, size, window):
    for width, group, lengths in [(1, 3, [1, 17, 96]), (4, 1, [4, 50]), (37, 3, [37, 240]), (2, 50, [33])]:
        cache, batch = random_pass(lengths, width, block_size, 2, size, dtype)
        queries = torch.randn(len(lengths) * width, 2 * group, size).to(dtype)
        exact = REFERENCE.attention(queries.double(), in_float64(cache), batch, 0.2, window)
        assert_rounded_once(OPS.attention(queries, cache, batch, 0.2, window), exact)


@pytest.mark.parametrize("window", [None, 40])
def test_a_token_attends_alike_in_decode_and_in_prefill(window):
    cache, batch = random_pass([90], 30, 16, 2, 32, torch.float32)
    queries = torch.randn(30, 6, 32)
    steps = [replace(batch, width=1, lengths=batch.lengths - back) for back in reversed(range(30))]
    decoded = [OPS.attention(query[None], cache, step, 0.2, window) for query, step in zip(queries, steps, strict=True)]
    assert torch.equal(torch.cat(decoded), OPS.attention(queries, cache, batch, 0.2, window))


@dtypes
@pytest.mark.parametrize(("turned", "normed"), [(24, False), (10, True)])
def test_rope_cache_writes_its_slots_and_no_others(dtype, turned, normed):
    cache, batch = random_pass([60, 73], 60, 5, 2, 24, dtype)
    exact_cache, qkv, rotary = in_float64(cache), torch.randn(120, 10 * 24).to(dtype), torch.randn(120, turned)
    norms = [Norm(torch.randn(24).to(dtype), eps) for eps in (1e-2, 1e-1)] if normed else None
    exact = REFERENCE.rope_cache(qkv.double(), rotary, exact_cache, batch, norms)
    assert_rounded_once(OPS.rope_cache(qkv, rotary, cache, batch, norms), exact)
    assert_rounded_once(cache.keys.nan_to_num(9), exact_cache.keys.nan_to_num(9))
    assert torch.equal(cache.values.nan_to_num(9).double(), exact_cache.values.nan_to_num(9))


@pytest.mark.parametrize("copy", [torch.Tensor.contiguous, torch.Tensor.clone])
def test_a_cache_in_another_layout_or_with_no_slack_gets_the_reference(copy):
    cache, batch = random_pass([10], 2, 5, 2, 8, torch.float32)
    arguments = torch.randn(2, 4, 8), KVCache(copy(cache.keys), copy(cache.values)), batch, 0.3
    assert torch.equal(OPS.attention(*arguments), REFERENCE.attention(*arguments))


def test_a_new_cache_is_zero_and_takes_no_memory():
    before = psutil.Process().memory_info().rss
    cache = OPS.new_cache((2**13, 16, 8, 128), torch.bfloat16, CPU)
    assert not cache.keys[-1].any() and not cache.values[0].any()
    assert psutil.Process().memory_info().rss - before < cache.keys.nbytes // 8


@dtypes
@pytest.mark.parametrize(("size", "columns"), [(7, None), (1003, None), (1003, 300)])
def test_sample_gives_the_reference_tokens(dtype, size, columns):
    state, slots = random_state(200, size), torch.randperm(200)
    vocabulary = torch.randperm(size)[:columns] if columns else None
    logits, pending = torch.randn(200, 3, columns or size) * 3, torch.randint(-1, size + 1, (200, 4))
    logits[::2] = logits[::2].round()  # ties
    logits[::3, :, ::2] = -torch.inf
    arguments = logits.to(dtype), state, slots, pending, vocabulary
    assert torch.equal(OPS.sample(*arguments), REFERENCE.sample(*arguments))


@pytest.mark.parametrize("value", [torch.nan, -torch.nan, torch.inf, -torch.inf])
def test_sample_stays_in_range_for_logits_that_are_not_finite(value):
    logits = torch.randn(100, 2, 50)
    logits[:, 0], logits[:, 1, ::7] = value, value
    tokens = OPS.sample(logits, random_state(100, 50), torch.arange(100), torch.zeros(100, 1, dtype=torch.int64))
    assert tokens.min() >= 0 and tokens.max() < 50


@pytest.mark.parametrize(("shortest", "longest"), [(1, 1), (2, 4), (5, 50)])
def test_lookup_gives_the_reference_drafts(shortest, longest):
    arguments = torch.randint(3, (40, 40)), torch.arange(1, 41), torch.randperm(40), 5, shortest, longest
    torch.testing.assert_close(OPS.lookup(*arguments), REFERENCE.lookup(*arguments))


@pytest.mark.parametrize("wrong", [-1, 10**6])
def test_an_index_out_of_range_is_an_error(wrong):
    cache, batch = random_pass([9], 1, 4, 1, 8, torch.float32)
    queries, index, zero = torch.randn(1, 2, 8), torch.tensor([wrong]), torch.tensor([0])
    sampling, tokens = (torch.randn(1, 1, 1), random_state(1, 5)), torch.zeros(1, 6, dtype=torch.int64)
    table = batch.block_table.index_fill(1, torch.tensor([2]), wrong)
    calls = [
        lambda: OPS.rope_cache(torch.randn(1, 32), torch.randn(1, 8), cache, replace(batch, cache_slots=index)),
        lambda: OPS.attention(queries, cache, replace(batch, block_table=table), 1.0),
        lambda: OPS.attention(queries, cache, replace(batch, lengths=index.int()), 1.0),
        lambda: OPS.sample(*sampling, index, tokens),
        lambda: OPS.sample(*sampling, zero, tokens, index),
        lambda: OPS.lookup(tokens, zero + 1, index, 2, 1, 2),
        lambda: OPS.lookup(tokens, index, zero, 2, 1, 2),
    ]
    for call in calls:
        with pytest.raises(HalError, match=str(wrong)):
            call()


def test_a_shape_that_does_not_fit_is_an_error():
    layer = random_layer(4, 8, torch.float32, fused=False)[0]
    cache, batch = random_pass([9], 1, 4, 2, 8, torch.float32)
    pending = torch.zeros(1, 1, dtype=torch.int64)
    calls = [
        lambda: OPS.linear(torch.randn(2, 7), layer),
        lambda: OPS.linear(torch.randn(2, 8), layer, torch.randn(1, 4)),
        lambda: OPS.rms_norm(torch.randn(2, 8), Norm(torch.ones(7), 1e-5)),
        lambda: OPS.rope_cache(torch.randn(1, 32), torch.randn(1, 8), cache, batch),
        lambda: OPS.rope_cache(torch.randn(1, 48), torch.randn(1, 10), cache, batch),
        lambda: OPS.attention(torch.randn(1, 3, 8), cache, batch, 1.0),
        lambda: OPS.sample(torch.randn(1, 3, 5), random_state(1, 5), pending[0], pending),
    ]
    for call in calls:
        with pytest.raises(HalError, match="shape"):
            call()


def test_a_strided_input_of_another_dtype_is_converted():
    layer, x = random_layer(5, 8, torch.float32, fused=True)[0], torch.randn(8, 3).bfloat16().T
    assert torch.equal(OPS.linear(x, layer), OPS.linear(x.float().contiguous(), layer))


@pytest.mark.parametrize("openmp", [True, False])
def test_calls_from_several_threads_at_once(openmp, monkeypatch):
    layer, inputs = random_layer(300, 200, torch.bfloat16, fused=True)[0], torch.randn(24, 5, 200).bfloat16()
    expected = torch.stack([OPS.linear(x, layer) for x in inputs])
    if not openmp:
        monkeypatch.setattr(jobs, "_fork", lambda: jobs._fork_in_python)
    with ThreadPoolExecutor(3) as pool:
        assert torch.equal(torch.stack(list(pool.map(lambda x: OPS.linear(x, layer), inputs))), expected)


@pytest.mark.slow
def test_the_product_needs_no_particular_instruction_set(tmp_path):
    script = """if True:
        import torch, hal, hal_cpu.ops
        ops = hal_cpu.ops.CpuOps()
        for dtype in (torch.bfloat16, torch.float16):
            x, weight = torch.randint(3, (2, 19, 19)).to(dtype)
            assert torch.equal(ops.linear(x, ops.pack(hal.Linear(weight))), x @ weight.T)
    """
    generic = {"NUMBA_CPU_NAME": "generic", "NUMBA_CACHE_DIR": str(tmp_path)}
    subprocess.run([sys.executable, "-c", script], env=os.environ | generic, check=True)
