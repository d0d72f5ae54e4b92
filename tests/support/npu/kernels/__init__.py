"""torch_npu's fused ops, with their documented limits. A keyword that is not modelled here is an error."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from tests.support.npu import wheel
from tests.support.npu.aten import tensors_in
from tests.support.npu.device import Device
from tests.support.npu.errors import require
from tests.support.npu.kernels import attention, delta, experts, int8, rowwise
from tests.support.npu.memory import on_device

KERNELS: dict[str, Callable[..., Any]] = {
    "npu_rms_norm": rowwise.rms_norm,
    "npu_add_rms_norm": rowwise.add_rms_norm,
    "npu_swiglu": rowwise.swiglu,
    "npu_clipped_swiglu": rowwise.clipped_swiglu,
    "npu_geglu": rowwise.geglu,
    "npu_rotary_mul": rowwise.rotary_mul,
    "npu_mrope": rowwise.mrope,
    "npu_scatter_pa_kv_cache": rowwise.scatter_pa_kv_cache,
    "npu_moe_gating_top_k": experts.moe_gating_top_k,
    "npu_moe_init_routing_v2": experts.moe_init_routing,
    "npu_grouped_matmul": experts.grouped_matmul,
    "npu_dynamic_quant": int8.dynamic_quant,
    "npu_dequant_swiglu_quant": int8.dequant_swiglu_quant,
    "npu_quant_matmul": int8.quant_matmul,
    delta.RECURRENT: delta.recurrent,
    delta.CHUNKED: delta.chunked,
    **attention.forms(attention.NAME),
    **attention.forms(attention.V2),
}
_STRIDED_ROWS = {"npu_mrope"}  # The others refuse a slice, or spend a launch of their own on copying it.
_TRANSPOSED = {"npu_quant_matmul"}  # CANN reads a transposed matrix in place.


def namespace(device: Device) -> dict[str, Any]:
    ops = {name: partial(_call, device, name) for name in KERNELS}
    for name in attention.CHECKS:
        ops[name].out = ops.pop(f"{name}.out")
    return ops


def _call(device: Device, name: str, *args: Any, **kwargs: Any) -> Any:
    with torch._C.DisableTorchFunction():
        for tensor in tensors_in((args, kwargs)):
            require(on_device(tensor), f"{name} got a host tensor.")
            dense = tensor.is_contiguous() or (name in _STRIDED_ROWS and tensor.stride(-1) == 1)
            dense = dense or (name in _TRANSPOSED and tensor.ndim == 2 and tensor.mT.is_contiguous())
            require(dense, f"{name} got a tensor that is not contiguous.")
        if real := wheel.load():
            real.check_call(name, args, kwargs)
        return KERNELS[name](device, *args, **kwargs)
