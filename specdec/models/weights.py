"""Handing a checkpoint's tensors to a model, checking each name and shape.

A model is first built on the meta device, which finds every missing, unused or misshapen tensor and counts their
bytes without reading any.
"""

import math
import re
from collections.abc import Mapping, Sequence
from functools import partial

import torch
from torch import Tensor

import hal
from specdec.errors import SpecdecError
from specdec.models.checkpoint.codes import Codes, Scheme
from specdec.models.checkpoint.formats.smoothing import FOLDED_BIAS
from specdec.models.checkpoint.tensors import Stored
from specdec.models.context import BuildContext
from specdec.models.matrices.dummy import dummy
from specdec.models.matrices.matrix import Matrix, joined, saving
from specdec.models.matrices.packing import Projection, project
from specdec.models.matrices.reading import read_codes, read_values
from specdec.models.matrices.rounding import Rounding
from specdec.models.sharding import Share, Size

_HOST = torch.device("cpu")
# Saved beside the weights by older versions and by trainers. Each follows from the config, or scales activations or
# a cache that need not be quantized.
_BUFFERS = re.compile(
    r"(^|\.)((rotary_emb|rotary_pos_emb)\.\w*(inv_freq|cos|sin)\w*|position_ids|causal_mask|masked_bias"
    r"|(self_)?attn\.bias|_extra_state|input_scale|(k|v|kv)_scale)$"
)
_STACKED = re.compile(r"(?<=\.experts\.)(gate|up|down)(_up)?_proj$")


class Weights:
    """One model's tensors. With no `stored` tensors they are random, seeded by name and alike on every device."""

    def __init__(
        self,
        name: str,
        stored: Mapping[str, Stored] | None,
        context: BuildContext,
        dummy_std: float,
        norm_offset: float = 0,
        rounding: Rounding | None = None,
    ) -> None:
        self.context = context
        self._name = name
        self._stored, self.is_dummy = stored, stored is None
        self._unused = {key for key in stored or () if not _BUFFERS.search(key)}
        self._dummy_std, self._rounding = dummy_std, rounding
        self._norm_offset = norm_offset

    def has(self, name: str, dummy: bool = False) -> bool:
        """Whether an optional tensor is there. `dummy` is the answer for random weights."""
        return dummy if self._stored is None else name in self._stored

    def take(self, name: str, *sizes: Size, dtype: torch.dtype | None = None) -> Tensor:
        """A tensor on the device. It must hold floats, and gets the context's dtype, unless `dtype` is given.

        One of `sizes` may be a share, and only that much is read.
        """
        shares = [Share.of(size) for size in sizes]
        own = tuple(map(len, shares))
        self._check(name, shares, floats=dtype is None)
        device, dtype = self.context.device, dtype or self.context.dtype
        self.context.on_take(math.prod(own) * dtype.itemsize)
        if device.type == "meta":
            return torch.empty(own, dtype=dtype, device=device)
        tensor = read_values(self._source(name, shares, device, dtype), shares)
        return tensor.to(device, dtype, copy=self._stored is not None and not any(each.partial for each in shares))

    def take_wide(self, name: str, *shape: Size, dummy_mean: float = 0) -> Tensor:
        tensor = self.take(name, *shape, dtype=self.context.wide)
        return tensor + dummy_mean if self._stored is None and not tensor.is_meta else tensor

    def norm(self, name: str, size: int, eps: float, offset: float | None = None) -> hal.Norm:
        """Its gain is the stored weight plus `offset`, or else plus the model's."""
        weight, offset = self.take(f"{name}.weight", size), self._norm_offset if offset is None else offset
        return hal.Norm(weight + offset if offset and self._stored and not weight.is_meta else weight, eps)

    def matrix(self, name: str, *sizes: Size, rounded: bool = True) -> Matrix:
        """As for `take`, but not yet read. Unless it may be `rounded`, it is quantized only if it is stored so."""
        shares = [Share.of(size) for size in sizes]
        self._check(name, shares, floats=True)
        shape, values = tuple(map(len, shares)), partial(self.take, name, *sizes)
        if not (scheme := self._scheme(name, shares[-1].whole, rounded)):
            return Matrix(shape, values)
        saved = saving(shape, scheme, self.context.dtype)
        if scheme.group and shares[-1].splits(scheme.group):
            if scheme.kind != "e4m3":
                raise self.context.group.split_group(f"{name} in {self._name}", shares[-1].whole, scheme.group)
            return Matrix(shape, values, saving=saved)  # FP8 in blocks can be shared in any way, at this price
        if not (self._stored and self._stored[name].codes):
            values = partial(self._rounded_values, name, shares, scheme)
        return Matrix(shape, values, scheme, partial(self._codes, name, shares, scheme, self.context.device), saved)

    def inner_share(self, down: str, inner: int) -> Share:
        """Of an MLP's width: whole groups of the inputs of its matrix `down`, if every rank can have one."""
        scheme = self._scheme(down, inner, rounded=True)
        return self.context.group.channels(inner, (scheme and scheme.group) or 1)

    def linear(
        self,
        parts: Mapping[str, Size],
        inputs: Size,
        *,
        bias: bool = False,
        norm: hal.Norm | None = None,
        gated: bool = False,
        activation: hal.Activation | None = None,
        rounded: bool = True,
    ) -> Projection:
        """One packed projection from `parts`, which maps each module's name to its outputs.

        Given a share of its inputs, it yields a partial sum, and is to be called through `Group.summed`.
        """
        matrices = [self.matrix(f"{name}.weight", outputs, inputs, rounded=rounded) for name, outputs in parts.items()]
        role = FOLDED_BIAS if self.has(f"{next(iter(parts))}.{FOLDED_BIAS}") else "bias" if bias else None
        offset = joined([self.take(f"{name}.{role}", outputs) for name, outputs in parts.items()]) if role else None
        if offset is not None and isinstance(inputs, Share):
            offset = self.context.group.once(offset)
        return project(self.context, matrices, offset, norm, gated, activation)

    def cache_scale(self, name: str) -> float:
        """That of an FP8 cache's keys or values: 1 if there is none, and the largest if there is one for each head."""
        if not self._stored or name not in self._stored:
            return 1.0
        scales = self._stored[name].read().float()
        if not (scales.numel() and scales.isfinite().all() and scales.min() > 0):
            raise SpecdecError(f"{name} in {self._name} must be finite and positive, to scale an FP8 cache.")
        return float(scales.max())

    def finish(self, ignoring: Sequence[str] = ()) -> None:
        """A tensor that nothing took means that the model is not the one its config describes."""
        stored = self._stored or {}
        left = {name: stored[name] for name in self._unused.difference(ignoring) if not stored[name].optional}
        if unused := sorted(each.alias or name for name, each in left.items() if not _is_zero_bias(name, each)):
            more = f" and {len(unused) - 3} more" if len(unused) > 3 else ""
            raise SpecdecError(
                f"{self._name} holds tensors that its config does not call for: {', '.join(unused[:3])}{more}."
            )

    def _check(self, name: str, shares: Sequence[Share], floats: bool) -> None:
        if self._stored is None:
            return
        if name not in self._stored:
            raise SpecdecError(f"{self._name} is missing the tensor {name}.")
        stored, shape = self._stored[name], tuple(share.whole for share in shares)
        title = f"{stored.alias or name} in {self._name}"
        if floats and not stored.is_float:
            raise SpecdecError(
                f"{title} is {stored.dtype}: quantized weights are not supported unless the config declares them."
            )
        if stored.shape != shape:
            raise SpecdecError(f"{title} has shape {stored.shape}, but its config calls for {shape}.")
        self._unused.discard(name)

    def _source(self, name: str, shares: Sequence[Share], device: torch.device, dtype: torch.dtype) -> Stored:
        if self._stored is not None:
            return self._stored[name]
        return dummy(name, tuple(share.whole for share in shares), self._dummy_std, device, dtype)

    def _scheme(self, name: str, inputs: int, rounded: bool) -> Scheme | None:
        if self._stored and name in self._stored and (codes := self._stored[name].codes):
            return codes.scheme
        module = _STACKED.sub(r"0.\1_proj", name.removesuffix(".weight"))  # a config names experts one by one
        return self._rounding(module, inputs) if rounded and self._rounding else None

    def _codes(self, name: str, shares: Sequence[Share], scheme: Scheme, device: torch.device) -> Codes:
        return read_codes(self._source(name, shares, device, torch.float32), shares, scheme, device)

    def _rounded_values(self, name: str, shares: Sequence[Share], scheme: Scheme) -> Tensor:
        """On the host, since a device that takes no codes may lack their types too."""
        context, shape = self.context, tuple(map(len, shares))
        context.on_take(math.prod(shape) * context.dtype.itemsize)
        if context.device.type == "meta":
            return torch.empty(shape, dtype=context.dtype, device=context.device)
        return self._codes(name, shares, scheme, _HOST).expanded(scheme, context.dtype).to(context.device)


def _is_zero_bias(name: str, stored: Stored) -> bool:
    return name.endswith(".bias") and stored.is_float and len(stored.shape) == 1 and not stored.read().any()
