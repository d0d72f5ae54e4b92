"""The quantized kernels' own edges. The conformance cases hold them to the reference; these ask for more."""

import os
import subprocess
import sys
from dataclasses import replace

import pytest
import torch

import hal
from hal import Experts, HalError, Linear, Norm, Quantization
from hal.conformance.rig import mapped
from hal.ops.quantized import select
from hal_cpu.kernels import jobs
from hal_cpu.kernels.scalars import FEATURES
from hal_cpu.ops import CpuOps

OPS = CpuOps()
AVX2 = "+sse2,+avx2,+fma,+f16c"
# One for each way of multiplying, and of unpacking. A group of 1,000 is a whole row.
SCHEMES = [
    ("int4", 32, True),
    ("int5", 96, False),
    ("int6", 16, False),
    ("int8", 1000, False),
    ("e2m1", 48, False),
    ("e4m3", 128, False),
]
schemes = pytest.mark.parametrize("scheme", SCHEMES, ids=lambda scheme: scheme[0])
pytestmark = pytest.mark.usefixtures("seeded_on_two_threads")


def every_code(kind):
    bits = Quantization.BITS[kind]
    codes = (torch.arange(2**bits) - (0 if kind == "e2m1" else 2 ** (bits - 1))).to(torch.int8)
    return codes[codes & 127 != 127] if kind == "e4m3" else codes


def random_layer(scheme, *shape, dtype=torch.bfloat16):
    """Its scales and offsets lose nothing in float16."""
    (kind, group, offsets), known = scheme, every_code(scheme[0])
    group = min(group, shape[-1])
    scales, shifts = (torch.randn(2, *shape[:-1], -(-shape[-1] // group)) / 256).bfloat16().float()
    quantization = Quantization(kind=kind, group=group, scales=scales, offsets=shifts if offsets else None, dtype=dtype)
    return Linear(known[torch.randint(len(known), shape)], quantization=quantization)


def fused_layer(scheme, outputs, inputs, dtype=torch.bfloat16):
    bias, norm = torch.randn(2 * outputs).to(dtype), Norm(torch.randn(inputs).to(dtype), 1e-5)
    return replace(random_layer(scheme, 2 * outputs, inputs, dtype=dtype), bias=bias, norm=norm, gated=True)


def experts_of(first, second):
    quantizations = {"gate_up_quantization": first.quantization, "down_quantization": second.quantization}
    return Experts(first.weight, second.weight, **quantizations)


def whole_numbers(rows, inputs):
    """Inputs that int8 holds exactly, with a scale that differs from block to block."""
    x = torch.randint(-127, 128, (rows, inputs))
    x[:, ::32] = 127
    return (x * 2.0 ** torch.randint(-8, -4, (rows, inputs // 32 + 1)).repeat_interleave(32, 1)[:, :inputs]).bfloat16()


def assert_rounded_once(layer, x):
    weight = layer.quantization.expand(layer.weight, torch.float64)
    exact, sizes = x.double() @ weight.T, x.double().abs() @ weight.abs().T
    error = (OPS.linear(x, OPS.pack(layer)) - exact).abs()
    assert (error <= exact.abs() * torch.finfo(x.dtype).eps / 2 + sizes * 1e-5).all()


@schemes
@pytest.mark.parametrize(("outputs", "inputs"), [(1, 7), (17, 33), (64, 208), (2101, 130)])
def test_the_product_across_block_panel_and_task_edges(scheme, outputs, inputs):
    layer = random_layer(scheme, outputs, inputs)
    for rows in (0, 1, 2, 3, 4, 5, 6, 7, 97):
        assert_rounded_once(layer, whole_numbers(rows, inputs))


@schemes
def test_no_sum_saturates_at_the_extreme_codes_and_inputs(scheme):
    """Each row is one code throughout, and meets inputs that are all 127 or all -127."""
    codes = every_code(scheme[0])[:, None].expand(-1, 192).contiguous()
    x = torch.tensor([[127], [-127]]).expand(-1, 192).bfloat16()
    assert_rounded_once(replace(random_layer(scheme, *codes.shape), weight=codes), x)


@pytest.mark.parametrize(
    ("scheme", "dtype"), [*((scheme, torch.bfloat16) for scheme in SCHEMES), (SCHEMES[0], torch.float32)], ids=str
)
def test_a_token_has_the_same_bits_among_any_number_of_others(scheme, dtype):
    layer = OPS.pack(fused_layer(scheme, 203, 150, dtype))
    x, residual = torch.randn(101, 150).to(dtype), torch.randn(101, 203).to(dtype)
    for rows in (1, 2, 3, 4, 5, 6, 20):
        parts = [OPS.linear(some, layer, onto) for some, onto in zip(x.split(rows), residual.split(rows), strict=True)]
        assert torch.equal(torch.cat(parts), OPS.linear(x, layer, residual))


@pytest.mark.parametrize("size", [2.0**-100, 2.0**100])
def test_inputs_may_be_of_any_size(size):
    assert_rounded_once(random_layer(SCHEMES[0], 20, 64), whole_numbers(2, 64) * size)


@schemes
@pytest.mark.parametrize("value", [torch.nan, -torch.nan, torch.inf])
def test_an_input_that_is_not_finite_spoils_all_its_tokens_outputs_and_no_others(scheme, value):
    x = torch.randn(3, 100).bfloat16()
    x[1, 99] = value
    finite = OPS.linear(x, OPS.pack(random_layer(scheme, 20, 100))).isfinite()
    assert finite[::2].all() and not finite[1].any()


def test_a_nan_among_the_codes_or_scales_spoils_its_own_output():
    layer = random_layer(SCHEMES[-1], 20, 200)
    layer.weight[3, 150], layer.weight[4, 0], layer.quantization.scales[17, 1] = 127, -1, torch.nan
    (y,) = OPS.linear(torch.randn(1, 200).bfloat16(), OPS.pack(layer))
    assert y.isnan().nonzero().flatten().tolist() == [3, 4, 17]


@schemes
def test_rows_come_back_as_they_were_packed(scheme):
    layer, index = random_layer(scheme, 70, 203), torch.randperm(70)
    assert torch.equal(OPS.quantized_rows(index, OPS.pack(layer)), layer.quantization.expand(layer.weight)[index])


@pytest.mark.parametrize(
    ("scheme", "bits"), [(("int4", 32, True), 5), (("int4", 128, False), 4.125), (SCHEMES[2], 7), (SCHEMES[3], 8)]
)
def test_weights_take_their_own_width_and_what_was_foretold(scheme, bits):
    layer = random_layer(scheme, 512, 896)
    coded = OPS.pack(layer).coded
    held = sum(part.untyped_storage().nbytes() for part in (coded.codes, coded.scales, coded.factors))
    assert held == OPS.quantized_bytes(mapped(lambda x: x.to("meta"), layer))
    assert 8 * held / layer.weight.numel() == pytest.approx(bits, abs=0.06)


@pytest.mark.parametrize(("group", "dtype"), [(24, torch.bfloat16), (8, torch.float32), (32, torch.float64)], ids=str)
def test_what_has_no_kernel_is_left_to_be_expanded(group, dtype):
    layer = random_layer(("int4", group, False), 4, 96, dtype=dtype)
    assert OPS.quantized_bytes(layer) is None
    with pytest.raises(HalError, match=f"groups of {group} in a {dtype}"):
        OPS.pack(layer)


def test_experts_are_expanded_if_either_weight_must_be():
    first, second = random_layer(SCHEMES[0], 2, 96, 64), random_layer(("int4", 24, False), 2, 64, 48)
    assert OPS.quantized_bytes(experts_of(first, second)) is None


def test_an_expert_gives_what_its_own_two_layers_do():
    """One expert has more tokens than a task takes, and one has none."""
    first, second = random_layer(SCHEMES[0], 4, 2 * 50, 70), random_layer(SCHEMES[2], 4, 70, 50)
    x, chosen = torch.randn(130, 70).bfloat16(), torch.tensor([3] * 120 + [0] * 9 + [2])[torch.randperm(130)]
    actual = OPS.experts(x, OPS.pack_experts(experts_of(first, second)), chosen[:, None].int(), torch.ones(130, 1))
    for expert in (0, 2, 3):
        y = x[chosen == expert]
        for each in (first, second):
            own = Linear(each.weight[expert], gated=each is first, quantization=select(each.quantization, expert))
            y = OPS.linear(y, OPS.pack(own))
        assert torch.equal(actual[chosen == expert], y)


def test_a_shape_that_does_not_fit_is_an_error():
    layer, x = random_layer(SCHEMES[0], 6, 64), torch.randn(2, 64).bfloat16()
    packed, quantization = OPS.pack(layer), layer.quantization
    calls = [
        lambda: OPS.pack(replace(layer, weight=layer.weight[:5])),
        lambda: OPS.pack(replace(layer, quantization=replace(quantization, group=16))),
        lambda: OPS.pack(replace(layer, quantization=replace(quantization, offsets=quantization.offsets[:, :1]))),
        lambda: OPS.pack(replace(layer, bias=torch.zeros(5))),
        lambda: OPS.pack(replace(random_layer(SCHEMES[0], 5, 64), gated=True)),
        lambda: OPS.pack_experts(experts_of(random_layer(SCHEMES[0], 2, 8, 4), random_layer(SCHEMES[0], 3, 4, 4))),
        lambda: OPS.linear(x[:, :63], packed),
        lambda: OPS.linear(x, packed, torch.zeros(1, 6)),
        lambda: OPS.linear(x, OPS.pack(replace(layer, norm=Norm(torch.ones(63), 1e-5)))),
        lambda: OPS.quantized_rows(torch.tensor([[0]]), packed),
        lambda: OPS.quantized_rows(torch.tensor([0]), OPS.pack(replace(layer, gated=True))),
    ]
    for call in calls:
        with pytest.raises(HalError, match="shape"):
            call()


@pytest.mark.parametrize("wrong", [-1, 6, 10**6])
def test_a_row_out_of_range_is_an_error(wrong):
    with pytest.raises(HalError, match=f"from 0 to 5.*{wrong}"):
        OPS.quantized_rows(torch.tensor([0, wrong]), OPS.pack(random_layer(SCHEMES[0], 6, 64)))


def test_a_lookup_and_layers_of_unlike_schemes_replay_as_one_call(monkeypatch):
    backend, index, calls, run = hal.load_backend("cpu"), torch.zeros(3, dtype=torch.int64), [], jobs.run
    ops, (table, narrow, wide) = backend.ops, (OPS.pack(random_layer(each, 64, 64)) for each in SCHEMES[:3])
    last = ops.pack(fused_layer(SCHEMES[0], 9, 128))

    def fn():
        x = ops.quantized_rows(index, table)
        return ops.linear(torch.cat([ops.linear(x, narrow), ops.linear(x, wide, x)], 1), last)

    graph = backend.capture(fn)
    index.random_(64)
    expected = fn()
    monkeypatch.setattr(jobs, "run", lambda *arguments: calls.append(arguments) or run(*arguments))
    assert torch.equal(graph.replay(), expected)
    assert len(calls) == 1


def other_chips():
    """With no vector features, and at the other width: AVX2, or AVX-512's layout with its vectors split by LLVM."""
    yield pytest.param({"NUMBA_CPU_NAME": "generic"}, "", id="portable")
    if "+avx512f" in FEATURES:
        yield pytest.param({"NUMBA_CPU_NAME": "x86-64", "NUMBA_CPU_FEATURES": AVX2}, "", id="AVX2")
    else:
        yield pytest.param({}, "import hal_cpu.kernels.scalars as s; s.FEATURES += ['+avx512f']", id="wide panels")


@pytest.mark.slow
@pytest.mark.parametrize(("environment", "prelude"), list(other_chips()))
def test_the_kernels_need_no_particular_instruction_set(tmp_path, environment, prelude):
    chosen = [__file__, "-q", "-p", "no:cacheprovider", "-k", "edges or saturates or a_nan or come_back"]
    script = f"{prelude}\nimport pytest\nraise SystemExit(pytest.main({chosen!r}))"
    environment = os.environ | environment | {"NUMBA_CACHE_DIR": str(tmp_path)}
    subprocess.run([sys.executable, "-c", script], env=environment, check=True)


@pytest.mark.slow
@pytest.mark.skipif("+sse2" not in FEATURES, reason="LLVM compiles only for this machine's architecture")
@pytest.mark.parametrize(
    ("features", "wanted"),
    [
        ("+avx512bw", {"int4": "vpmaddubsw.*zmm", "int8": "vpmaddwd.*zmm", "e2m1": "vpshufb.*zmm"}),
        ("+avx512bw,+avx512vnni", {"int8": "vpdpbusd.*zmm"}),
        ("+avxvnni", {"int4": "vpdpbusd.*ymm"}),
    ],
    ids=["AVX-512", "AVX-512 VNNI", "AVX-VNNI"],
)
def test_other_chips_get_their_own_instructions(tmp_path, features, wanted):
    """Compiled, and not run."""
    script = f"""if True:
        import re
        from hal_cpu.kernels.quantized.tile import Scheme, tile_for
        for kind, pattern in {wanted!r}.items():
            assert re.search(pattern, tile_for(Scheme(kind, 1, False, True))._library.get_asm_str()), kind
    """
    features = f"{AVX2},{features}" + ",+avx512f" * ("512" in features)
    chip = {"NUMBA_CPU_NAME": "x86-64", "NUMBA_CPU_FEATURES": features, "NUMBA_CACHE_DIR": str(tmp_path)}
    subprocess.run([sys.executable, "-c", script], env=os.environ | chip, check=True)
