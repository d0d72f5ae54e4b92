"""Ops on each token's own row: norms, gates, rotations and the cache write."""

import torch
from torch.nn import functional

from tests.support.npu.errors import require
from tests.support.npu.kernels.dtypes import FLOATS, one_dtype


def rms_norm(device, input, gamma, epsilon=1e-6):
    one_dtype(FLOATS, input, gamma)
    require(2 <= input.ndim <= 8 and gamma.shape == input.shape[-1:], "npu_rms_norm: gamma must match the last dim.")
    outputs = device.empty(input.shape, input.dtype), device.empty((*input.shape[:-1], 1), torch.float32)
    device.launch("npu_rms_norm", _normalise, epsilon, input, gamma, *outputs)
    return outputs


def add_rms_norm(device, x1, x2, gamma, epsilon=1e-6):
    one_dtype(FLOATS, x1, x2, gamma)
    require(x1.shape == x2.shape and gamma.shape == x1.shape[-1:], "npu_add_rms_norm: the shapes must agree.")
    y, total = (device.empty(x1.shape, x1.dtype) for _ in range(2))
    rstd = device.empty((*x1.shape[:-1], 1), torch.float32)

    def run(x1, x2, gamma, y, rstd, total):
        _normalise(epsilon, total.copy_(x1.float() + x2), gamma, y, rstd)

    device.launch("npu_add_rms_norm", run, x1, x2, gamma, y, rstd, total)
    return y, rstd, total


def _normalise(epsilon, x, gamma, y, rstd):
    rstd.copy_((x.float().square().mean(-1, keepdim=True) + epsilon).rsqrt())
    y.copy_(x * rstd * gamma)


def swiglu(device, input, dim=-1):
    one_dtype(FLOATS, input)
    require(input.shape[dim] % 2 == 0, "npu_swiglu: the split dimension must be even.")
    output = device.empty(input.chunk(2, dim)[0].shape, input.dtype)

    def run(x, y):
        gate, up = x.float().chunk(2, dim)
        y.copy_(gate * gate.sigmoid() * up)

    device.launch("npu_swiglu", run, input, output)
    return output


def clipped_swiglu(device, x, *, alpha=1.702, limit=7.0, bias=1.0, interleaved=True):
    require(not device.old_cann, "aclnnClippedSwiglu is not in libopapi.so.")
    one_dtype(FLOATS, x)
    require(x.ndim > 1 and x.shape[-1] % 2 == 0, "npu_clipped_swiglu: takes (..., 2 * H).")
    output, drops_nan = device.empty(x.chunk(2, -1)[0].shape, x.dtype), device.drops_nan

    def run(x, y):
        x = x.float().masked_fill(x.isnan(), limit) if drops_nan else x.float()
        gate, up = (x[..., ::2], x[..., 1::2]) if interleaved else x.chunk(2, -1)
        gate = gate.clamp(max=limit)
        y.copy_(gate * (alpha * gate).sigmoid() * (up.clamp(-limit, limit) + bias))

    device.launch("npu_clipped_swiglu", run, x, output)
    return output


def geglu(device, input, dim=-1, approximate=1, activate_left=False):
    one_dtype(FLOATS, input)
    require(input.shape[dim] % 2 == 0 and approximate in (0, 1), "npu_geglu: an odd dimension, or an unknown mode.")
    outputs = tuple(device.empty(input.chunk(2, dim)[0].shape, input.dtype) for _ in range(2))

    def run(x, y, activated):
        gate, up = x.float().chunk(2, dim)[:: 1 if activate_left else -1]
        y.copy_(activated.copy_(functional.gelu(gate, approximate=("none", "tanh")[approximate])) * up)

    device.launch("npu_geglu", run, input, *outputs)
    return outputs


def rotary_mul(device, input, r1, r2):
    one_dtype(FLOATS, input, r1, r2)
    require(input.ndim == 4, "npu_rotary_mul: the emulator takes (B, S, N, D).")
    batch, tokens, heads, size = input.shape
    require(size % 2 == 0 and size < 896 and max(batch, heads) < 1000, f"npu_rotary_mul: bad shape {input.shape}.")
    require(r1.shape == r2.shape == (1, tokens, 1, size), "npu_rotary_mul: cos and sin must be (1, S, 1, D).")
    output = device.empty(input.shape, input.dtype)

    def run(x, cos, sin, y):
        first, second = x.float().chunk(2, -1)
        y.copy_(x.float() * cos + torch.cat([-second, first], -1) * sin)

    device.launch("npu_rotary_mul", run, input, r1, r2, output)
    return output


def mrope(device, positions, query, key, cos_sin_cache, head_size):
    one_dtype(FLOATS, query, key, cos_sin_cache)
    one_dtype((torch.int32, torch.int64), positions)
    require(positions.ndim == 1 and cos_sin_cache.ndim == 2, "npu_mrope: the emulator takes one position a token.")
    channels, multiple = cos_sin_cache.shape[1], 64 // query.dtype.itemsize
    require(
        0 < channels <= head_size and head_size % multiple == channels % multiple == 0,
        f"npu_mrope: {channels} turned channels of {head_size} are not multiples of {multiple}.",
    )
    for x in (query, key):
        require(
            x.ndim == 2 and len(x) == len(positions) and x.shape[1] % head_size == 0, "npu_mrope: takes (T, N * D)."
        )
    heads = max(query.shape[1], key.shape[1]) // head_size
    require(heads * (8 * channels + head_size) * 4 <= 192 * 1024, f"npu_mrope: {heads} heads overflow a core's buffer.")
    outputs = device.empty(query.shape, query.dtype), device.empty(key.shape, key.dtype)

    def run(positions, inputs, table, outputs):
        cos, sin = table[positions].float()[:, None].chunk(2, -1)
        for x, y in zip(inputs, outputs, strict=True):
            halves = [channels // 2, channels // 2, head_size - channels]
            first, second, rest = x.float().unflatten(1, (-1, head_size)).split(halves, -1)
            y.copy_(torch.cat([first * cos - second * sin, second * cos + first * sin, rest], -1).flatten(1))

    device.launch("npu_mrope", run, positions, (query, key), cos_sin_cache, outputs)
    return outputs


def scatter_pa_kv_cache(device, key, value, key_cache, value_cache, slot_mapping, *, cache_mode="PA_NZ"):
    require(cache_mode == "Norm", f"npu_scatter_pa_kv_cache: mode {cache_mode!r} is another cache layout.")
    one_dtype(FLOATS, key, value, key_cache, value_cache)
    one_dtype((torch.int32, torch.int64), slot_mapping)
    require(
        slot_mapping.ndim == 1
        and key_cache.ndim == 4
        and key_cache.shape[:3] == value_cache.shape[:3]
        and key.shape == (len(slot_mapping), *key_cache.shape[2:])
        and value.shape == (len(slot_mapping), *value_cache.shape[2:]),
        "npu_scatter_pa_kv_cache: takes (T, N, D) into (blocks, block size, N, D), with T slots.",
    )
    device.launch("npu_scatter_pa_kv_cache", _scatter, key, value, key_cache, value_cache, slot_mapping)


def _scatter(key, value, key_cache, value_cache, slot_mapping):
    kept = slot_mapping >= 0
    slots = slot_mapping[kept].tolist()
    require(len(set(slots)) == len(slots), "npu_scatter_pa_kv_cache: duplicate slots.")
    require(max(slots, default=0) < key_cache.shape[:2].numel(), "npu_scatter_pa_kv_cache: slot out of range.")
    key_cache.flatten(0, 1)[slots] = key[kept]
    value_cache.flatten(0, 1)[slots] = value[kept]
