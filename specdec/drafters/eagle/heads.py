"""The arithmetic of the two generations of EAGLE."""

import torch
from torch import Tensor

import hal
from specdec.drafters.chain import Head
from specdec.drafters.eagle.wiring import Eagle1Wiring, Eagle3Wiring
from specdec.models.architecture import Architecture
from specdec.models.layers.attention import dense_layer
from specdec.models.layers.rotary import Rotary
from specdec.models.layers.vocabulary import Embedding, OutputHead
from specdec.models.matrices.packing import Projection
from specdec.models.protocol import Model
from specdec.models.reads import Reads
from specdec.models.weights import Weights


class _Eagle(Head):
    """What both have: an embedding and an output head that are the target's unless the file has its own, and layers."""

    def __init__(
        self,
        weights: Weights,
        arch: Architecture,
        target: Model,
        prefixes: tuple[str, ...],
        bare_inputs: int | None,
        vocabulary: Tensor | None = None,
    ) -> None:
        context, can_share = weights.context, arch.hidden == target.arch.hidden
        self._ops, self.rotary = context.ops, Rotary(context, arch)
        self.vocabulary = None if vocabulary is None else vocabulary.to(context.device)
        self.embedding, self._head, self._columns = target.embedding, target.head, self.vocabulary
        if weights.has("embed_tokens.weight") or not can_share:
            self.embedding = Embedding(weights, "embed_tokens", arch.vocabulary, arch.hidden)
        if weights.has("lm_head.weight", dummy=vocabulary is not None) or not can_share:
            outputs = arch.vocabulary if vocabulary is None else len(vocabulary)
            self._head, self._columns = OutputHead(weights, "lm_head", outputs, arch.hidden), None
        self.layers = [
            dense_layer(weights, prefix, arch, window, None if at else bare_inputs)
            for at, (prefix, window) in enumerate(zip(prefixes, arch.windows, strict=True))
        ]

    def reads(self, depth: int) -> Reads:
        return super().reads(depth) + self._head.reads * depth

    def _logits(self, x: Tensor) -> Tensor:
        logits = self._head(x)
        return logits if self._columns is None else logits.index_select(1, self._columns)

    def _normed(self, x: Tensor, norm: hal.Norm | None) -> Tensor:
        return self._ops.rms_norm(x, norm) if norm else x


class Eagle1(_Eagle):
    """Predicts the target's next final hidden state. EAGLE-2 has the same weights."""

    def __init__(self, weights: Weights, wiring: Eagle1Wiring, target: Model) -> None:
        arch = wiring.arch
        super().__init__(weights, arch, target, wiring.prefixes, None if wiring.norms else arch.hidden)
        self.taps = (target.arch.num_layers,)
        self._fc = weights.linear({wiring.fc: arch.hidden}, 2 * arch.hidden, bias=wiring.fc_bias)
        self._embedding_norm, self._norm = (
            weights.norm(name, arch.hidden, arch.eps) if wiring.norms else None
            for name in ("embedding_layernorm", "pre_lm_head_layernorm")
        )
        weights.finish()

    def merge(self, features: list[Tensor]) -> Tensor:
        return features[0]

    def enter(self, embedded: Tensor, hidden: Tensor) -> tuple[Tensor, Tensor | None]:
        both = torch.cat([self._normed(embedded, self._embedding_norm), hidden], 1)
        return self._fc(both), None

    def predict(self, state: Tensor) -> tuple[Tensor, Tensor]:
        hidden = self._normed(state, self._norm)
        return self._logits(hidden), hidden

    def reads(self, depth: int) -> Reads:
        return super().reads(depth) + self._fc.reads * depth


class Eagle3(_Eagle):
    """Reads several of the target's layers. The embedding feeds attention, and never joins the residual stream."""

    def __init__(self, weights: Weights, wiring: Eagle3Wiring, target: Model) -> None:
        arch, first, tapped = wiring.arch, wiring.prefixes[0], target.arch.hidden
        super().__init__(weights, arch, target, wiring.prefixes, 2 * arch.hidden, wiring.vocabulary)
        self._wiring = wiring
        self._embedding_norm, self._hidden_norm, self._norm = (
            weights.norm(name, arch.hidden, arch.eps)
            for name in (f"{first}.input_layernorm", f"{first}.hidden_norm", "norm")
        )
        self.taps = wiring.taps or (target.arch.num_layers,)
        self._fc: Projection | None = None
        if wiring.taps:
            count = len(wiring.taps)
            self._tap_norms = [
                weights.norm(f"fc_norm.{at}", tapped, arch.eps) if wiring.fc_norm else None for at in range(count)
            ]
            norm = weights.norm("input_norm", count * tapped, arch.eps) if wiring.norm_before_fc else None
            self._fc = weights.linear({"fc": arch.hidden}, count * tapped, bias=weights.has("fc.bias"), norm=norm)
        weights.finish(ignoring=("d2t", "t2d", "fc.weight"))

    def merge(self, features: list[Tensor]) -> Tensor:
        if self._fc is None:
            return features[0]
        return self._fc(torch.cat(list(map(self._normed, features, self._tap_norms)), 1))

    def enter(self, embedded: Tensor, hidden: Tensor) -> tuple[Tensor, Tensor | None]:
        normed = self._ops.rms_norm(hidden, self._hidden_norm)
        both = torch.cat([self._ops.rms_norm(embedded, self._embedding_norm), normed], 1)
        return normed if self._wiring.norm_before_residual else hidden, both

    def predict(self, state: Tensor) -> tuple[Tensor, Tensor]:
        normed = self._ops.rms_norm(state, self._norm)
        return self._logits(normed), normed if self._wiring.norm_output else state

    def reads(self, depth: int) -> Reads:
        return super().reads(depth) + (self._fc.reads if self._fc else Reads())
