"""The records that ops take. Their tensors are on the backend's device unless a field says otherwise.

A "wide" tensor is float32, or float64 in a float64 model.
"""

import math
from dataclasses import dataclass, field
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn import functional

from hal.errors import HalError, unknown


@dataclass(frozen=True)
class Norm:
    """An RMS norm over the last dimension."""

    weight: Tensor
    eps: float


@dataclass(frozen=True, kw_only=True)
class Quantization:
    """How to read a weight that holds codes, one in each int8: weight = value(code) * scale + offset.

    An `int` code is its own value, from -2**(bits - 1) up. `e4m3` and `e2m1` codes are those floats' bits.

    In a 16-bit model a backend may round a layer's inputs, if it does so alike at every number of tokens: to int8 with
    a scale for every 32 channels or, given `activations`, to the codes' own kind with one for each token or more.
    """

    BITS: ClassVar[dict[str, int]] = {"int4": 4, "int5": 5, "int6": 6, "int8": 8, "e4m3": 8, "e2m1": 4}

    kind: str  # a key of BITS
    group: int  # consecutive inputs that share a scale, at most all of them; a row's last group may be short
    scales: Tensor  # (..., outputs, groups) float32, of either sign
    offsets: Tensor | None = None  # like `scales`; only with `int` codes
    dtype: torch.dtype  # the model's
    activations: bool = False  # the weights were made for 8-bit inputs; only with `int8` and `e4m3` codes

    def expand(self, codes: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        """The weight, in `dtype` or the model's."""
        weight, whole = _values(codes, self.kind), codes.shape[-1] // self.group
        full, short = weight.tensor_split([whole * self.group], -1)
        parts = (full.unflatten(-1, (whole, self.group)), slice(whole)), (short[..., None, :], slice(whole, None))
        for part, own in parts[: 1 + bool(short.numel())]:
            part.mul_(self.scales[..., own, None])
            if self.offsets is not None:
                part.add_(self.offsets[..., own, None])
        return weight.to(dtype or self.dtype)


def _values(codes: Tensor, kind: str) -> Tensor:
    if kind == "e4m3":
        return codes.view(torch.float8_e4m3fn).float()
    if kind == "e2m1":  # by arithmetic, since a table could not be uploaded inside a graph
        exponent, half = (codes >> 1 & 3).float(), (codes & 1).float() / 2
        return torch.where(exponent == 0, half, (1 + half) * torch.exp2(exponent - 1)) * (1 - (codes >> 2 & 2))
    return codes.float()


@dataclass(frozen=True)
class Activation:
    """A function f of a layer's outputs or, in a gated layer, f(min(gate, limit)) * (clamp(up, limit) + shift)."""

    KINDS: ClassVar[tuple[str, ...]] = ("silu", "gelu_tanh", "relu2")

    kind: str  # one of KINDS; `relu2` is the square of ReLU
    slope: float = field(default=1.0, kw_only=True)  # only for `silu`, which is x * sigmoid(slope * x)
    limit: float = field(default=math.inf, kw_only=True)  # this and `shift` only in a gated layer
    shift: float = field(default=0.0, kw_only=True)

    def __post_init__(self) -> None:
        if self.kind not in self.KINDS:
            raise HalError(unknown("activation", self.kind, self.KINDS))

    def __call__(self, y: Tensor, gated: bool) -> Tensor:
        """(tokens, outputs), or (tokens, [gate ; up]) if `gated`."""
        if not gated:
            return self._function(y)
        gate, up = y.chunk(2, -1)
        if self.limit < math.inf:
            gate, up = gate.clamp(max=self.limit), up.clamp(-self.limit, self.limit)
        return self._function(gate) * (up + self.shift if self.shift else up)

    def _function(self, x: Tensor) -> Tensor:
        if self.kind == "gelu_tanh":
            return functional.gelu(x, approximate="tanh")
        if self.kind == "relu2":
            return x.relu().square()
        return functional.silu(x) if self.slope == 1 else x * (self.slope * x).sigmoid()


@dataclass(frozen=True)
class Linear:
    """A projection with what can be fused around it. After `Ops.pack` only that backend knows the layout."""

    weight: Tensor  # (outputs, inputs)
    bias: Tensor | None = None
    norm: Norm | None = None  # applied to the input
    gated: bool = False  # the outputs are [gate ; up], and the result is silu(gate) * up
    quantization: Quantization | None = field(default=None, kw_only=True)  # comes with the feature `quantized`
    # With the feature `activation`: in place of the gate's SiLU or, in a layer that is not gated, on its outputs.
    activation: Activation | None = field(default=None, kw_only=True)


@dataclass(frozen=True)
class Router:
    """Chooses experts by softmax or, given a `bias`, by sigmoid."""

    EPS: ClassVar[float] = 1e-20  # added to the sum that renormalises

    weight: Tensor  # (experts, hidden)
    count: int  # experts a token
    renormalise: bool = False  # a token's shares sum to one, before `scale`
    bias: Tensor | None = None  # (experts,), wide: counts in the choice, and not in the shares
    groups: int = 1  # runs of experts, ranked by the sum of their best two
    kept_groups: int = 1  # the choice is among this many of them
    scale: float = 1.0
    logit_bias: Tensor | None = field(default=None, kw_only=True)  # (experts,), wide; with the feature `router_bias`


@dataclass(frozen=True)
class Experts:
    """MLPs of one shape. After `Ops.pack_experts` only that backend knows the layout."""

    gate_up: Tensor  # (experts, [gate ; up], hidden)
    down: Tensor  # (experts, hidden, intermediate)
    # With the feature `quantized_experts` both are set, and their kinds may differ.
    gate_up_quantization: Quantization | None = field(default=None, kw_only=True)
    down_quantization: Quantization | None = field(default=None, kw_only=True)
    # With the feature `expert_activation`, as on `Linear`. Unless `gated`, there is one, and `gate_up` is only `up`.
    activation: Activation | None = field(default=None, kw_only=True)
    gated: bool = field(default=True, kw_only=True)
    # With the feature `expert_bias` both are set, each (experts, its matrix's outputs).
    gate_up_bias: Tensor | None = field(default=None, kw_only=True)
    down_bias: Tensor | None = field(default=None, kw_only=True)


@dataclass(frozen=True)
class Conv:
    """A causal depthwise convolution."""

    weight: Tensor  # (taps, channels), two taps or more; the last meets the current token
    bias: Tensor | None = None


@dataclass(frozen=True)
class StateSpace:
    """The parameters of Mamba's scan."""

    norms: tuple[Norm, Norm, Norm]  # of the low-rank step, B and C
    step_weight: Tensor  # (channels, rank)
    step_bias: Tensor  # (channels,), wide
    rates: Tensor  # A: (channels, state size), wide and negative
    skip: Tensor  # D: (channels,), wide


@dataclass(frozen=True)
class Mamba2:
    """The parameters of Mamba-2's scan."""

    step_bias: Tensor  # (heads,), wide
    rates: Tensor  # A: (heads,), wide and negative
    skip: Tensor  # D: (heads,), wide
    norm: Norm  # of each group's gated output, with a weight for every channel of every group
    step_limits: tuple[float, float] = (0.0, math.inf)  # of a step after its softplus; float32 can hold both


@dataclass(frozen=True)
class DeltaRule:
    """The parameters of the gated delta rule."""

    EPS: ClassVar[float] = 1e-6  # added to the squared length of each query and key

    step_bias: Tensor  # (heads,), wide
    rates: Tensor  # (heads,), wide and negative
    norm: Norm  # of each head's output


@dataclass(frozen=True)
class KVCache:
    """One layer's pages, each (blocks, block size, KV heads, head size) with any strides. Block 0 is scratch."""

    keys: Tensor
    values: Tensor
    # With the feature `fp8_cache`, pages may be float8_e4m3fn. They then hold keys and values over these two numbers.
    scales: tuple[float, float] | None = field(default=None, kw_only=True)


# Rows of [latent ; turned key] or, split, the latents and the keys. Each is (blocks, block size, channels).
LatentCache = Tensor | tuple[Tensor, Tensor]


@dataclass(frozen=True)
class Spans:
    """The rows of a ragged call, in which each request has a count of its own. It comes with the feature `ragged`.

    Request b has rows `offsets[b]` up to `offsets[b + 1]`, and padding has none. Rows before the first offset or from
    the last on are no request's: they may hold NaN, and attention and the recurrences give zeros for them.
    """

    offsets: Tensor  # (requests + 1,) int32, never falling
    longest: int  # no request has more rows
    host: tuple[int, ...] | None = None  # `offsets` on the host, or None in a graph


@dataclass(frozen=True)
class Batch:
    """Where a call's tokens sit in the cache. They are a rectangle: `width` consecutive tokens a request.

    Token j of request b is row `b * width + j`, and has index `lengths[b] - width + j` in its sequence. Padding
    has valid lengths and table entries too, and writes to the scratch block, the only place where slots repeat.

    With `spans`, a request's rows are those given there, the last has index `lengths[b] - 1`, and `width` is
    `spans.longest`. Every row still has a cache slot, and is written to it. `mirror` is set wherever `spans.host` is.
    """

    width: int
    block_table: Tensor  # (requests, blocks) int32, contiguous; 0 past a request's own blocks
    lengths: Tensor  # (requests,) int32, counting this pass's tokens; within the table's capacity
    cache_slots: Tensor  # (requests * width,) int64: block * block size + offset
    mirror: Tensor | None = None  # (requests,) on the host; the caller rewrites it before each replay
    mirror_offset: int = 0  # lengths = mirror + mirror_offset
    spans: Spans | None = field(default=None, kw_only=True)

    def host_lengths(self) -> list[int]:
        """`lengths` as they now stand, without asking the device. Call it again for every replay."""
        if self.mirror is None:
            raise HalError("This batch has no host lengths: a backend that reads them cannot declare `overlap`.")
        return [length + self.mirror_offset for length in self.mirror.tolist()]


@dataclass(frozen=True)
class SamplingState:
    """Every request's sampling options and history, in contiguous tables indexed by slot."""

    IN_PROMPT: ClassVar[int] = 1
    STOPS: ClassVar[int] = 2
    SMALL_TOP_K: ClassVar[int] = 128

    # (slots,) int64
    lengths: Tensor  # committed tokens, prompt included
    prompt_lengths: Tensor
    min_tokens: Tensor  # tokens flagged STOPS are banned before this many outputs
    seed_low: Tensor  # the two halves of the noise key, each below 2**32
    seed_high: Tensor
    top_k: Tensor  # 0 is off
    # (slots,) float32
    temperature: Tensor  # 0 is greedy
    top_p: Tensor  # 1 is off
    min_p: Tensor  # 0 is off
    repetition_penalty: Tensor
    frequency_penalty: Tensor
    presence_penalty: Tensor
    # (slots, target vocabulary)
    counts: Tensor  # int32: how often each token is among the committed outputs
    flags: Tensor  # int8: IN_PROMPT | STOPS
    bias: Tensor  # float32
