"""Finding graph bugs without a device, by tracing what a function asks of PyTorch."""

from hal.sanitizer.sanitizer import Sanitizer

__all__ = ["Sanitizer"]
