"""W8A8 at the level of ops: what the backend keeps, what its trials find, and the emulator's own kernels."""

import logging

import pytest
import torch

import hal
from hal.conformance.rig import mapped
from tests.support.npu import DeviceError, kernels


def weight(*shape, dtype=torch.float16, device="meta", **changes):
    generator = torch.Generator().manual_seed(0)
    codes = torch.empty(shape, dtype=torch.int8, device=device).random_(-128, 128, generator=generator)
    scales = torch.full((*shape[:-1], 1), 0.01 / shape[-1] ** 0.5, device=device)
    fields = {"kind": "int8", "group": shape[-1], "scales": scales, "dtype": dtype, "activations": True}
    return codes, hal.Quantization(**fields | changes)


def linear(outputs=64, inputs=128, **options):
    codes, quantization = weight(outputs, inputs, **options)
    return hal.Linear(codes, quantization=quantization)


def experts(count=4, hidden=128, inner=32, down=(), **options):
    first, second = weight(count, 2 * inner, hidden, **options), weight(count, hidden, inner, **options | dict(down))
    return hal.Experts(first[0], second[0], gate_up_quantization=first[1], down_quantization=second[1])


def uploaded(layer):
    return mapped(lambda x: x.to("npu"), layer)


@pytest.mark.parametrize(
    "layer",
    [
        linear(kind="int4", activations=False),
        linear(kind="e4m3"),
        linear(activations=False),
        linear(group=64, scales=torch.empty(64, 2, device="meta")),
        linear(offsets=torch.empty(64, 1, device="meta")),
        linear(dtype=torch.float32),
        linear(outputs=65536),
        linear(inputs=65536),
        experts(count=1),
        experts(count=1025),
        experts(inner=32768),
        experts(down={"kind": "e4m3"}),
    ],
)
def test_other_schemes_and_sizes_are_left_to_be_expanded(backend, layer):
    assert backend.ops.quantized_bytes(layer) is None
    with pytest.raises(hal.HalError, match="Expand them"):
        (backend.ops.pack if isinstance(layer, hal.Linear) else backend.ops.pack_experts)(layer)


def test_the_largest_sizes_are_kept(backend):
    assert backend.ops.quantized_bytes(linear(outputs=65535)) == 65535 * (128 + 4)
    assert backend.ops.quantized_bytes(experts(count=1024)) == 1024 * (64 * (128 + 4) + 128 * (32 + 4))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_experts_take_the_bytes_that_were_promised(backend, npu, dtype):
    promised, before = backend.ops.quantized_bytes(experts(inner=128, dtype=dtype)), npu.memory.used
    packed = backend.ops.pack_experts(uploaded(experts(inner=128, dtype=dtype, device="cpu")))
    assert (npu.memory.used - before, packed.down.dtype) == (promised, torch.int8)


@pytest.mark.parametrize(("inputs", "drops_nan", "launches"), [(256, False, 2), (256, True, 5), (18944, False, 5)])
def test_a_nan_is_guarded_only_where_the_kernel_would_lose_it(backend, npu, inputs, drops_nan, launches):
    npu.drops_nan = drops_nan
    layer = backend.ops.pack(uploaded(linear(8, inputs, device="cpu")))
    x = torch.ones(5, inputs, dtype=torch.float16)
    x[1], x[2, 5], x[3, 7] = 0, torch.nan, torch.inf
    x = x.to("npu")
    npu.ran.clear()
    y = backend.ops.linear(x, layer).cpu()
    assert y.isfinite().sum(1).tolist() == [8, 8, 0, 0, 8]
    assert not y[1].any()
    assert npu.ran.total() == launches


@pytest.mark.parametrize("drops_nan", [False, True])
def test_experts_keep_a_zero_token_zero_and_a_nan_to_its_token(backend, npu, drops_nan):
    npu.drops_nan = drops_nan
    layer = backend.ops.pack_experts(uploaded(experts(device="cpu")))
    x, chosen = torch.ones(3, 128, dtype=torch.float16), torch.tensor([[3, 0], [0, 3], [3, 1]], dtype=torch.int32)
    x[0, 9], x[1] = torch.nan, 0
    x, chosen, shares = uploaded((x, chosen, torch.full((3, 2), 0.5)))
    npu.ran.clear()
    y = backend.ops.experts(x, layer, chosen, shares).cpu()
    assert y.isfinite().sum(1).tolist() == [0, 128, 128]
    assert y[1:].any(1).tolist() == [False, True]
    assert npu.ran["npu_dequant_swiglu_quant"] == (not drops_nan)


def test_experts_do_without_the_fused_gate(backend, monkeypatch):
    layer = uploaded(experts(device="cpu"))
    x, chosen = torch.linspace(-2, 2, 256).view(2, 128).half(), torch.tensor([[3, 0], [1, 3]], dtype=torch.int32)
    x, *routing = uploaded((x, chosen, torch.full((2, 2), 0.5)))
    fused = backend.ops.experts(x, backend.ops.pack_experts(layer), *routing).cpu()
    monkeypatch.delattr("torch_npu.npu_dequant_swiglu_quant")
    older = hal.load_backend("ascend").ops
    assert (older.experts(x, older.pack_experts(layer), *routing).cpu() - fused).norm() < 0.01 * fused.norm()


def bias_before_the_scales(device, x1, x2, scale, *, bias, **options):
    return kernels.int8.quant_matmul(device, x1, x2, scale, bias=bias.int(), **options)


def scales_left_unsorted(device, x, expert_idx, *, scale, **options):
    return kernels.experts.moe_init_routing(device, x, expert_idx, **options)


@pytest.mark.parametrize(
    ("name", "fault", "layer", "other"),
    [
        ("npu_quant_matmul", bias_before_the_scales, linear(), experts()),
        ("npu_moe_init_routing_v2", scales_left_unsorted, experts(), linear()),
    ],
)
def test_a_kernel_that_gets_its_trial_wrong_is_not_used(backend, monkeypatch, caplog, name, fault, layer, other):
    monkeypatch.setitem(kernels.KERNELS, name, fault)
    with caplog.at_level(logging.INFO, "hal"):
        assert backend.ops.quantized_bytes(layer) is None
    assert "cannot run an int8 product. The kernel ran, and its result was wrong." in caplog.text
    assert backend.ops.quantized_bytes(other)


def test_the_emulators_sums_are_exact_at_the_longest_row():
    x, columns = torch.full((1, 65535), -128, dtype=torch.int8), torch.full((65535, 2), -128, dtype=torch.int8)
    x[0, 0], columns[0] = 1, torch.tensor([1, 2])
    bias = torch.full((2,), -65534 * 128**2, dtype=torch.int32)
    assert kernels.int8.scaled_product(x, columns, torch.ones(2), torch.ones(1), bias).tolist() == [[1, 2]]


def ones(*shape, dtype=torch.int8):
    return torch.ones(shape, dtype=dtype, device="npu")


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        (lambda: {"scale": ones(8, dtype=torch.float16)}, "one dtype"),
        (lambda: {"scale": ones(8, dtype=torch.bfloat16)}, "one dtype"),
        (lambda: {"scale": ones(8, 1, dtype=torch.float32)}, r"must be \(N,\)"),
        (lambda: {"bias": ones(8, dtype=torch.float16)}, "one dtype"),
        (lambda: {"x2": ones(4, 65536)}, "bad shape"),
        (lambda: {"x1": ones(0, 4)}, "bad shape"),
        (lambda: {"x2": ones(4, 16)[:, :8]}, "contiguous"),
    ],
)
def test_the_emulated_product_refuses_what_the_kernel_does(npu, changes, words):
    import torch_npu

    scales = {"scale": ones(8, dtype=torch.float32), "pertoken_scale": ones(2, dtype=torch.float32)}
    with pytest.raises(DeviceError, match=words):
        torch_npu.npu_quant_matmul(**{"x1": ones(2, 4), "x2": ones(4, 8)} | scales | changes(), output_dtype=torch.half)


@pytest.mark.parametrize(
    ("shape", "dtype", "words"), [((2, 8), torch.float32, "one dtype"), ((8,), torch.bfloat16, "E, N")]
)
def test_the_emulated_grouped_product_wants_bfloat16_scales_for_each_expert(npu, shape, dtype, words):
    import torch_npu

    scales = {"scale": [ones(*shape, dtype=dtype)], "per_token_scale": [ones(2, dtype=torch.float32)]}
    groups = {"group_list": ones(2, dtype=torch.int64), "split_item": 2, "group_type": 0, "group_list_type": 1}
    with pytest.raises(DeviceError, match=words):
        torch_npu.npu_grouped_matmul([ones(2, 4)], [ones(2, 4, 8)], **scales, **groups, output_dtype=torch.bfloat16)
