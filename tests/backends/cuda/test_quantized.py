"""Each path of the quantized products, with thresholds lowered so that small calls reach it."""

from functools import partial

import pytest
import torch

from hal.conformance import CASES, Case, Status, fp8_cache, quantized, select
from hal.conformance.quantized import FORMATS

GPU = torch.cuda.is_available()
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::DeprecationWarning")]

DTYPES = [torch.float16, torch.bfloat16] if GPU else [torch.float16]
KIT = select(CASES, "quantized !float32 !float64")
if not GPU:  # Each variant takes g++ a second, so these are one of each way to read codes.
    LINEAR = "fp8-blocks/", "w8a8/", "int8-32/", "int5-32-offsets/", "mxfp4/", "w8a8-zero-and-nan/"
    WORDS = *(f"linear/quantized-{name}" for name in LINEAR), "_rows/ int6-16/", "_rows/ int4-rows/", "two-kinds"
    KIT = [case for words in WORDS for case in select(KIT, f"{words} /float16")]


def passes(case, create):
    result = case.run(create)
    if result.status is Status.UNSUPPORTED and "g++" in result.detail:
        pytest.skip(result.detail)
    assert result.status is Status.PASSED, result.trace or result.detail


@pytest.mark.parametrize("case", [case for case in KIT if case.dtype], ids=lambda case: case.name)
def test_the_kits_cases(case, create):
    passes(case, create)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", FORMATS if GPU else ["int4-16-offsets"])
def test_prompts_agree_with_few_tokens(create, monkeypatch, name, dtype):
    monkeypatch.setattr("hal_cuda.kernels.quantized.linear.SCRATCH_BYTES", 1)
    shape = {
        "tokens": (2, 17, 33, 41, 130, 1100) if GPU else (2, 130),
        "inputs": 384,
        "outputs": 96,
        "fused": "norm bias gate residual",
    }
    passes(Case("", partial(quantized.linear, weights=FORMATS[name], **shape), dtype), create)


@pytest.mark.parametrize("tile", [(8, 4, 1, 3, 64, True), (32, 2, 2, 1, 64), (16, 16, 2), (40, 2, 4, 1, 32, True)])
def test_each_shape_of_block(create, monkeypatch, tile):
    from hal_cuda.kernels.quantized import native

    monkeypatch.setattr(native, "choose_tile", lambda *_: native.Tile(*tile))
    shape = {"tokens": (9,), "inputs": 640, "outputs": 40, "fused": "bias gate residual"}
    passes(Case("", partial(quantized.linear, weights=FORMATS["int4-128"], **shape), DTYPES[-1]), create)


@pytest.mark.parametrize("outputs", [4096, 6144, 24576])
def test_warming_up_meets_every_tile(create, outputs):
    from hal_cuda.kernels.card import Card
    from hal_cuda.kernels.quantized import layout, native

    card = Card(-1, 132, 227 * 1024, chains=True)
    weight = layout.Layout("int4", torch.bfloat16, 4096, outputs, gated=False, groups=1, offsets=False, rounds=False)
    warmed = {native.choose_tile(card, weight, tokens) for tokens in (1, 9, 17, 33, 65)}
    assert {native.choose_tile(card, weight, tokens) for tokens in range(1, 129)} == warmed


@pytest.mark.parametrize("dtype", DTYPES)
def test_8_bit_inputs_with_a_scale_for_each_block(create, dtype):
    weights = quantized.Format("int8", 256, activations=True)
    passes(Case("", partial(quantized.linear, weights=weights, tokens=(3, 40), inputs=384, outputs=64), dtype), create)


@pytest.mark.parametrize("scratch", [3 * 2 * 64 * 128, 2**30], ids=["in-parts", "at-once"])
def test_a_prompts_experts_are_expanded(create, monkeypatch, scratch):
    monkeypatch.setattr("hal_cuda.kernels.quantized.experts.SCRATCH_BYTES", scratch)
    monkeypatch.setattr("hal_cuda.kernels.quantized.experts._MOST_UNEXPANDED", 4)
    shape = {"tokens": (2, 80), "hidden": 128, "inner": 32, "experts": 7}
    passes(Case("", partial(quantized.experts, weights=FORMATS["int4-32-offsets"], **shape), torch.float16), create)


@pytest.mark.parametrize("name", ["fp8", "int8-32", "int6-16", "int4-128", "nvfp4"])
def test_bfloat16_has_the_same_values(create, name):
    """These kernels alone, since Triton's interpreter has no bfloat16. FP8 inputs must be rounded as torch does."""
    from dataclasses import replace

    import hal
    from hal.conformance.rig import REFERENCE, widened
    from hal_cuda.ops import CudaOps

    def check(rig):
        rig.dtype, ops = torch.bfloat16, CudaOps(replace(rig.ops._card, fp8=True))
        codes, quantization = FORMATS[name].random(rig, 64, 256)
        norm, x = hal.Norm(rig.randn(256, mean=1, scale=0.2), 1e-5), rig.randn(11, 256, scale=3)
        layer = ops.pack(rig.put(hal.Linear(codes, norm=norm, quantization=quantization)))
        inputs = (x * norm.weight * 16).to(torch.float8_e4m3fn if name == "fp8" else x.dtype).double() / 16
        product = REFERENCE.linear(inputs, hal.Linear(quantization.expand(codes, torch.float64)))
        expected = product * (widened(x).square().mean(1, keepdim=True) + norm.eps).rsqrt()
        torch.testing.assert_close(rig.get(ops.linear(rig.put(x), layer)).double(), expected, rtol=2**-8, atol=2e-3)

    passes(Case("", check, torch.float16), create)


@pytest.mark.parametrize("name", FORMATS)
def test_the_promised_bytes_are_those_held(create, monkeypatch, name):
    import hal

    def check(rig):
        codes, quantization = FORMATS[name].random(rig, 70, 352)
        layer = rig.put(hal.Linear(codes, gated=True, quantization=quantization))
        whole = [each for each in rig.ops.pack(layer).matrix.tensors if each is not None]
        assert sum(each.nbytes for each in whole) == rig.ops.quantized_bytes(layer)
        monkeypatch.setattr("hal_cuda.kernels.quantized.layout._CODES_AT_ONCE", 16 * 352 * 4)
        in_parts = [each for each in rig.ops.pack(layer).matrix.tensors if each is not None]
        assert all(map(torch.equal, whole, in_parts))

    passes(Case("", check, torch.float16), create)


@pytest.mark.parametrize(("shape", "block_size", "width"), [((8, 2, 128), 16, 1), ((3, 1, 128), 32, 2)])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_many_requests_read_an_fp8_cache_through_registers(create, monkeypatch, shape, block_size, width, dtype):
    def check(rig):
        rig.dtype = dtype
        fp8_cache.attention(rig, shape, block_size, lambda _: [2, 16, 17, 203], width)

    monkeypatch.setattr("hal_cuda.kernels.fp8_attention._FEWEST_BLOCKS", 0)
    monkeypatch.delattr("hal_cuda.kernels.attention.attention")
    passes(Case("", check, torch.float16), create)


def test_a_weight_that_is_nan_spoils_its_output(create):
    import hal

    def check(rig):
        codes, quantization = FORMATS["fp8-weights-only"].random(rig, 64, 128)
        codes[5, 9] = -1
        layer = rig.ops.pack(rig.put(hal.Linear(codes, quantization=quantization)))
        assert rig.get(rig.ops.linear(rig.put(rig.randn(1, 128)), layer)).isnan().nonzero().tolist() == [[0, 5]]

    passes(Case("", check, torch.float16), create)
