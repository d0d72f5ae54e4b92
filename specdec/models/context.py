"""What a model is built with."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

import hal
from specdec.models.architecture import Architecture
from specdec.models.sharding import Group


class OpFeatures:
    """Layers name the op features that they use, as they are built. `granted` is None before negotiation."""

    def __init__(self, granted: frozenset[str] | None = None) -> None:
        self.granted = granted
        self.required: set[str] = set()
        self.optional: set[str] = set()

    def require(self, name: str) -> None:
        """The answer depends on it. Where the backend lacks it, the reference runs."""
        self.required.add(name)

    def offers(self, name: str) -> bool:
        """It only buys speed. Where the backend lacks it, the layer does without."""
        self.optional.add(name)
        return self.granted is None or name in self.granted


@dataclass(frozen=True)
class BuildContext:
    """Where and how models are built."""

    ops: hal.Ops
    device: torch.device
    dtype: torch.dtype
    positions: int  # rows of each rotary table
    on_take: Callable[[int], None]  # told each tensor's bytes
    group: Group = Group()
    features: OpFeatures = field(default_factory=OpFeatures)
    fp8_cache: bool = False
    on_expand: Callable[[int], None] = lambda size: None  # told how many more bytes a matrix takes than as codes

    @property
    def wide(self) -> torch.dtype:
        """For what 16 bits would spoil."""
        return torch.promote_types(self.dtype, torch.float32)

    def rotary_table(self, arch: Architecture) -> Tensor:
        """(positions, [cos ; sin]) in float32."""
        if self.device.type == "meta":
            return torch.empty(0, device=self.device)
        angles = torch.arange(self.positions, dtype=torch.float32)[:, None] * arch.frequencies
        return (torch.cat([angles.cos(), angles.sin()], 1) * arch.rotary_scale).to(self.device)
