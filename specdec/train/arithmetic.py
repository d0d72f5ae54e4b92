"""The type that training computes in. Parameters and the optimiser stay in float32."""

from contextlib import AbstractContextManager, nullcontext

import torch

import hal

_FIRST_SCALE, _STEPS_TO_DOUBLE = 2.0**12, 200


class Arithmetic:
    def __init__(self, device: torch.device, dtype: torch.dtype = torch.float32) -> None:
        self._device, self.dtype = device, dtype
        # Small gradients would vanish in float16, so the loss is multiplied by this, and the gradients divided.
        self.loss_scale = _FIRST_SCALE if dtype == torch.float16 else 1.0
        self._good_steps = 0

    @classmethod
    def on(cls, backend: hal.Backend, answered_in: torch.dtype) -> "Arithmetic":
        """The target's own 16-bit type, unless the device is the host, whose products are fastest in float32."""
        can, kind = backend.capabilities, backend.device.type
        narrow = answered_in in (torch.bfloat16, torch.float16) and answered_in in can.dtypes and not can.free_reads
        casts = hasattr(torch, kind) and torch.amp.is_autocast_available(kind)
        return cls(backend.device, answered_in if narrow and casts else torch.float32)

    def autocast(self) -> AbstractContextManager[object]:
        return nullcontext() if self.dtype == torch.float32 else torch.autocast(self._device.type, self.dtype)

    def back_off(self) -> bool:
        """After a gradient that is not finite: whether a smaller scale may mend it."""
        if self.loss_scale <= 1:
            return False
        self.loss_scale, self._good_steps = self.loss_scale / 4, 0
        return True

    def went_well(self) -> None:
        self._good_steps += 1
        if self.dtype == torch.float16 and self._good_steps % _STEPS_TO_DOUBLE == 0:
            self.loss_scale *= 2
