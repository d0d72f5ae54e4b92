"""Handing a checkpoint's tensors to a model, checking each name and shape.

A model is built twice. The first build is on the meta device: it finds every missing, unused or misshapen
tensor and counts their bytes without reading any.
"""

import math
import re
import zlib
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

import hal
from specdec.errors import SpecdecError
from specdec.models.checkpoint.tensors import Stored
from specdec.models.context import BuildContext
from specdec.models.sharding import Share, Size

_DUMMY_PERIOD = 262_139  # a prime, so that no two rows of a real-sized matrix repeat
# Saved beside the weights by older versions and by trainers. Each follows from the config, or scales activations or
# a cache that we do not quantize.
_BUFFERS = re.compile(
    r"(^|\.)((rotary_emb|rotary_pos_emb)\.\w*(inv_freq|cos|sin)\w*|position_ids|causal_mask|masked_bias"
    r"|(self_)?attn\.bias|_extra_state|input_scale|(k|v|kv)_scale)$"
)


class Weights:
    """One model's tensors. With no `stored` tensors they are random, seeded by name and alike on every device."""

    def __init__(
        self,
        name: str,
        stored: Mapping[str, Stored] | None,
        context: BuildContext,
        dummy_std: float,
        norm_offset: float = 0,
    ) -> None:
        self.context = context
        self._name = name
        self._stored = stored
        self._unused = {key for key in stored or () if not _BUFFERS.search(key)}
        self._dummy_std = dummy_std
        self._norm_offset = 0 if stored is None or context.device.type == "meta" else norm_offset

    def has(self, name: str, dummy: bool = False) -> bool:
        """Whether an optional tensor is there. `dummy` is the answer for random weights."""
        return dummy if self._stored is None else name in self._stored

    def take(self, name: str, *sizes: Size, dtype: torch.dtype | None = None) -> Tensor:
        """A tensor on the device. It must hold floats, and gets the context's dtype, unless `dtype` is given.

        One of `sizes` may be a share, and only that much is read.
        """
        shares = [Share.of(size) for size in sizes]
        shape, own = tuple(share.whole for share in shares), tuple(map(len, shares))
        stored = None if self._stored is None else self._checked(name, shape, floats=dtype is None)
        device, dtype = self.context.device, dtype or self.context.dtype
        self.context.on_take(math.prod(own) * dtype.itemsize)
        if device.type == "meta":
            return torch.empty(own, dtype=dtype, device=device)
        if own == shape:
            return stored.read().to(device, dtype, copy=True) if stored else self._dummy(name, shape, dtype)
        read = stored.part if stored else self._dummy(name, shape, dtype).__getitem__
        dim = next(dim for dim, share in enumerate(shares) if share.partial)
        whole = tuple(slice(0, size) for size in shape)
        parts = [read((*whole[:dim], slice(run.start, run.stop), *whole[dim + 1 :])) for run in shares[dim].runs]
        return torch.cat(parts, dim).to(device, dtype)

    def take_wide(self, name: str, *shape: int, dummy_mean: float = 0) -> Tensor:
        tensor = self.take(name, *shape, dtype=self.context.wide)
        return tensor + dummy_mean if self._stored is None and not tensor.is_meta else tensor

    def norm(self, name: str, size: int, eps: float) -> hal.Norm:
        weight = self.take(f"{name}.weight", size)
        return hal.Norm(weight + self._norm_offset if self._norm_offset else weight, eps)

    def linear(
        self,
        parts: Mapping[str, Size],
        inputs: Size,
        *,
        bias: bool = False,
        norm: hal.Norm | None = None,
        gated: bool = False,
    ) -> hal.Linear:
        """One packed projection from `parts`, which maps each module's name to its outputs.

        Given a share of its inputs, it yields a partial sum, and is to be called through `Group.summed`.
        """
        weight = joined([self.take(f"{name}.weight", outputs, inputs) for name, outputs in parts.items()])
        offset = joined([self.take(f"{name}.bias", outputs) for name, outputs in parts.items()]) if bias else None
        if offset is not None and isinstance(inputs, Share):
            offset = self.context.group.once(offset)
        return self.context.ops.pack(hal.Linear(weight, offset, norm, gated))

    def finish(self, ignoring: Sequence[str] = ()) -> None:
        """A tensor that nothing took means that the model is not the one its config describes."""
        stored = self._stored or {}
        left = {name: stored[name] for name in self._unused.difference(ignoring)}
        if unused := sorted(each.alias or name for name, each in left.items() if not _is_zero_bias(name, each)):
            more = f" and {len(unused) - 3} more" if len(unused) > 3 else ""
            raise SpecdecError(
                f"{self._name} holds tensors that its config does not call for: {', '.join(unused[:3])}{more}."
            )

    def _checked(self, name: str, shape: tuple[int, ...], floats: bool) -> Stored:
        if not self._stored or name not in self._stored:
            raise SpecdecError(f"{self._name} is missing the tensor {name}.")
        stored = self._stored[name]
        title = f"{stored.alias or name} in {self._name}"
        if floats and not stored.is_float:
            raise SpecdecError(
                f"{title} is {stored.dtype}: quantized weights are not supported, but for FP8 in blocks that the "
                "config declares."
            )
        if stored.shape != shape:
            raise SpecdecError(f"{title} has shape {stored.shape}, but its config calls for {shape}.")
        self._unused.discard(name)
        return stored

    def _dummy(self, name: str, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        count = math.prod(shape)
        noise = torch.randn(
            min(count, _DUMMY_PERIOD), generator=torch.Generator().manual_seed(zlib.crc32(name.encode()))
        )
        values = noise * self._dummy_std + ("norm" in name)
        return values.to(self.context.device, dtype).repeat(-(-count // len(values)))[:count].view(shape)


def _is_zero_bias(name: str, stored: Stored) -> bool:
    return name.endswith(".bias") and stored.is_float and len(stored.shape) == 1 and not stored.read().any()


def joined(parts: list[Tensor]) -> Tensor:
    if parts[0].is_meta:  # `cat` on this device imports torch's compiler, which takes seconds
        return parts[0].new_empty(sum(map(len, parts)), *parts[0].shape[1:])
    return parts[0] if len(parts) == 1 else torch.cat(parts)
