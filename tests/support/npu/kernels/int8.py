"""Rounding tokens to int8, and the product of two int8 matrices."""

from functools import reduce

import torch

from tests.support.npu.errors import require
from tests.support.npu.kernels.dtypes import HALVES, one_dtype

_JUNK = -77  # the code of a NaN, which no manual gives
_LONGEST_WHOLE_ROW, _PART = 17760, 10240  # channels that fit a core's buffer, and the parts of a longer row
# For each dtype of the output, those that both torch_npu's manual and CANN's allow beside a scale for each token.
_SCALES = {torch.float16: (torch.float32,), torch.bfloat16: (torch.float32, torch.bfloat16)}
_BIASES = {torch.float16: (torch.int32, torch.float32), torch.bfloat16: (torch.int32, torch.float32, torch.bfloat16)}


def dynamic_quant(device, input):
    one_dtype(HALVES, input)
    require(input.ndim >= 2, "npu_dynamic_quant: takes two dimensions or more.")
    outputs = device.empty(input.shape, torch.int8), device.empty(input.shape[:-1], torch.float32)
    part = _PART if input.shape[-1] > _LONGEST_WHOLE_ROW else input.shape[-1]
    device.launch("npu_dynamic_quant", _round, device.drops_nan, part, input, *outputs)
    return outputs


def dequant_swiglu_quant(device, x, *, activate_left=False, quant_mode=0):
    one_dtype(HALVES, x)
    require(x.ndim == 2 and x.shape[1] % 2 == 0, "npu_dequant_swiglu_quant: takes (T, 2 * H).")
    require(quant_mode == 1, "npu_dequant_swiglu_quant: the emulator has no static scales.")
    outputs = device.empty((len(x), x.shape[1] // 2), torch.int8), device.empty((len(x),), torch.float32)

    def run(x, codes, scales):
        gate, up = x.float().chunk(2, 1)[:: 1 if activate_left else -1]
        _round(device.drops_nan, gate.shape[1], gate * gate.sigmoid() * up, codes, scales)

    device.launch("npu_dequant_swiglu_quant", run, x, *outputs)
    return outputs


def _round(drops_nan, part, x, codes, scales):
    """As in CANN's source, a later part's maximum replaces a NaN, and a token of zeros is divided by zero."""
    sizes = x.float().abs()
    sizes = sizes.masked_fill(sizes.isnan(), 0) if drops_nan else sizes
    tops = (some.amax(-1, keepdim=True) for some in sizes.split(part, -1))
    top = reduce(lambda best, new: torch.where(best > new, best, new), tops)
    codes.copy_((x * (127 / top)).round().nan_to_num(_JUNK, 127, -128))
    scales.copy_(top[..., 0] / 127)


def quant_matmul(device, x1, x2, scale, *, pertoken_scale=None, bias=None, output_dtype=None):
    require(
        pertoken_scale is not None and output_dtype in HALVES,
        "npu_quant_matmul: the emulator takes a scale for each token, and gives 16-bit floats.",
    )
    one_dtype((torch.int8,), x1, x2)
    one_dtype(_SCALES[output_dtype], scale)
    one_dtype((torch.float32,), pertoken_scale)
    require(x1.ndim == x2.ndim == 2 and x1.shape[1] == len(x2), "npu_quant_matmul: takes (M, K) and (K, N).")
    require(x1.numel() and x2.numel() and max(x2.shape) <= 65535, f"npu_quant_matmul: bad shape {x1.shape, x2.shape}.")
    require(
        scale.shape in ((1,), x2.shape[1:]) and pertoken_scale.shape == x1.shape[:1],
        "npu_quant_matmul: the scales must be (N,) and (M,).",
    )
    if bias is not None:
        one_dtype(_BIASES[output_dtype], bias)
        require(bias.shape == x2.shape[1:], "npu_quant_matmul: the bias must be (N,).")
    output = device.empty((len(x1), x2.shape[1]), output_dtype)

    def run(*operands):
        operands[-1].copy_(scaled_product(*operands[:-1]))

    device.launch("npu_quant_matmul", run, x1, x2, scale, pertoken_scale, bias, output)
    return output


def scaled_product(x, weight, scales, token_scales, bias=None):
    """Sums are int32. An integer bias is added before the scales, and a float after them."""
    sums, late = torch._int_mm(x, weight), bias is not None and bias.is_floating_point()
    y = (sums if late or bias is None else sums + bias).float() * scales * token_scales[:, None]
    return y + bias if late else y
