"""Naming the line of the user's program that is running."""

import linecache
import os
import sys
from functools import cache
from pathlib import Path
from types import FrameType
from typing import NamedTuple

import torch

from hal.errors import CaptureError

_HAL = Path(__file__).parents[1]
_PLUMBING = tuple(
    f"{folder}{os.sep}"
    for folder in (Path(torch.__file__).parent, *(_HAL / name for name in ("sanitizer", "tracing", "graphs", "ops")))
)
_STANDARD_LIBRARY = f"{Path(os.__file__).parent}{os.sep}"


class Line(NamedTuple):
    file: str
    number: int

    def __str__(self) -> str:
        return f"{self.file}:{self.number}"

    def error(self, problem: str) -> CaptureError:
        source = linecache.getline(self.file, self.number).strip()
        return CaptureError(f"{self}: {problem}" + (f"\n    {source}" if source else ""))


def user_line() -> Line:
    """The innermost caller outside PyTorch, the standard library and hal's own machinery."""
    frame: FrameType = sys._getframe(1)
    while frame.f_back and _is_plumbing(frame.f_code.co_filename, frame.f_globals.get("__package__")):
        frame = frame.f_back
    return Line(frame.f_code.co_filename, frame.f_lineno)


@cache
def _is_plumbing(file: str, package: str | None) -> bool:
    standard = file.startswith(_STANDARD_LIBRARY) and "-packages" not in file
    return standard or file.startswith(_PLUMBING) or package in ("hal", "hal_cpu")
