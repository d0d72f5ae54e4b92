"""Writes a tiny model again in any quantized safetensors format. The writers share no code with the readers."""

import json
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from specdec.models.checkpoint.files import Checkpoint
from specdec.models.checkpoint.formats import read_format

GROUP = 32
# For `make_model`: every projection's inputs are whole groups, on one rank or two.
SIZES = {"hidden_size": 64, "intermediate_size": 128}
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


@dataclass(frozen=True)
class Writer:
    write: Callable  # from a matrix to its tensors, by the ends of their names, and the weight that they stand for
    config: dict


def quantize(source, folder, format, chosen=lambda name: "_proj" in name):
    """Writes `folder`/quantized and `folder`/plain, which holds the same values as floats. Returns both.

    `format` is a key of FORMATS, or a `Writer`. The `chosen` matrices are quantized.
    """
    writer = FORMATS[format] if isinstance(format, str) else format
    small, plain = (shutil.copytree(source, Path(folder) / name) for name in ("quantized", "plain"))
    meant, stored = load_file(Path(source) / "model.safetensors"), {}
    for name, tensor in list(meant.items()):
        if tensor.ndim == 2 and name.endswith(".weight") and chosen(name):
            parts, meant[name] = writer.write(tensor.float())
            stored |= {name.removesuffix("weight") + end: part for end, part in parts.items()}
        else:
            stored[name] = tensor
    config, weights = json.loads((small / "config.json").read_text()), "model.safetensors"
    if scheme := writer.config.get("model_quant_type"):
        _describe(small, scheme, stored, meant)
        (small / weights).unlink()
        weights = "quant_model_weights.safetensors"
    else:
        (small / "config.json").write_text(json.dumps(config | {"quantization_config": writer.config}))
    for path, tensors in ((small / weights, stored), (plain / "model.safetensors", meant)):
        save_file({name: tensor.contiguous().clone() for name, tensor in tensors.items()}, path)
    return small, plain


def _describe(folder, scheme, stored, meant):
    """ModelSlim's list of schemes. Its older versions keep a static module's bias only in `quant_bias`."""
    for name in [name for name in stored if name.endswith(".quant_bias") and name.replace("quant_", "") in stored]:
        step = stored[name.replace("quant_bias", "deq_scale")]
        step = step if step.is_floating_point() else torch.from_numpy(step.numpy().astype("int32").view("float32"))
        steps = (stored.pop(name.replace("quant_", "")) / step).round()
        stored[name], meant[name.replace("quant_", "")] = stored[name] + steps.int(), steps * step
    quantized = {name.removesuffix("weight") for name, tensor in stored.items() if tensor.dtype == torch.int8}
    schemes = {name: scheme if name.rpartition(".")[0] + "." in quantized else "FLOAT" for name in stored}
    (folder / "quant_model_description.json").write_text(json.dumps(schemes | {"model_quant_type": scheme}))


def _over_blocks(matrix, rows, columns, reduce):
    """`reduce` of each block, and a function that spreads such a grid over the matrix."""
    rows, columns = rows or matrix.shape[0], columns or matrix.shape[1]
    grid = torch.stack([torch.stack([reduce(x) for x in band.split(columns, 1)]) for band in matrix.split(rows)])
    at = torch.arange(matrix.shape[0])[:, None] // rows, torch.arange(matrix.shape[1]) // columns
    return grid, lambda values: values[at]


def _largest(matrix, rows, columns):
    return _over_blocks(matrix, rows, columns, lambda block: block.abs().max().clamp(min=1e-4))


def _integers(matrix, bits, group, symmetric):
    """Unsigned codes and zeros, float16 scales, and the weight."""
    top = 2**bits - 1
    largest, spread = _largest(matrix, 1, group)
    scales, zeros = (2 * largest / top).half(), torch.full_like(largest, 2 ** (bits - 1))
    if not symmetric:  # every value that a zero can have
        zeros = torch.randint(top + 1, zeros.shape, generator=torch.Generator().manual_seed(len(matrix))).float()
        zeros = torch.where(torch.arange(len(zeros))[:, None] % 4 == 0, zeros, top // 2 + zeros % 3 - 1)
    codes = (matrix / spread(scales) + spread(zeros)).round().clamp(0, top)
    return codes.long(), zeros.long(), scales, (codes - spread(zeros)) * spread(scales)


def _words(fields, bits, order=None):
    """int32 along the last dimension. `order` says which field of a word comes at each place, from the lowest."""
    fields = torch.nn.functional.pad(fields, (0, -fields.shape[-1] % (32 // bits))).unflatten(-1, (-1, 32 // bits))
    return sum(fields[..., at] << bits * place for place, at in enumerate(order or range(32 // bits))).int()


def _nibbles(matrix):
    codes = (matrix[..., None] - E2M1).abs().argmin(-1)
    return (codes[:, ::2] + 16 * codes[:, 1::2]).to(torch.uint8), E2M1[codes]


def fp8(matrix, rows=None, columns=None, scale="weight_scale", shape=None):
    largest, spread = _largest(matrix, rows, columns)
    scales = largest / 448
    codes = (matrix / spread(scales)).to(torch.float8_e4m3fn)
    parts = {"weight": codes, scale: scales if shape is None else scales.reshape(shape), "input_scale": torch.ones(1)}
    return parts, codes.float() * spread(scales)


def int8(matrix, symmetric=True, zero="weight_zero_point", zero_dtype=torch.int8):
    codes, zeros, scales, meant = _integers(matrix, 8, None, symmetric)
    return {"weight": (codes - 128).to(torch.int8), "weight_scale": scales, zero: (zeros - 128).to(zero_dtype)}, meant


def packed(matrix, bits=4, group=GROUP, symmetric=True):
    codes, zeros, scales, meant = _integers(matrix, bits, group, symmetric)
    parts = {"weight_packed": _words(codes, bits), "weight_scale": scales, "weight_shape": torch.tensor(matrix.shape)}
    return parts | ({} if symmetric else {"weight_zero_point": _words(zeros.T, bits).T}), meant


def nvfp4(matrix, modelopt=False):
    largest, spread = _largest(matrix, 1, 16)
    factor = largest.max() / 6 / 448
    scales = (largest / 6 / factor).to(torch.float8_e4m3fn)
    codes, values = _nibbles(matrix / spread(scales.float() * factor))
    if modelopt:
        parts = {"weight": codes, "weight_scale_2": factor, "input_scale": torch.tensor(1.0)}
    else:
        parts = {"weight_packed": codes, "weight_global_scale": 1 / factor[None], "input_global_scale": torch.ones(1)}
    return parts | {"weight_scale": scales}, values * spread(scales.float() * factor)


def mxfp4(matrix):
    largest, spread = _largest(matrix, 1, 32)
    exponents = (largest / 6).log2().ceil()
    codes, values = _nibbles(matrix / spread(2**exponents))
    return {"weight_packed": codes, "weight_scale": (exponents + 127).to(torch.uint8)}, values * spread(2**exponents)


def gptq(matrix, bits=4, group=GROUP, symmetric=True, version=1):
    codes, zeros, scales, meant = _integers(matrix, bits, group, symmetric)
    less = _words(torch.ones_like(zeros.T), bits) if version == 1 else 0
    index = torch.arange(matrix.shape[1], dtype=torch.int32) // (group or matrix.shape[1])
    parts = {"qweight": _words(codes, bits).T, "qzeros": _words(zeros.T, bits) - less, "scales": scales.T}
    return parts | {"g_idx": index}, meant


def awq(matrix, group=GROUP):
    codes, zeros, scales, meant = _integers(matrix, 4, group, symmetric=False)
    order = (0, 2, 4, 6, 1, 3, 5, 7)
    return {"qweight": _words(codes.T, 4, order), "qzeros": _words(zeros.T, 4, order), "scales": scales.T}, meant


def modelslim_static(matrix, as_bits=False):
    parts, meant = int8(matrix)
    scale, offset = torch.tensor([0.0371]), torch.tensor([-9.0])
    step = parts["weight_scale"][:, 0].float() * scale
    return {
        "weight": parts["weight"],
        "input_scale": scale,
        "input_offset": offset,
        "deq_scale": torch.from_numpy(step.numpy().view("int32").astype("int64")) if as_bits else step,
        "quant_bias": (-parts["weight"].sum(1) * offset).int(),
    }, meant


def compressed(format, inputs=None, **weights):
    group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
    config = {"format": format, "config_groups": {"group_0": group}, "ignore": ["lm_head"]}
    return config | {"quant_method": "compressed-tensors"}


_FLOAT8, _INT8 = {"num_bits": 8, "type": "float"}, {"num_bits": 8, "type": "int"}
_FLOAT4, _INT4 = {"num_bits": 4, "type": "float"}, {"num_bits": 4, "type": "int", "group_size": GROUP}
_FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic"}
_GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": GROUP, "sym": True, "desc_act": False}
_slim = partial(int8, zero="weight_offset", zero_dtype=torch.float32)

FORMATS = {
    "fp8-tensor": Writer(partial(fp8, shape=()), _FP8 | {"activation_scheme": "static"}),
    "fp8-channel": Writer(partial(fp8, rows=1), _FP8),
    "fp8-block": Writer(
        partial(fp8, rows=24, columns=GROUP, scale="weight_scale_inv"), _FP8 | {"weight_block_size": [24, GROUP]}
    ),
    "ct-fp8": Writer(partial(fp8, rows=1), compressed("float-quantized", _FLOAT8, **_FLOAT8, strategy="channel")),
    "ct-fp8-block": Writer(
        partial(fp8, rows=24, columns=GROUP),
        compressed("float-quantized", _FLOAT8, **_FLOAT8, strategy="block", block_structure=[24, GROUP]),
    ),
    "ct-w8a8": Writer(int8, compressed("int-quantized", _INT8, **_INT8, strategy="channel")),
    "ct-w8a16": Writer(partial(packed, bits=8, group=None), compressed("pack-quantized", **_INT8, group_size=-1)),
    "ct-w4a16": Writer(packed, compressed("pack-quantized", **_INT4)),
    "ct-w4a16-zeros": Writer(partial(packed, symmetric=False), compressed("pack-quantized", **_INT4, symmetric=False)),
    "ct-nvfp4": Writer(
        nvfp4, compressed("nvfp4-pack-quantized", _FLOAT4, **_FLOAT4, strategy="tensor_group", group_size=16)
    ),
    "ct-mxfp4": Writer(mxfp4, compressed("mxfp4-pack-quantized", **_FLOAT4, group_size=32)),
    "awq": Writer(awq, {"quant_method": "awq", "bits": 4, "group_size": GROUP, "zero_point": True, "version": "gemm"}),
    "gptq": Writer(gptq, _GPTQ),
    "gptq-zeros": Writer(partial(gptq, symmetric=False), _GPTQ | {"sym": False}),
    "gptq-v2": Writer(
        partial(gptq, symmetric=False, version=2), _GPTQ | {"sym": False, "checkpoint_format": "gptq_v2"}
    ),
    "gptq-8bit": Writer(
        partial(gptq, bits=8, group=None, symmetric=False),
        _GPTQ | {"bits": 8, "group_size": -1, "sym": False, "desc_act": True},
    ),
    "modelopt-fp8": Writer(partial(fp8, shape=()), {"quant_method": "modelopt", "quant_algo": "FP8"}),
    "modelopt-nvfp4": Writer(partial(nvfp4, modelopt=True), {"quant_method": "modelopt", "quant_algo": "NVFP4"}),
    "modelslim-static": Writer(modelslim_static, {"model_quant_type": "W8A8"}),
    "modelslim-static-float16": Writer(partial(modelslim_static, as_bits=True), {"model_quant_type": "W8A8"}),
    "modelslim-dynamic": Writer(_slim, {"model_quant_type": "W8A8_DYNAMIC"}),
    "modelslim-w8a16": Writer(partial(_slim, symmetric=False), {"model_quant_type": "W8A16"}),
}


def read(folder):
    return read_format(Checkpoint(str(folder)))


def assert_holds(folder, expected, rtol=1e-6):
    """The reader gives just the `expected` tensors, a mapping or a folder, and its codes obey their scheme."""
    expected = expected if isinstance(expected, dict) else load_file(Path(expected) / "model.safetensors")
    tensors = {name: each for name, each in read(folder).tensors().items() if name in expected or not each.optional}
    assert tensors.keys() == expected.keys()
    for name, stored in tensors.items():
        wanted = expected[name].float()
        assert stored.shape == wanted.shape
        torch.testing.assert_close(stored.read().float(), wanted, rtol=rtol, atol=1e-6 * float(wanted.abs().max()))
        if stored.codes:
            scheme, (codes, scales, offsets) = stored.codes.scheme, stored.codes.read()
            assert (codes.dtype, scales.dtype, offsets is not None) == (torch.int8, torch.float32, scheme.offsets)
            assert scales.shape == (*codes.shape[:-1], -(-codes.shape[-1] // (scheme.group or codes.shape[-1])))
            low, high = {"int4": (-8, 7), "e2m1": (0, 15)}.get(scheme.kind, (-128, 127))
            assert low <= codes.min() <= codes.max() <= high
    return {name: stored.codes.scheme for name, stored in tensors.items() if stored.codes}
