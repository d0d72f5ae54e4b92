"""Choosing each token's experts, and running them."""

from dataclasses import dataclass, field, replace

import torch
import torch_npu
from torch import Tensor
from torch.nn import functional

import hal
from hal.ops import quantized
from hal_ascend.activations import Activate
from hal_ascend.limits import MAX_EXPERTS
from hal_ascend.w8a8 import Quantizer

_SOFTMAX, _SIGMOID = 0, 1
_BY_BEST_TWO = 1  # how groups are ranked
_MAX_SCORES, _GROUP_ALIGNMENT = 2048, 32
_BY_COUNTS = {"split_item": 2, "group_type": 0, "group_list_type": 1}
# For each dtype of its output, the only one that the grouped product takes for the weights' scales.
SCALE_DTYPES = {torch.float16: torch.float32, torch.bfloat16: torch.bfloat16}


@dataclass(frozen=True)
class Int8Experts(hal.Experts):
    """Packed. Each pair is for `gate_up` and for `down`. With no `activation`, the second quantizer applies SwiGLU."""

    scales: tuple[Tensor, ...] = field(kw_only=True)  # (experts, outputs)
    quantizers: tuple[Quantizer, ...] = field(kw_only=True)


def pack(layer: hal.Experts) -> hal.Experts:
    if not 2 <= len(layer.down) <= MAX_EXPERTS:
        raise hal.HalError(f"Ascend's grouped product takes 2 to {MAX_EXPERTS} experts, not {len(layer.down)}.")
    # The grouped product adds float16 biases to float16, and float32 ones to bfloat16.
    dtype = torch.float16 if layer.down.dtype == torch.float16 else torch.float32
    first, second = (None if bias is None else bias.to(dtype) for bias in (layer.gate_up_bias, layer.down_bias))
    gate_up, down = layer.gate_up.mT.contiguous(), layer.down.mT.contiguous()
    return replace(layer, gate_up=gate_up, down=down, gate_up_bias=first, down_bias=second)


def pack_int8(layer: hal.Experts, quantizers: tuple[Quantizer, ...]) -> Int8Experts:
    codes = pack(replace(layer, gate_up_quantization=None, down_quantization=None))
    scales = tuple(each.scales.flatten(1).to(SCALE_DTYPES[each.dtype]) for _, each in quantized.matrices(layer))
    return Int8Experts(**vars(codes), scales=scales, quantizers=quantizers)


def can_route(router: hal.Router) -> bool:
    """The kernel always renormalises sigmoid scores, and limits the groups' sizes."""
    groups = _groups(router)
    members = len(router.weight) // groups
    fits = members > 2 and groups * -(-members // _GROUP_ALIGNMENT) * _GROUP_ALIGNMENT <= _MAX_SCORES
    return fits and (router.bias is None or router.renormalise)


def route(x: Tensor, router: hal.Router) -> tuple[Tensor, Tensor]:
    # Nothing says where the kernel's sort puts a NaN, and the experts must be in range.
    logits = functional.linear(x.float(), router.weight.float(), router.logit_bias).nan_to_num()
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


def experts(
    x: Tensor, layer: hal.Experts, chosen: Tensor, shares: Tensor, residual: Tensor | None, activate: Activate
) -> Tensor:
    if isinstance(layer, Int8Experts):
        grouped, places = _int8_mlps(x, layer, chosen, activate)
    else:
        grouped, places = _mlps(x, layer, chosen, activate)
    # `npu_moe_token_unpermute` is documented for bfloat16 alone, and would round the shares.
    outputs = grouped.index_select(0, places)
    total = (outputs.view(*shares.shape, -1) * shares[..., None]).sum(1)
    return (total if residual is None else total + residual).to(x.dtype)


def _groups(router: hal.Router) -> int:
    """Groups that are all kept are as good as one."""
    return router.groups if router.kept_groups < router.groups else 1


def _mlps(x: Tensor, layer: hal.Experts, chosen: Tensor, activate: Activate) -> tuple[Tensor, Tensor]:
    """The experts' outputs, sorted by expert, and the row of each choice among them."""

    def product(rows: Tensor, weights: Tensor, biases: Tensor | None) -> Tensor:
        return _grouped_product(rows, weights, counts, bias=None if biases is None else [biases])

    grouped, places, counts, _ = _sort_by_expert(x, chosen, len(layer.down))
    return product(activate(product(grouped, layer.gate_up, layer.gate_up_bias)), layer.down, layer.down_bias), places


def _int8_mlps(x: Tensor, layer: Int8Experts, chosen: Tensor, activate: Activate) -> tuple[Tensor, Tensor]:
    """The same. A token is rounded once, before it is copied for each of its experts."""

    def product(codes: Tensor, token_scales: Tensor, weights: Tensor, scales: Tensor, biases: Tensor | None) -> Tensor:
        options = {"scale": [scales], "per_token_scale": [token_scales], "output_dtype": x.dtype}
        y = _grouped_product(codes, weights, counts, **options)
        # Beside int8, the kernel's bias is an integer that each token's scale would multiply.
        return y if biases is None else y.add_(biases.index_select(0, owners))

    codes, token_scales = layer.quantizers[0](x)
    codes, places, counts, token_scales = _sort_by_expert(codes, chosen, len(layer.down), token_scales)
    if layer.down_bias is not None:
        owners = torch.empty_like(places)  # each row's expert
        owners[places] = chosen.flatten()
    inner = product(codes, token_scales, layer.gate_up, layer.scales[0], layer.gate_up_bias)
    codes, token_scales = layer.quantizers[1](activate(inner) if layer.activation else inner)
    return product(codes, token_scales, layer.down, layer.scales[1], layer.down_bias), places


def _sort_by_expert(x: Tensor, chosen: Tensor, experts: int, scales: Tensor | None = None) -> tuple[Tensor, ...]:
    """A row of `x` for each choice, where each choice went, each expert's count, and the rows' `scales`."""
    return torch_npu.npu_moe_init_routing_v2(
        x,
        chosen,
        scale=scales,
        active_num=chosen.numel(),
        expert_num=experts,
        expert_tokens_num_type=1,
        expert_tokens_num_flag=True,
        active_expert_range=[0, experts],
    )


def _grouped_product(x: Tensor, weights: Tensor, counts: Tensor, **options: object) -> Tensor:
    """Each run of `counts` rows times its own (inputs, outputs) weight."""
    return torch_npu.npu_grouped_matmul([x], [weights], group_list=counts, **_BY_COUNTS, **options)[0]
