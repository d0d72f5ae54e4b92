"""Routed experts with no gate, which may work in a narrower latent space, beside one shared expert."""

from torch import Tensor

import hal
from specdec.models.layers.experts import Mixture, take_router
from specdec.models.layers.residual import Sublayer
from specdec.models.matrices.matrix import Matrix, stacked
from specdec.models.matrices.packing import pack_experts
from specdec.models.reads import Reads
from specdec.models.sharding import Share, Size
from specdec.models.weights import Weights


class UngatedExperts(Sublayer):
    """Every rank holds a share of each expert's width, and takes its own partial sum out of the latent space."""

    def __init__(
        self,
        weights: Weights,
        prefix: str,
        hidden: int,
        mixture: Mixture,
        norm: hal.Norm,
        activation: hal.Activation,
        latent: int | None = None,
        bias: bool = False,
    ) -> None:
        """`bias` is for every projection but the routed experts'."""
        self._ops, self._group = weights.context.ops, weights.context.group
        self._place_norm(weights.context, norm)
        self.input_norm = norm  # on any backend, since the router and the experts all read the same input
        self._router = take_router(weights, f"{prefix}.{mixture.router_name}", hidden, mixture)
        up, down = _routed_matrices(weights, f"{prefix}.experts", latent or hidden, mixture)
        self._routed, size = pack_experts(weights.context, up, down, activation)
        own = f"{prefix}.shared_experts"
        inner = weights.inner_share(f"{own}.down_proj.weight", mixture.shared_inner)
        self._shared = [
            weights.linear({f"{own}.up_proj": inner}, hidden, bias=bias, activation=activation),
            weights.linear({f"{own}.down_proj": hidden}, inner, bias=bias),
        ]
        self._latent = []
        if latent:
            self._latent = [
                weights.linear({f"{prefix}.fc1_latent_proj": latent}, hidden, bias=bias),
                weights.linear({f"{prefix}.fc2_latent_proj": hidden}, Share.of(latent), bias=bias),
            ]
        routed = Reads(self._router.weight.nbytes + size * mixture.count // mixture.experts)  # one token's share
        self.reads = sum((each.reads for each in self._shared + self._latent), routed)
        self.activations = 2 * (mixture.count * sum(down.shape[1:]) + hidden) + 4 * (len(inner) + mixture.experts)

    def __call__(self, normed: Tensor, residual: Tensor | None) -> Tensor:
        return self._group.summed(self._mix, normed, onto=residual)

    def _mix(self, normed: Tensor, residual: Tensor | None) -> Tensor:
        ops, (up, down) = self._ops, self._shared
        x = down(up(normed), residual)
        chosen, shares = ops.route(normed, self._router)
        if not self._latent:
            return ops.experts(normed, self._routed, chosen, shares, x)
        narrow, widen = self._latent
        return widen(ops.experts(narrow(normed), self._routed, chosen, shares, None), x)


def _routed_matrices(weights: Weights, prefix: str, size: int, mixture: Mixture) -> tuple[Matrix, Matrix]:
    """Up and down. A checkpoint holds them either stacked already, or as two tensors for each expert."""
    is_stacked = weights.has(f"{prefix}.up_proj", dummy=True)
    own = weights.inner_share(f"{prefix}.down_proj" if is_stacked else f"{prefix}.0.down_proj.weight", mixture.inner)

    def matrix(name: str, *sizes: Size) -> Matrix:
        if is_stacked:
            return weights.matrix(f"{prefix}.{name}", mixture.experts, *sizes)
        return stacked([weights.matrix(f"{prefix}.{at}.{name}.weight", *sizes) for at in range(mixture.experts)])

    return matrix("up_proj", own, size), matrix("down_proj", size, own)
