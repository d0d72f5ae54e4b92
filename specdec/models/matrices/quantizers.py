"""Rounding weights to codes as they load. Each row is rounded on its own, so sharding changes no code."""

import torch
from torch import Tensor
from torch.nn import functional

import hal
from specdec.models.checkpoint.codes import Codes, Scheme

MODES = ("fp8", "int8", "int4")

_INT4_GROUPS = (128, 64, 32)
_LARGEST = {"e4m3": 448.0, "e2m1": 6.0, "int8": 127.0}  # other kinds use their lowest code too
_E2M1_MIDPOINTS = (0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0)
_AT_ONCE_ON_HOST, _AT_ONCE = 2**18, 2**24  # weights: the host's caches hold them, and a device's launches are few


def scheme_for(mode: str, inputs: int) -> Scheme | None:
    """None if no group divides the inputs."""
    if mode != "int4":
        return Scheme("e4m3" if mode == "fp8" else mode, activations=True)
    return next((Scheme("int4", group) for group in _INT4_GROUPS if inputs % group == 0), None)


def quantize(weight: Tensor, scheme: Scheme) -> Codes:
    """(..., outputs, inputs) floats -> their codes, on the same device. Offsets, if the scheme has any, are zero."""
    rows, inputs = weight.flatten(0, -2), weight.shape[-1]
    group = min(scheme.group or inputs, inputs)
    codes = torch.empty_like(rows, dtype=torch.int8)
    scales = rows.new_empty(len(rows), -(-inputs // group), dtype=torch.float32)
    step = max(1, (_AT_ONCE_ON_HOST if weight.is_cpu else _AT_ONCE) // inputs)
    for some, own_codes, own_scales in zip(rows.split(step), codes.split(step), scales.split(step), strict=True):
        padded = functional.pad(some, (0, -inputs % group)) if inputs % group else some
        groups = padded.float().unflatten(1, (-1, group))
        chosen = _scales(groups, scheme.kind)
        own_scales.copy_(chosen[..., 0])
        own_codes.copy_(_encoded(groups / torch.where(chosen == 0, 1, chosen), scheme.kind).flatten(1)[:, :inputs])
    scales = scales.view(*weight.shape[:-1], -1)
    return Codes(codes.view(weight.shape), scales, torch.zeros_like(scales) if scheme.offsets else None)


def _scales(groups: Tensor, kind: str) -> Tensor:
    low, high = groups.amin(-1, keepdim=True), groups.amax(-1, keepdim=True)
    if kind in _LARGEST:
        return torch.maximum(high, -low) / _LARGEST[kind]
    # There is one more negative code than positive ones. The scale's sign gives it to the largest weight.
    # Clipping that weight would lower the group's squared error, but costs a model more than it gains.
    scales = torch.where(high > -low, high, low) / -_half_range(kind)
    return scales.bfloat16().float()  # so that a backend can hold them in 16 bits, exactly


def _encoded(scaled: Tensor, kind: str) -> Tensor:
    if kind == "e4m3":
        return scaled.clamp_(-_LARGEST[kind], _LARGEST[kind]).to(torch.float8_e4m3fn).view(torch.int8)
    if kind == "e2m1":
        return torch.bucketize(scaled.abs(), scaled.new_tensor(_E2M1_MIDPOINTS)) + 8 * (scaled < 0)
    return scaled.round_().clamp_(-_half_range(kind), _half_range(kind) - 1)


def _half_range(kind: str) -> int:
    return 2 ** (hal.Quantization.BITS[kind] - 1)
