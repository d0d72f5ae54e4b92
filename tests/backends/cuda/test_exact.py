"""Exact mode: a token's bits depend on neither its neighbours nor the pass that it is in."""

import pytest
import torch

import hal
from specdec import SamplingParams
from tests.support.models import make_model, make_similar, random_prompts

GPU = torch.cuda.is_available()
DTYPE = torch.bfloat16 if GPU else torch.float16
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::DeprecationWarning")]
needs_gpu = pytest.mark.skipif(not GPU, reason="only a real card rounds as a real card does")


@pytest.fixture
def backend(create):
    made = create()
    made.ops = made.ops.exact()
    return made


def same(actual, expected):
    """The interpreter multiplies with NumPy, whose order of summing is its own, so there it allows a rounding."""
    return torch.equal(actual, expected) if GPU else torch.allclose(actual, expected, atol=1e-4, rtol=2e-3)


def randn(backend, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(backend.device, DTYPE)


@pytest.mark.parametrize(("rows", "inputs"), [(6144, 4096), (28672, 4096), (4096, 14336)] if GPU else [(150, 200)])
def test_a_product_is_right_and_the_same_for_any_number_of_tokens(backend, rows, inputs):
    norm = hal.Norm(1 + randn(backend, inputs) / 8, 1e-5)
    layer = hal.Linear(randn(backend, rows, inputs) / inputs**0.5, randn(backend, rows), norm, gated=rows > inputs)
    x, residual = randn(backend, 300, inputs), randn(backend, 300, rows // 2 if layer.gated else rows)
    whole = backend.ops.linear(x, backend.ops.pack(layer), residual)
    torch.testing.assert_close(whole, hal.Ops().linear(x, layer, residual), atol=0.15, rtol=0.05)
    for count in (1, 4, 16, 17, 40, 128, 129):
        assert same(backend.ops.linear(x[-count:], layer, residual[-count:]), whole[-count:]), count


@pytest.mark.parametrize("window", [None, 100])
def test_attention_is_right_and_the_same_in_prefill_decode_and_verify(backend, window):
    heads, kv_heads, size, length = (32, 8, 128, 1500) if GPU else (2, 1, 16, 560)
    blocks = list(range(1, 2 + length // 16))
    cache = hal.KVCache(randn(backend, len(blocks) + 1, 16, kv_heads, size), randn(backend, 200, 16, kv_heads, size))
    queries = randn(backend, length, heads, size)

    def attend(ends, width, ops=backend.ops):
        table = torch.tensor([blocks] * len(ends), dtype=torch.int32, device=backend.device)
        batch = hal.Batch(width, table, table.new_tensor(ends), None)
        return ops.attention(torch.cat([queries[end - width : end] for end in ends]), cache, batch, size**-0.5, window)

    whole = attend([length], length)
    torch.testing.assert_close(whole, attend([length], length, hal.Ops()), atol=0.03, rtol=0.02)
    for ends, width in (([1], 1), ([65, 513, length], 1), ([66, 514], 4), ([200], 77)):
        assert same(attend(ends, width), torch.cat([whole[end - width : end] for end in ends])), (ends, width)


@needs_gpu
@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_tokens_and_logprobs_are_the_same_whatever_the_drafter_k_and_neighbours(make_llm, tmp_path, family):
    sizes = {"hidden_size": 1024, "intermediate_size": 2816, "num_attention_heads": 8, "head_dim": 128}
    if family == "qwen3_moe":
        sizes |= {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 256}
    target = make_model(
        tmp_path / "a", family, **sizes, vocab_size=8192, max_position_embeddings=1024, initializer_range=0.03
    )
    draft = make_similar(target, tmp_path / "b", noise=0.002)
    prompts = random_prompts([700, 5, 130, 64, 33, 9, 250, 17], vocabulary=8192)
    params = [SamplingParams(seed=at, temperature=at % 2, max_tokens=96, logprobs=0) for at in range(8)]

    def run(exact, alone=False, **options):
        llm = make_llm(target, backend="cuda", dtype="bfloat16", exact=exact, **options)
        batches = zip(prompts, params, strict=True) if alone else [(prompts, params)]
        samples = [output.outputs[0] for batch in batches for output in llm.generate(*batch)]
        return [(sample.token_ids, sample.cumulative_logprob) for sample in samples]

    expected = run(True, alone=True)
    assert run(True, speculative_config={"method": "ngram", "num_speculative_tokens": 2}) == expected
    assert run(True, speculative_config={"model": draft}, max_num_batched_tokens=100, num_blocks=64) == expected
    drafted = {"speculative_config": {"model": draft, "num_speculative_tokens": 5}}
    assert run(True, **drafted, graph_config={"mode": "full"}) == expected
    assert run(False, **drafted) != run(False, alone=True)


def test_the_workspace_holds_the_splits_of_the_largest_pass(create):
    sizes = {"block_size": 16, "draft_tokens": 0, "max_model_len": 8192, "max_num_seqs": 1, "graph_sizes": 0}
    shapes = {"attention_shapes": ((32, 8, 128),), "graphs_per_size": 0, "attention_calls_per_size": 0}
    work = hal.Workload(dtype=DTYPE, **sizes, **shapes, max_num_batched_tokens=8192, exact=True)
    assert 2**30 < create().ops.workspace_bytes(work) < 1.1 * 2**30
