"""Choosing experts, and their grouped products."""

import torch

from tests.support.npu.errors import require
from tests.support.npu.kernels.dtypes import FLOATS, one_dtype
from tests.support.npu.kernels.int8 import scaled_product

_SCALES = {torch.float16: torch.float32, torch.bfloat16: torch.bfloat16}  # by the dtype of the output


def moe_gating_top_k(
    device,
    x,
    k,
    *,
    bias=None,
    k_group=1,
    group_count=1,
    group_select_mode=0,
    norm_type=0,
    routed_scaling_factor=1.0,
    eps=1e-20,
):
    one_dtype(FLOATS, x, *([] if bias is None else [bias]))
    require(x.ndim == 2 and (bias is None or bias.shape == x.shape[1:]), "npu_moe_gating_top_k: takes (T, E), (E,).")
    experts = x.shape[1]
    members, rest = divmod(experts, group_count)
    require(
        not rest and members > 2 and -(-members // 32) * 32 * group_count <= 2048,
        f"npu_moe_gating_top_k: {experts} experts in {group_count} groups.",
    )
    require(1 <= k_group <= group_count and 1 <= k <= members * k_group, f"npu_moe_gating_top_k: k is {k}.")
    require({group_select_mode, norm_type} <= {0, 1}, "npu_moe_gating_top_k: an unknown mode.")
    shares, chosen = device.empty((len(x), k), x.dtype), device.empty((len(x), k), torch.int32)

    def run(x, bias, shares, chosen):
        scores = x.float().sigmoid() if norm_type else x.float().softmax(-1)
        merits = (scores if bias is None else scores + bias).unflatten(1, (group_count, members))
        groups = merits.topk(1 + group_select_mode).values.sum(-1).argsort(dim=1, descending=True, stable=True)
        merits = merits.masked_fill((groups.argsort(1) >= k_group)[..., None], -torch.inf).flatten(1)
        best = merits.argsort(dim=1, descending=True, stable=True)[:, :k]
        taken = scores.gather(1, best)
        shares.copy_((taken / (taken.sum(1, keepdim=True) + eps) if norm_type else taken) * routed_scaling_factor)
        # The kernel sorts rows that it has padded, so a NaN may give a place in the padding.
        chosen.copy_(best.masked_fill(scores.isnan().any(1, keepdim=True), experts))

    device.launch("npu_moe_gating_top_k", run, x, bias, shares, chosen)
    return shares, chosen, device.empty(x.shape, torch.float32)


def moe_init_routing(
    device,
    x,
    expert_idx,
    *,
    scale=None,
    active_num=-1,
    expert_num=-1,
    expert_tokens_num_type=0,
    expert_tokens_num_flag=False,
    active_expert_range=[],  # noqa: B006 (the schema's default)
):
    one_dtype((*FLOATS, torch.int8), x)
    one_dtype((torch.int32,), expert_idx)
    if scale is not None:
        one_dtype((torch.float32,), scale)
        require(scale.shape == x.shape[:1], "npu_moe_init_routing_v2: the scales must be (T,).")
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
    counts, scales = device.empty((expert_num,), torch.int64), device.empty((pairs,), torch.float32)

    def run(x, ids, rows, places, counts, scale=None, scales=None):
        require(0 <= ids.min() <= ids.max() < expert_num, "npu_moe_init_routing_v2: an expert is out of range.")
        order = ids.flatten().argsort(stable=True)
        rows.copy_(x[order // ids.shape[1]])
        places.copy_(order.argsort())
        counts.copy_(ids.flatten().bincount(minlength=expert_num))
        if scale is not None:
            scales.copy_(scale[order // ids.shape[1]])

    carried = () if scale is None else (scale, scales)
    device.launch("npu_moe_init_routing_v2", run, x, expert_idx, rows, places, counts, *carried)
    return rows, places, counts, scales


def grouped_matmul(
    device,
    x,
    weight,
    *,
    bias=None,
    scale=None,
    per_token_scale=None,
    group_list=None,
    split_item=0,
    group_type=None,
    group_list_type=0,
    output_dtype=None,
):
    require(
        (len(x), len(weight), split_item, group_type, group_list_type) == (1, 1, 2, 0, 1),
        "npu_grouped_matmul: the emulator takes one input whose rows are grouped by counts.",
    )
    (x,), (weight,) = x, weight
    one_dtype((*FLOATS, torch.int8), x, weight)
    one_dtype((torch.int64,), group_list)
    require(
        x.ndim == 2 and weight.ndim == 3 and weight.shape[:2] == (*group_list.shape, x.shape[1]),
        "npu_grouped_matmul: takes (M, K) and (E, K, N), with E counts.",
    )
    require(
        2 <= len(weight) <= 1024 and max(weight.shape[1:]) < 65536, f"npu_grouped_matmul: bad shape {weight.shape}."
    )
    if x.dtype == torch.int8:
        require(bias is None, "npu_grouped_matmul: for int8 the bias is int32, which the emulator does not take.")
        operands = _checked_scales(x, weight, scale, per_token_scale, output_dtype)
    else:
        require(scale is per_token_scale is output_dtype is None, "npu_grouped_matmul: floats take no scales.")
        operands = () if bias is None else (None, None, _checked_bias(weight, bias))
    output = device.empty((len(x), weight.shape[2]), output_dtype or x.dtype)
    device.launch("npu_grouped_matmul", _multiply_groups, x, weight, group_list, output, *operands)
    return [output]


def _checked_bias(weight, bias):
    """As for scales, CANN wants two dimensions beside stacked weights."""
    (biases,) = bias
    one_dtype((torch.float16 if weight.dtype == torch.float16 else torch.float32,), biases)
    require(biases.shape == weight.shape[::2], "npu_grouped_matmul: the bias must be (E, N).")
    return biases


def _checked_scales(x, weight, scale, per_token_scale, output_dtype):
    """torch_npu's manual says that a weight's scales have one dimension. CANN wants two for stacked weights."""
    require(
        scale and per_token_scale and output_dtype in _SCALES,
        "npu_grouped_matmul: for int8 the emulator takes both kinds of scale, and gives 16-bit floats.",
    )
    (scales,), (token_scales,) = scale, per_token_scale
    one_dtype((_SCALES[output_dtype],), scales)
    one_dtype((torch.float32,), token_scales)
    require(
        scales.shape == weight.shape[::2] and token_scales.shape == x.shape[:1],
        "npu_grouped_matmul: the scales must be (E, N) and (M,).",
    )
    return scales, token_scales


def _multiply_groups(x, weight, counts, y, scales=None, token_scales=None, biases=None):
    require(counts.min() >= 0 and counts.sum() == len(x), "npu_grouped_matmul: the counts must add up to M.")
    for group, rows in enumerate(torch.arange(len(x)).split(counts.tolist())):
        if scales is None:
            y[rows] = (x[rows].float() @ weight[group].float() + (0 if biases is None else biases[group])).to(y.dtype)
        elif len(rows):
            y[rows] = scaled_product(x[rows], weight[group], scales[group], token_scales[rows]).to(y.dtype)
