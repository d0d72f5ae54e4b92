"""The files that a command is told to write."""

import os
import shutil
from contextlib import suppress
from pathlib import Path

from specdec.errors import SpecdecError


def writable(name: str) -> Path:
    """Call it before the work whose result goes there."""
    path = Path(os.path.expanduser(name))
    if os.path.isdir(path) or not os.access(path if os.path.exists(path) else f"{path.parent}/", os.W_OK):
        raise SpecdecError(f"Cannot write {name}. Name a file in a folder that exists and can be written to.")
    return path


def write(path: Path, content: bytes) -> None:
    """A failure leaves the earlier file whole."""
    try:
        _replace(path, content)
    except OSError as error:
        raise SpecdecError(f"Cannot write {path}: {error.strerror}.") from error


def _replace(path: Path, content: bytes) -> None:
    target = Path(os.path.realpath(path))
    if path.exists() and not (target.is_file() and os.access(target.parent, os.W_OK)):
        path.write_bytes(content)  # a device, a pipe, or a file that cannot be replaced
        return
    partial = target.with_name(f".specdec-{os.getpid()}.partial")
    try:
        with open(partial, "xb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        with suppress(FileNotFoundError):
            shutil.copymode(target, partial)
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)
