"""What the loader needs to know of a family of models."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

from specdec.models.architecture import Architecture
from specdec.models.checkpoint.tensors import Stored
from specdec.models.families.mtp import MtpLayout
from specdec.models.protocol import Model
from specdec.models.vision.tower import Vision
from specdec.models.weights import Weights


class Family(ABC):
    """One checkpoint's config, as its family reads it. Whatever the constructor raises is reported as a bad config."""

    arch: Architecture
    shardable = False  # every layer that it builds takes its share from `BuildContext.group`
    vision: Vision | None = None  # `build` is shown neither its tensors nor those of `mtp`
    mtp: MtpLayout | None = None
    why_general: str | None = None  # why transformers' code runs it, if it does
    tappable = True  # heads can read each layer's input
    uncapturable: str | None = None  # what in its code no graph can hold
    has_graphs = True  # around that, in pieces

    @classmethod
    def respelt(cls, raw: dict[str, Any]) -> dict[str, Any]:
        """A config.json in the spelling that transformers reads."""
        return raw

    @abstractmethod
    def __init__(self, config: Any) -> None:
        """`config` is transformers' own config object."""

    def converted(self, stored: Mapping[str, Stored]) -> Mapping[str, Stored]:
        """A checkpoint's tensors, before they get their standard names."""
        return stored

    def renamed(self, name: str) -> str | None:
        """From a tensor's standard name, the one that `build` and `mtp` know it by. None leaves it out."""
        return name

    def listed_as(self, module: str) -> str:
        """A module's name in the lists of a quantization config."""
        return module

    @abstractmethod
    def build(self, weights: Weights) -> Model:
        """Take the model's tensors, and `finish` them."""
