"""An MLP made of routed experts, and optionally of shared ones that every token uses."""

from dataclasses import dataclass

from torch import Tensor

import hal
from specdec.common import checks
from specdec.errors import SpecdecError
from specdec.models.layers.gating import GatedSwiglu
from specdec.models.layers.residual import Sublayer
from specdec.models.matrices.matrix import Matrix, fused, stacked
from specdec.models.matrices.packing import Projection, pack_experts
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
    shared_gate: bool = False  # a sigmoid of the input scales the shared expert's output
    router_name: str = "gate"

    def __post_init__(self) -> None:
        checks.integer("The number of experts", self.experts, 1, MAX_EXPERTS)
        checks.integer("The experts' intermediate size", self.inner, 1, 2**24)
        checks.integer("The shared experts' intermediate size", self.shared_inner, 0, 2**34)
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
        self._router = take_router(weights, f"{prefix}.{mixture.router_name}", hidden, mixture)
        gate_up, down = routed_matrices(weights, f"{prefix}.experts", hidden, mixture)
        self._routed, size = pack_experts(weights.context, gate_up, down)
        # One token's share: more tokens may choose more experts, but need not.
        self.reads = Reads(self._router.weight.nbytes + size * mixture.count // mixture.experts)
        self._shared, inner = None, Share.of(0)
        if mixture.shared_inner:
            own = f"{prefix}.shared_expert" if mixture.shared_gate else f"{prefix}.shared_experts"
            inner = weights.inner_share(f"{own}.down_proj.weight", mixture.shared_inner)
            first: GatedSwiglu | Projection = (
                GatedSwiglu(weights, own, f"{own}_gate", hidden, inner)
                if mixture.shared_gate
                else weights.linear({f"{own}.gate_proj": inner, f"{own}.up_proj": inner}, hidden, gated=True)
            )
            self._shared = first, weights.linear({f"{own}.down_proj": hidden}, inner)
            self.reads += first.reads + self._shared[1].reads
        self.activations = mixture.count * (3 * down.shape[2] + 2 * hidden) + 4 * (len(inner) + mixture.experts)

    def __call__(self, normed: Tensor, residual: Tensor | None) -> Tensor:
        return self._group.summed(self._mix, normed, onto=residual)

    def _mix(self, normed: Tensor, x: Tensor | None) -> Tensor:
        ops = self._ops
        if self._shared:
            x = self._shared[1](self._shared[0](normed), x)
        chosen, shares = ops.route(normed, self._router)
        return ops.experts(normed, self._routed, chosen, shares, x)


def take_router(weights: Weights, prefix: str, hidden: int, mixture: Mixture) -> hal.Router:
    return hal.Router(
        weights.take(f"{prefix}.weight", mixture.experts, hidden),
        mixture.count,
        mixture.renormalise,
        weights.take_wide(f"{prefix}.e_score_correction_bias", mixture.experts) if mixture.sigmoid else None,
        mixture.groups,
        mixture.kept_groups,
        mixture.scale,
    )


def routed_matrices(weights: Weights, prefix: str, hidden: int, mixture: Mixture) -> tuple[Matrix, Matrix]:
    """[gate ; up] and down. A checkpoint holds them either stacked already, or as three tensors each."""
    experts = mixture.experts
    if weights.has(f"{prefix}.gate_up_proj", dummy=True):
        own = weights.inner_share(f"{prefix}.down_proj", mixture.inner)
        return (
            weights.matrix(f"{prefix}.gate_up_proj", experts, own + own, hidden),
            weights.matrix(f"{prefix}.down_proj", experts, hidden, own),
        )
    own = weights.inner_share(f"{prefix}.0.down_proj.weight", mixture.inner)

    def each(name: str, *sizes: Size) -> list[Matrix]:
        return [weights.matrix(f"{prefix}.{expert}.{name}_proj.weight", *sizes) for expert in range(experts)]

    pairs = zip(each("gate", own, hidden), each("up", own, hidden), strict=True)
    return stacked([fused(pair) for pair in pairs]), stacked(each("down", hidden, own))
