"""An MLP made of routed experts, and optionally of shared ones that every token uses."""

from dataclasses import dataclass

import torch
from torch import Tensor

import hal
from specdec.common import checks
from specdec.errors import SpecdecError
from specdec.models.layers.residual import Sublayer
from specdec.models.reads import Reads
from specdec.models.sharding import Share, Size
from specdec.models.weights import Weights

MAX_EXPERTS = 1024


@dataclass(frozen=True, kw_only=True)
class Mixture:
    """See `hal.Router` for the routing fields."""

    experts: int
    inner: int  # of each routed expert
    count: int
    renormalise: bool = False
    sigmoid: bool = False
    groups: int = 1
    kept_groups: int = 1
    scale: float = 1.0
    shared_inner: int = 0  # of all shared experts together
    router_name: str = "gate"

    def __post_init__(self) -> None:
        checks.integer("The number of experts", self.experts, 1, MAX_EXPERTS)
        checks.integer("The experts' intermediate size", self.inner, 1, 2**24)
        members, rest = divmod(self.experts, checks.integer("n_group", self.groups, 1, self.experts))
        checks.integer("topk_group", self.kept_groups, 1, self.groups)
        if rest or (members < 2 and self.kept_groups < self.groups):
            raise SpecdecError(f"{self.experts} experts make no {self.groups} equal groups of two or more.")
        checks.integer("num_experts_per_tok", self.count, 1, members * self.kept_groups)


class Experts(Sublayer):
    """Every rank routes every token, and holds a share of each expert's width."""

    def __init__(self, weights: Weights, prefix: str, hidden: int, mixture: Mixture, norm: hal.Norm) -> None:
        self._ops, self._group = weights.context.ops, weights.context.group
        self._place_norm(weights.context, norm)
        self.input_norm = norm  # on any backend, since the router and the experts all read the same input
        routed, inner = self._group.channels(mixture.inner), Share.of(0)
        self._router = _take_router(weights, f"{prefix}.{mixture.router_name}", hidden, mixture)
        self._routed = self._ops.pack_experts(
            _take_experts(weights, f"{prefix}.experts", hidden, mixture.experts, routed)
        )
        self._shared = None
        if mixture.shared_inner:
            own, inner = f"{prefix}.shared_experts", self._group.channels(mixture.shared_inner)
            gate_up = weights.linear({f"{own}.gate_proj": inner, f"{own}.up_proj": inner}, hidden, gated=True)
            self._shared = gate_up, weights.linear({f"{own}.down_proj": hidden}, inner)
        # One token's share: more tokens may choose more experts, but need not.
        self.reads = Reads(hidden * (mixture.experts + 3 * (mixture.count * len(routed) + len(inner))))
        self.activations = mixture.count * (3 * len(routed) + 2 * hidden) + 4 * (len(inner) + mixture.experts)

    def __call__(self, normed: Tensor, residual: Tensor | None) -> Tensor:
        return self._group.summed(self._mix, normed, onto=residual)

    def _mix(self, normed: Tensor, x: Tensor | None) -> Tensor:
        ops = self._ops
        if self._shared:
            x = ops.linear(ops.linear(normed, self._shared[0]), self._shared[1], x)
        chosen, shares = ops.route(normed, self._router)
        return ops.experts(normed, self._routed, chosen, shares, x)


def _take_router(weights: Weights, prefix: str, hidden: int, mixture: Mixture) -> hal.Router:
    return hal.Router(
        weights.take(f"{prefix}.weight", mixture.experts, hidden),
        mixture.count,
        mixture.renormalise,
        weights.take_wide(f"{prefix}.e_score_correction_bias", mixture.experts) if mixture.sigmoid else None,
        mixture.groups,
        mixture.kept_groups,
        mixture.scale,
    )


def _take_experts(weights: Weights, prefix: str, hidden: int, experts: int, own: Share) -> hal.Experts:
    """A checkpoint holds them either stacked already, or as three tensors each."""
    context, inner = weights.context, len(own)
    if weights.has(f"{prefix}.gate_up_proj", dummy=True):
        return hal.Experts(
            weights.take(f"{prefix}.gate_up_proj", experts, own + own, hidden),
            weights.take(f"{prefix}.down_proj", experts, hidden, own),
        )
    shapes = (experts, 2 * inner, hidden), (experts, hidden, inner)
    gate_up, down = (torch.empty(shape, dtype=context.dtype, device=context.device) for shape in shapes)
    for name, stack in {"gate": gate_up[:, :inner], "up": gate_up[:, inner:], "down": down}.items():
        sizes: tuple[Size, Size] = (hidden, own) if stack is down else (own, hidden)
        for expert, into in enumerate(stack):
            into.copy_(weights.take(f"{prefix}.{expert}.{name}_proj.weight", *sizes))
    return hal.Experts(gate_up, down)
