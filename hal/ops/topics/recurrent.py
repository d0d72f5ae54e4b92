"""The ops of recurrent layers, whose state advances by the kept tokens only."""

from functools import partial

import torch
from torch import Tensor

from hal.ops import ragged, recurrent
from hal.ops.types import Conv, DeltaRule, Mamba2, Spans, StateSpace


class RecurrentOps:
    def new_delta_state(self, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
        """At load: one layer's zeroed state for `gated_delta`, wide or in the model's `dtype`, in any layout."""
        return torch.zeros(shape, dtype=torch.promote_types(dtype, torch.float32), device=device)

    def conv(
        self, x: Tensor, layer: Conv, state: Tensor, slots: Tensor, kept: Tensor | None, *, spans: Spans | None = None
    ) -> Tensor:
        """(tokens, channels) -> SiLU of their convolution. `state` is (slots, taps - 1, channels): the last inputs.

        This holds for the scans too. Tokens are a rectangle, equally many for each of the int64 `slots`, and
        their rows may be any distance apart. With no `kept`, `state` stays as it is. With int64 (requests,) counts,
        each request's state advances by exactly its first `kept` tokens, and its later outputs are merely finite.
        A slot that repeats is scratch: its state and outputs need only stay finite. With `spans` the tokens are ragged,
        and `kept` is each request's whole count.
        """
        if spans:
            return ragged.recur(partial(recurrent.conv, layer=layer, state=state), spans, slots, kept, x)
        return recurrent.conv(x, layer, state, slots, kept)

    def selective_scan(
        self,
        x: Tensor,
        gate: Tensor,
        selection: Tensor,
        layer: StateSpace,
        state: Tensor,
        slots: Tensor,
        kept: Tensor | None,
        *,
        spans: Spans | None = None,
    ) -> Tensor:
        """Mamba's scan of (tokens, channels), times SiLU of `gate`. `state` is wide (slots, channels, state size).

        `selection` is (tokens, [low-rank step ; B ; C]), before their norms. See `conv` for the others.
        """
        if spans:
            scan = partial(recurrent.selective_scan, layer=layer, state=state)
            return ragged.recur(scan, spans, slots, kept, x, gate, selection)
        return recurrent.selective_scan(x, gate, selection, layer, state, slots, kept)

    def mamba2_scan(
        self,
        xbc: Tensor,
        gate: Tensor,
        steps: Tensor,
        layer: Mamba2,
        state: Tensor,
        slots: Tensor,
        kept: Tensor | None,
        *,
        spans: Spans | None = None,
    ) -> Tensor:
        """Mamba-2's scan, times SiLU of `gate`, then normed -> (tokens, heads * head size).

        `state` is wide (slots, heads, head size, state size). `xbc` is (tokens, [x ; B ; C]), where B and C are each
        (groups, state size). A group is a run of heads, which share them and are normed together. `steps` is (tokens,
        heads), before their bias and softplus. See `conv` for the others.
        """
        if spans:
            scan = partial(recurrent.mamba2_scan, layer=layer, state=state)
            return ragged.recur(scan, spans, slots, kept, xbc, gate, steps)
        return recurrent.mamba2_scan(xbc, gate, steps, layer, state, slots, kept)

    def gated_delta(
        self,
        qkv: Tensor,
        gates: Tensor,
        layer: DeltaRule,
        state: Tensor,
        slots: Tensor,
        kept: Tensor | None,
        *,
        spans: Spans | None = None,
    ) -> Tensor:
        """The gated delta rule, normed and gated -> (tokens, heads * value size).

        `state` is (slots, heads, key size, value size): wide, or else from `new_delta_state`. `qkv` is (tokens,
        [queries ; keys ; values]), where neighbouring heads may share a query and a key. `gates` is (tokens, [output
        gate ; each head's strength ; each head's step]), before their SiLU, sigmoid and softplus. See `conv` for
        the others.
        """
        if spans:
            rule = partial(recurrent.gated_delta, layer=layer, state=state)
            return ragged.recur(rule, spans, slots, kept, qkv, gates)
        return recurrent.gated_delta(qkv, gates, layer, state, slots, kept)
