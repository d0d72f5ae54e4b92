"""The paged cache's layout, and the rotary kernel that writes it.

A head's page is a panel for both of attention's products: keys are (head size, block size), values the transpose.
"""

import math
import mmap

import torch
from torch import Tensor

from hal import Batch, HalError, KVCache, Norm
from hal_cpu.kernels.launch import Float32s, Floats, Int64s, Kernel, expect
from hal_cpu.kernels.norm import norm_arguments, widen
from hal_cpu.kernels.scalars import DTYPES, skip, write
from hal_cpu.kernels.tile import PANEL


def new_cache(shape: tuple[int, int, int, int], dtype: torch.dtype) -> KVCache:
    return KVCache(*(untouched_zeros(math.prod(shape) + PANEL, dtype).as_strided(shape, s) for s in _strides(shape)))


def pages(cache: KVCache) -> tuple[Tensor, Tensor]:
    """Keys and values as a kernel takes them: flat, in the order of memory."""
    count = cache.keys.numel()
    return cache.keys.as_strided((count,), (1,)), cache.values.as_strided((count,), (1,))


def has_layout(cache: KVCache) -> bool:
    """Whether the kernels can use this cache. They read whole panels, so up to one past the last element."""
    keys, values = cache.keys, cache.values
    needed = (keys.numel() + PANEL) * keys.itemsize
    return (
        keys.dtype in DTYPES
        and (keys.shape, keys.dtype) == (values.shape, values.dtype)
        and (keys.stride(), values.stride()) == _strides(keys.shape)
        and keys.untyped_storage().nbytes() - keys.storage_offset() * keys.itemsize >= needed
        and values.untyped_storage().nbytes() - values.storage_offset() * keys.itemsize >= needed
    )


def rope_cache(qkv: Tensor, rotary: Tensor, cache: KVCache, batch: Batch, norms: tuple[Norm, Norm] | None) -> Tensor:
    blocks, block_size, kv_heads, size = cache.keys.shape
    tokens, dtype = qkv.shape[0], cache.keys.dtype
    heads, half = max(1, qkv.shape[1] // size - 2 * kv_heads), min(rotary.shape[1], size) // 2
    expect("queries, keys and values", qkv, (tokens, (heads + 2 * kv_heads) * size))
    expect("rotary angles", rotary, (tokens, 2 * half))
    expect("cache slots", batch.cache_slots, (tokens,))
    query_norm, key_norm = norms or (None, None)
    scales = *norm_arguments(query_norm, size), *norm_arguments(key_norm, size)
    out = torch.empty(tokens, heads, size, dtype=dtype)
    tensors = out, qkv, rotary, *pages(cache), batch.cache_slots
    sizes = tokens, heads, kv_heads, size, half, blocks, block_size
    tasks, work = kv_heads + heads, 8 * qkv.numel()
    fault = f"Cache slots must be from 0 to {blocks * block_size - 1}"
    if not _rope_cache(dtype, *tensors, *scales, *sizes, tasks=tasks, work=work, scratch=size, fault=fault):
        raise HalError(f"{fault}: they run from {batch.cache_slots.min()} to {batch.cache_slots.max()}.")
    return out


def _strides(shape: tuple[int, ...]) -> tuple[tuple[int, ...], tuple[int, ...]]:
    _, block_size, kv_heads, size = shape
    page = block_size * size
    return (kv_heads * page, 1, page, block_size), (kv_heads * page, size, page, 1)


def untouched_zeros(count: int, dtype: torch.dtype) -> Tensor:
    """Zeros that take no memory until they are written."""
    return torch.frombuffer(mmap.mmap(-1, count * dtype.itemsize, access=mmap.ACCESS_COPY), dtype=dtype)


@Kernel
def _rope_cache(
    head: int,
    x: Float32s,
    out: Floats,
    qkv: Floats,
    rotary: Float32s,
    keys: Floats,
    values: Floats,
    slots: Int64s,
    query_norm: Floats,
    query_eps: float,
    key_norm: Floats,
    key_eps: float,
    tokens: int,
    heads: int,
    kv_heads: int,
    size: int,
    half: int,
    blocks: int,
    block_size: int,
) -> bool:
    """A task is one query head, or one key head with its values, for every token."""
    norm, eps = (query_norm, query_eps) if head < heads else (key_norm, key_eps)
    for token in range(tokens):
        source = skip(qkv, (token * (heads + 2 * kv_heads) + head) * size)
        widen(x, source, size, norm, eps)
        for at in range(half):
            cos, sin = rotary[2 * token * half + at], rotary[(2 * token + 1) * half + at]
            x[at], x[half + at] = x[at] * cos - x[half + at] * sin, x[half + at] * cos + x[at] * sin
        if head < heads:
            for at in range(size):
                write(out, (token * heads + head) * size + at, x[at])
            continue
        block, offset = divmod(slots[token], block_size)
        if not 0 <= block < blocks:
            return False
        page = (block * kv_heads + head - heads) * block_size * size
        for at in range(size):
            write(keys, page + at * block_size + offset, x[at])
        for at in range(size):
            values[page + offset * size + at] = source[kv_heads * size + at]
    return True
