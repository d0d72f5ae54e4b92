"""torch_npu's fused ops, with their documented limits. A keyword that is not modelled here is an error."""

from collections.abc import Callable
from functools import cache, partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from tests.support.npu import wheel
from tests.support.npu.aten import tensors_in
from tests.support.npu.device import Device
from tests.support.npu.errors import require
from tests.support.npu.memory import on_device

_HALVES = (torch.float16, torch.bfloat16)
_FLOATS = (*_HALVES, torch.float32)
_UNLIMITED = 2**31 - 1
_ATTENTION = "npu_fused_infer_attention_score"


def rms_norm(device, input, gamma, epsilon=1e-6):
    _one_dtype(_FLOATS, input, gamma)
    require(2 <= input.ndim <= 8 and gamma.shape == input.shape[-1:], "npu_rms_norm: gamma must match the last dim.")
    outputs = device.empty(input.shape, input.dtype), device.empty((*input.shape[:-1], 1), torch.float32)

    def run(x, gamma, y, rstd):
        rstd.copy_((x.float().square().mean(-1, keepdim=True) + epsilon).rsqrt())
        y.copy_(x * rstd * gamma)

    device.launch("npu_rms_norm", run, input, gamma, *outputs)
    return outputs


def swiglu(device, input, dim=-1):
    _one_dtype(_FLOATS, input)
    require(input.shape[dim] % 2 == 0, "npu_swiglu: the split dimension must be even.")
    output = device.empty(input.chunk(2, dim)[0].shape, input.dtype)

    def run(x, y):
        gate, up = x.float().chunk(2, dim)
        y.copy_(gate * gate.sigmoid() * up)

    device.launch("npu_swiglu", run, input, output)
    return output


def rotary_mul(device, input, r1, r2):
    _one_dtype(_FLOATS, input, r1, r2)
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


def scatter_pa_kv_cache(device, key, value, key_cache, value_cache, slot_mapping, *, cache_mode="PA_NZ"):
    require(cache_mode == "Norm", f"npu_scatter_pa_kv_cache: mode {cache_mode!r} is another cache layout.")
    _one_dtype(_FLOATS, key, value, key_cache, value_cache)
    _one_dtype((torch.int32, torch.int64), slot_mapping)
    require(
        slot_mapping.ndim == 1
        and key_cache.ndim == 4
        and key_cache.shape == value_cache.shape
        and key.shape == value.shape == (len(slot_mapping), *key_cache.shape[2:]),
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


def moe_init_routing(
    device,
    x,
    expert_idx,
    *,
    active_num=-1,
    expert_num=-1,
    expert_tokens_num_type=0,
    expert_tokens_num_flag=False,
    active_expert_range=[],  # noqa: B006 (the schema's default)
):
    _one_dtype(_FLOATS, x)
    _one_dtype((torch.int32,), expert_idx)
    pairs = expert_idx.numel()
    require(
        x.ndim == expert_idx.ndim == 2 and len(x) == len(expert_idx), "npu_moe_init_routing_v2: takes (T, H), (T, K)."
    )
    require(0 < expert_num <= 10240, f"npu_moe_init_routing_v2: {expert_num} experts.")
    require(
        (active_num, active_expert_range) == (pairs, [0, expert_num])
        and (expert_tokens_num_type, expert_tokens_num_flag) == (1, True),
        "npu_moe_init_routing_v2: the emulator takes every token and expert, and gives counts.",
    )
    rows, places = device.empty((pairs, x.shape[1]), x.dtype), device.empty((pairs,), torch.int32)
    counts = device.empty((expert_num,), torch.int64)

    def run(x, ids, rows, places, counts):
        require(0 <= ids.min() <= ids.max() < expert_num, "npu_moe_init_routing_v2: an expert is out of range.")
        order = ids.flatten().argsort(stable=True)
        rows.copy_(x[order // ids.shape[1]])
        places.copy_(order.argsort())
        counts.copy_(ids.flatten().bincount(minlength=expert_num))

    device.launch("npu_moe_init_routing_v2", run, x, expert_idx, rows, places, counts)
    return rows, places, counts, device.empty((pairs,), torch.float32)


def grouped_matmul(device, x, weight, *, group_list=None, split_item=0, group_type=None, group_list_type=0):
    require(
        (len(x), len(weight), split_item, group_type, group_list_type) == (1, 1, 2, 0, 1),
        "npu_grouped_matmul: the emulator takes one input whose rows are grouped by counts.",
    )
    (x,), (weight,) = x, weight
    _one_dtype(_FLOATS, x, weight)
    _one_dtype((torch.int64,), group_list)
    require(
        x.ndim == 2 and weight.ndim == 3 and weight.shape[:2] == (*group_list.shape, x.shape[1]),
        "npu_grouped_matmul: takes (M, K) and (E, K, N), with E counts.",
    )
    require(
        2 <= len(weight) <= 1024 and max(weight.shape[1:]) < 65536, f"npu_grouped_matmul: bad shape {weight.shape}."
    )
    output = device.empty((len(x), weight.shape[2]), x.dtype)

    def run(x, weight, counts, y):
        require(counts.min() >= 0 and counts.sum() == len(x), "npu_grouped_matmul: the counts must add up to M.")
        y.copy_(
            torch.cat([rows.float() @ own.float() for rows, own in zip(x.split(counts.tolist()), weight, strict=True)])
        )

    device.launch("npu_grouped_matmul", run, x, weight, group_list, output)
    return [output]


def checked_attention(
    query,
    key,
    value,
    *,
    atten_mask=None,
    actual_seq_lengths=None,
    actual_seq_lengths_kv=None,
    block_table=None,
    num_heads=1,
    scale=1.0,
    pre_tokens=_UNLIMITED,
    next_tokens=_UNLIMITED,
    input_layout="BSH",
    num_key_value_heads=0,
    sparse_mode=0,
    block_size=0,
):
    """The arguments of `_attend`, once they pass what the kernel checks on the host."""

    def need(condition: object, what: str) -> None:
        require(condition, f"aclnnFusedInferAttentionScore failed, error code is 561002: {what}.")

    need(input_layout == "TND" and query.ndim == 3, "the emulator takes layout TND")
    need(sparse_mode == 3 or (sparse_mode == 4 and pre_tokens >= 0), "the emulator takes sparse modes 3 and 4")
    _one_dtype(_HALVES, query, key, value)
    tokens, heads, size = query.shape
    kv_heads = num_key_value_heads or num_heads
    need(size in (64, 128, 192), f"head size {size}")
    need(heads == num_heads <= 256 and heads % kv_heads == 0 and heads // kv_heads <= 64, "head counts")
    need(block_size == 128, f"block size {block_size}")
    need(key.shape == value.shape == (len(key), block_size, kv_heads * size), "the cache must be 3-D")
    need(atten_mask is not None and atten_mask.shape == (2048, 2048), "the mask must be 2048 x 2048")
    _one_dtype((torch.bool, torch.int8, torch.uint8), atten_mask)
    need(block_table is not None and block_table.ndim == 2, "the emulator takes a paged cache")
    _one_dtype((torch.int32,), block_table)
    ends, lengths = actual_seq_lengths, actual_seq_lengths_kv
    for given in (ends, lengths):
        need(isinstance(given, list) and all(type(each) is int for each in given), "lengths must be lists of ints")
    need(1 <= len(ends) == len(lengths) <= min(len(block_table), 4096), "one length and table row for each request")
    need(ends == sorted(ends) and ends[0] > 0 and ends[-1] == tokens, f"query lengths {ends} must add up to {tokens}")
    need(min(lengths) >= 0 and max(lengths) <= min(block_table.shape[1] * block_size, 262144), "a KV length's range")
    need(sum(-(-length // block_size) for length in lengths) <= len(key), "the lengths need more blocks than exist")
    band = (pre_tokens, next_tokens) if sparse_mode == 4 else (_UNLIMITED, 0)
    return query, key, value, atten_mask, block_table, ends, lengths, scale, band


def attention(device, query, key, value, **options):
    require(device.current.group is None, "A task group takes the .out form, which allocates nothing.")
    arguments = checked_attention(query, key, value, **options)
    output = device.empty(query.shape, query.dtype)
    device.launch(_ATTENTION, _attend, *arguments, output, None)
    return output, device.empty((0,), torch.float32)


def attention_out(device, query, key, value, *, workspace=None, out, **options):
    arguments = checked_attention(query, key, value, **options)
    require(len(out) == 2 and (out[0].shape, out[0].dtype) == (query.shape, query.dtype), "out is [output, lse].")
    if device.current.group is not None:
        require(workspace is not None and workspace.nbytes >= _workspace_size(query), "The workspace is too small.")
    device.launch(_ATTENTION, _attend, *arguments, out[0], workspace)
    return tuple(out)


def attention_workspace(device, query, key, value, **options):
    checked_attention(query, key, value, **options)
    return device.empty((_workspace_size(query),), torch.uint8)


def _workspace_size(query: Tensor) -> int:
    return 4096 + 4 * query.numel()


def _attend(query, key, value, mask, table, ends, lengths, scale, band, output, workspace):
    """Lengths come from the host lists alone. A row that sees no key is NaN."""
    require(torch.equal(mask[::127].bool(), _causal_rows()), "The mask must be 1 strictly above the diagonal.")
    if workspace is not None:
        workspace.fill_(0xFF)
    _, heads, size = query.shape
    for (start, end), length, row in zip(pairwise([0, *ends]), lengths, table.tolist(), strict=False):
        blocks = row[: -(-length // key.shape[1])]
        require(all(0 <= block < len(key) for block in blocks), f"Block ids {blocks} are outside the cache.")
        keys, values = (pages[blocks].flatten(0, 1)[:length].unflatten(1, (-1, size)).float() for pages in (key, value))
        grouped = query[start:end].float().unflatten(1, (keys.shape[1], -1))
        behind = torch.arange(length - (end - start), length)[:, None] - torch.arange(length)
        hidden = (behind > band[0]) | (behind < -band[1])
        scores = (torch.einsum("qhgd,khd->hgqk", grouped, keys) * scale).masked_fill(hidden, -torch.inf)
        mixed = torch.einsum("hgqk,khd->qhgd", scores.softmax(-1), values).reshape(-1, heads, size)
        output[start:end] = mixed.masked_fill(hidden.all(1)[:, None, None], torch.nan)


@cache
def _causal_rows() -> Tensor:
    """Every 127th row of the right mask: comparing all 4 MB would take longer than the attention."""
    return torch.arange(2048) > torch.arange(0, 2048, 127)[:, None]


def _one_dtype(allowed: tuple[torch.dtype, ...], *tensors: Tensor) -> None:
    dtypes = {tensor.dtype for tensor in tensors}
    require(len(dtypes) == 1 and dtypes <= set(allowed), f"Expected one dtype of {allowed}, got {dtypes}.")


KERNELS: dict[str, Callable[..., Any]] = {
    "npu_rms_norm": rms_norm,
    "npu_swiglu": swiglu,
    "npu_rotary_mul": rotary_mul,
    "npu_scatter_pa_kv_cache": scatter_pa_kv_cache,
    "npu_moe_init_routing_v2": moe_init_routing,
    "npu_grouped_matmul": grouped_matmul,
    _ATTENTION: attention,
    f"{_ATTENTION}.out": attention_out,
    f"_{_ATTENTION}_get_max_workspace": attention_workspace,
}


def namespace(device: Device) -> dict[str, Any]:
    ops = {name: partial(_call, device, name) for name in KERNELS}
    ops[_ATTENTION].out = ops.pop(f"{_ATTENTION}.out")
    return ops


def _call(device: Device, name: str, *args: Any, **kwargs: Any) -> Any:
    with torch._C.DisableTorchFunction():
        for tensor in tensors_in((args, kwargs)):
            require(on_device(tensor), f"{name} got a host tensor.")
            require(tensor.is_contiguous(), f"{name} got a tensor that is not contiguous.")
        if real := wheel.load():
            real.check_call(name, args, kwargs)
        return KERNELS[name](device, *args, **kwargs)
