"""Speculative decoding on any device that has a `hal` backend."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from specdec.errors import SpecdecError

if TYPE_CHECKING:
    from specdec.llm import LLM
    from specdec.sampling import SamplingParams

__all__ = ["LLM", "SamplingParams", "SpecdecError"]

# Loaded on first use, so that `specdec --help` and the pytest plugin need not import torch.
_LAZY = {"LLM": "specdec.llm", "SamplingParams": "specdec.sampling"}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'specdec' has no attribute {name!r}")
    return getattr(import_module(_LAZY[name]), name)
