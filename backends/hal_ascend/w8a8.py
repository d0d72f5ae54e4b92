"""Int8 weights times int8 inputs, with a scale for each output and each token."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial

import torch
import torch_npu
from torch import Tensor

import hal
from hal.ops import quantized
from hal_ascend.limits import DTYPES, MAX_EXPERTS, MAX_INT8_SIDE

# (tokens, channels) -> int8 codes, and a float32 scale for each token
Quantizer = Callable[[Tensor], tuple[Tensor, Tensor]]


@dataclass(frozen=True)
class Linear(hal.Linear):
    """Packed. Only the bias has changed: it is float32."""

    quantize: Quantizer = field(kw_only=True)


def fits(layer: hal.Linear | hal.Experts) -> bool:
    """Whether the manuals of the int8 products allow this quantized layer."""
    if isinstance(layer, hal.Experts) and not 2 <= len(layer.down) <= MAX_EXPERTS:
        return False
    return all(
        (each.kind, each.scales.shape[-1], each.activations) == ("int8", 1, True)
        and each.offsets is None
        and each.dtype in DTYPES
        and max(codes.shape[-2:]) <= MAX_INT8_SIDE
        for codes, each in quantized.matrices(layer)
    )


def pack(layer: hal.Linear, quantize: Quantizer) -> Linear:
    # The two manuals of the product agree on no other float type for a bias beside float16 outputs.
    bias = None if layer.bias is None else layer.bias.float()
    return Linear(**vars(replace(layer, bias=bias)), quantize=quantize)


def product(x: Tensor, layer: Linear) -> Tensor:
    """With the bias, which the kernel adds after both scales. It reads the transposed weight in place."""
    assert layer.quantization
    codes, scales = layer.quantize(x)
    return torch_npu.npu_quant_matmul(
        codes,
        layer.weight.mT,
        layer.quantization.scales.flatten(),
        pertoken_scale=scales,
        bias=layer.bias,
        output_dtype=x.dtype,
    )


def _plain(x: Tensor) -> tuple[Tensor, Tensor]:
    """A token of zeros gets a scale of zero, so its codes do not matter."""
    return torch_npu.npu_dynamic_quant(x)


def _guarded(x: Tensor) -> tuple[Tensor, Tensor]:
    """No code can hold a NaN, so the token's scale must. This is for a kernel whose maximum passes over NaNs."""
    codes, scales = _plain(x)
    return codes, scales + x.sum(1, dtype=torch.float32) * 0


def _fused(x: Tensor) -> tuple[Tensor, Tensor]:
    return torch_npu.npu_dequant_swiglu_quant(x, activate_left=True, quant_mode=1)


def _after_swiglu(quantize: Quantizer, x: Tensor) -> tuple[Tensor, Tensor]:
    return quantize(torch_npu.npu_swiglu(x))


# From the fewest launches to the most. No manual says what these kernels make of a NaN, so a trial chooses.
QUANTIZERS: tuple[Quantizer, ...] = (_plain, _guarded)
GATED_QUANTIZERS: tuple[Quantizer, ...] = (_fused, *(partial(_after_swiglu, each) for each in QUANTIZERS))
