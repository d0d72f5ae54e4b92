"""Modules that stand in a transformers model for its own, and call our ops."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

import hal
from specdec.models.context import BuildContext
from specdec.models.general.classes import Anatomy
from specdec.models.general.probes import SILU, MlpForm, NormForm
from specdec.models.layers.vocabulary import Embedding, OutputHead
from specdec.models.matrices.matrix import Matrix, fused, stacked
from specdec.models.matrices.packing import pack_experts, project
from specdec.models.reads import Reads
from specdec.models.sharding import Size
from specdec.models.weights import Weights

_ROUTER = re.compile(r"(gate|router)(\.|$)")
_NARROWEST_ROUNDED = 16
_MOST_ROUTED = 1024  # a layer with such a name and more outputs is no router


class Rowwise(nn.Module):
    """A function of (tokens, channels), for inputs of any shape."""

    def __init__(self, context: BuildContext, function: Callable[[Tensor], Tensor], like: Any = None) -> None:
        """`like` is the module that it replaces, whose weight's shape, dtype and device a model may ask for."""
        super().__init__()
        self._function, self._dtype = function, context.dtype
        if hasattr(like, "weight"):
            self.weight = torch.empty((), dtype=context.dtype, device=context.device).expand(like.weight.shape)

    def forward(self, x: Tensor) -> Tensor:
        return self._function(_rows(x, self._dtype)).view(*x.shape[:-1], -1)


class Lookup(Rowwise):
    """The token embedding."""

    def __init__(self, context: BuildContext, table: Embedding, scale: float, like: Any) -> None:
        super().__init__(context, table.__getitem__, like)
        self._scale = float(torch.tensor(scale, dtype=context.dtype))  # rounded, as transformers has it

    def forward(self, tokens: Tensor) -> Tensor:
        rows = self._function(tokens.flatten()).view(*tokens.shape, -1)
        return rows if self._scale == 1 else rows * self._scale


class Head:
    def __init__(self, head: OutputHead, bias: Tensor | None) -> None:
        self._head, self._bias = head, bias

    def __call__(self, hidden: Tensor) -> Tensor:
        return self._head(hidden) if self._bias is None else self._head(hidden) + self._bias


class Siblings:
    """Linear layers that read one input. The first to be called runs them all as one product."""

    def __init__(self, weights: Weights, layers: dict[str, Any]) -> None:
        """`layers` are transformers' own, by their standard names."""
        self._dtype, self.sizes = weights.context.dtype, [linear_shape(layer)[0] for layer in layers.values()]
        matrices = [
            weights.matrix(f"{name}.weight", *linear_shape(layer), rounded=_may_be_rounded(name, layer))
            for name, layer in layers.items()
        ]
        biases = [
            None if layer.bias is None else weights.take(f"{name}.bias", size)
            for (name, layer), size in zip(layers.items(), self.sizes, strict=True)
        ]
        self._projection = project(weights.context, matrices, _joined_biases(biases, self.sizes))
        self.reads = self._projection.reads
        self._input: Tensor | None = None
        self._waiting: dict[int, Tensor] = {}

    def __call__(self, at: int, x: Tensor) -> Tensor:
        if x is not self._input or at not in self._waiting:
            self._waiting = dict(enumerate(self._projection(_rows(x, self._dtype)).split(self.sizes, 1)))
        own = self._waiting.pop(at)
        self._input = x if self._waiting else None
        return own.contiguous().view(*x.shape[:-1], -1)


class Sibling(Rowwise):
    def __init__(self, context: BuildContext, siblings: Siblings, at: int, like: Any) -> None:
        super().__init__(context, siblings, like)  # type: ignore[arg-type]
        self._siblings, self._at = siblings, at

    def forward(self, x: Tensor) -> Tensor:
        return self._siblings(self._at, x)


class Norm:
    def __init__(self, weights: Weights, name: str, size: int, form: NormForm) -> None:
        self._ops, self._norm = weights.context.ops, weights.norm(name, size, form.eps, form.offset)

    def __call__(self, x: Tensor) -> Tensor:
        return self._ops.rms_norm(x, self._norm)


class Mlp:
    """Ranks split its width."""

    def __init__(self, weights: Weights, model: Any, anatomy: Anatomy, form: MlpForm) -> None:
        down, first = model.get_submodule(form.down), model.get_submodule(form.first[0])
        (hidden, inner), name = linear_shape(down), anatomy.name(form.down)
        own = weights.inner_share(f"{name}.weight", inner)
        outputs = own + own if form.gated and len(form.first) == 1 else own
        self._first = weights.linear(
            {anatomy.name(path): outputs for path in form.first},
            hidden,
            bias=first.bias is not None,
            gated=form.gated,
            activation=_unless_usual(form.activation, form.gated),
        )
        self._down = weights.linear({name: hidden}, own, bias=down.bias is not None)
        self._group = weights.context.group
        self.reads, self.activations = self._first.reads + self._down.reads, 4 * len(own)

    def __call__(self, x: Tensor) -> Tensor:
        return self._group.summed(self._down, self._first(x))


class Experts(nn.Module):
    """The model's own router chooses. Ranks split each expert's width."""

    def __init__(self, weights: Weights, name: str, module: Any, activation: hal.Activation) -> None:
        super().__init__()
        self._context = context = weights.context
        count, hidden, inner = module.down_proj.shape
        hidden, inner = (inner, hidden) if module.is_transposed else (hidden, inner)
        first, down = f"{name}.{'gate_up' if module.has_gate else 'up'}_proj", f"{name}.down_proj"
        apart = weights.has(f"{down}.0.0")
        own = weights.inner_share(f"{down}.0.0" if apart else down, inner)
        parts = [own] * (1 + module.has_gate)
        both = own + own if module.has_gate else own

        def matrix(stem: str, outputs: Sequence[Size], whole: Size, inputs: Size) -> Matrix:
            if not apart:
                return weights.matrix(stem, count, whole, inputs)
            outputs = outputs if weights.has(f"{stem}.0.{len(outputs) - 1}") else [whole]
            return stacked(
                [
                    fused([weights.matrix(f"{stem}.{at}.{part}", rows, inputs) for part, rows in enumerate(outputs)])
                    for at in range(count)
                ]
            )

        biases = None
        if module.has_bias:
            last = weights.take(f"{down}_bias", count, hidden)
            biases = weights.take(f"{first}_bias", count, both), torch.zeros_like(last) if context.group.rank else last
        matrices = matrix(first, parts, both, hidden), matrix(down, [hidden], hidden, own)
        self._layer, size = pack_experts(context, *matrices, _unless_usual(activation, module.has_gate), biases)
        self.num_experts, self.expert_reads = count, Reads(size // count)
        self.expert_activations = 3 * len(own) + 2 * hidden

    def forward(self, x: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        context = self._context
        # A router that has met NaN may choose anything, and a kernel would read outside the weights.
        chosen = top_k_index.to(torch.int32).clamp(0, self.num_experts - 1)
        routing = _rows(chosen, torch.int32), _rows(top_k_weights, context.wide)
        return context.group.summed(context.ops.experts, _rows(x, context.dtype), self._layer, *routing).view(x.shape)


def linear_shape(layer: Any) -> tuple[int, int]:
    """Outputs and inputs. GPT-2's `Conv1D` holds its weight the other way round."""
    return tuple(layer.weight.shape)[:: 1 if isinstance(layer, nn.Linear) else -1]


def _rows(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.reshape(-1, x.shape[-1]).to(dtype).contiguous()


def _unless_usual(activation: hal.Activation, gated: bool) -> hal.Activation | None:
    """A SiLU gate needs no op feature."""
    return None if gated and activation == SILU else activation


def _may_be_rounded(name: str, layer: Any) -> bool:
    """Routers and narrow layers are small, and much depends on each of their weights."""
    outputs, inputs = linear_shape(layer)
    return min(outputs, inputs) >= _NARROWEST_ROUNDED and not (_ROUTER.search(name) and outputs <= _MOST_ROUTED)


def _joined_biases(biases: Sequence[Tensor | None], sizes: Sequence[int]) -> Tensor | None:
    if (some := next((bias for bias in biases if bias is not None), None)) is None:
        return None
    return torch.cat([some.new_zeros(size) if bias is None else bias for bias, size in zip(biases, sizes, strict=True)])
