"""Choosing each token's experts, and running them."""

import torch_npu
from torch import Tensor
from torch.nn import functional

import hal
from hal_ascend.limits import MAX_EXPERTS

_SOFTMAX, _SIGMOID = 0, 1
_BY_BEST_TWO = 1  # how groups are ranked
_MAX_SCORES, _GROUP_ALIGNMENT = 2048, 32


def pack(layer: hal.Experts) -> hal.Experts:
    if not 2 <= len(layer.down) <= MAX_EXPERTS:
        raise hal.HalError(f"Ascend's grouped product takes 2 to {MAX_EXPERTS} experts, not {len(layer.down)}.")
    return hal.Experts(layer.gate_up.mT.contiguous(), layer.down.mT.contiguous())


def can_route(router: hal.Router) -> bool:
    """The kernel always renormalises sigmoid scores, and limits the groups' sizes."""
    groups = _groups(router)
    members = len(router.weight) // groups
    fits = members > 2 and groups * -(-members // _GROUP_ALIGNMENT) * _GROUP_ALIGNMENT <= _MAX_SCORES
    return fits and (router.bias is None or router.renormalise)


def route(x: Tensor, router: hal.Router) -> tuple[Tensor, Tensor]:
    # Nothing says where the kernel's sort puts a NaN, and the experts must be in range.
    logits = functional.linear(x.float(), router.weight.float()).nan_to_num()
    groups, rescaled = _groups(router), router.renormalise and router.bias is None
    shares, chosen, _ = torch_npu.npu_moe_gating_top_k(
        logits,
        router.count,
        bias=router.bias,
        k_group=min(router.kept_groups, groups),
        group_count=groups,
        group_select_mode=_BY_BEST_TWO,
        norm_type=_SOFTMAX if router.bias is None else _SIGMOID,
        routed_scaling_factor=router.scale,
        eps=hal.Router.EPS,
    )
    return chosen, shares * (router.scale / shares.sum(-1, keepdim=True)) if rescaled else shares


def experts(x: Tensor, layer: hal.Experts, chosen: Tensor, shares: Tensor, residual: Tensor | None) -> Tensor:
    grouped, places, counts, _ = torch_npu.npu_moe_init_routing_v2(
        x,
        chosen,
        active_num=chosen.numel(),
        expert_num=len(layer.down),
        expert_tokens_num_type=1,
        expert_tokens_num_flag=True,
        active_expert_range=[0, len(layer.down)],
    )
    inner = torch_npu.npu_swiglu(_grouped_product(grouped, layer.gate_up, counts))
    # `npu_moe_token_unpermute` is documented for bfloat16 alone, and would round the shares.
    outputs = _grouped_product(inner, layer.down, counts).index_select(0, places)
    total = (outputs.view(*shares.shape, -1) * shares[..., None]).sum(1)
    return (total if residual is None else total + residual).to(x.dtype)


def _groups(router: hal.Router) -> int:
    """Groups that are all kept are as good as one."""
    return router.groups if router.kept_groups < router.groups else 1


def _grouped_product(x: Tensor, weights: Tensor, counts: Tensor) -> Tensor:
    """Each run of `counts` rows times its own (inputs, outputs) weight."""
    options = {"split_item": 2, "group_type": 0, "group_list_type": 1}
    return torch_npu.npu_grouped_matmul([x], [weights], group_list=counts, **options)[0]
