"""Triton's cache on disk, made safe to lose: a file that does not match its checksum is a miss."""

import hashlib
import json
from pathlib import Path
from typing import Any

import triton
from triton.runtime.cache import FileCacheManager

_CHECKSUM = ".sha256"  # after a file's name


def check_cached_kernels() -> None:
    """For the whole process, unless it has chosen a cache manager of its own."""
    triton.knobs.cache.manager_class = triton.knobs.cache.manager_class or _CheckedCache


class _CheckedCache(FileCacheManager):
    """Triton trusts whatever it finds, and damaged machine code can crash the process."""

    def __init__(self, key: str, override: bool = False, dump: bool = False) -> None:
        super().__init__(key, override, dump)
        self._hand_written = override

    def has_file(self, filename: str) -> bool:
        return super().has_file(filename) if self._hand_written else _is_intact(self._make_path(filename))

    def get_group(self, filename: str) -> dict[str, str] | None:
        """All of a kernel's files, or none."""
        index = self.get_file(f"__grp__{filename}")
        group = json.loads(Path(index).read_bytes())["child_paths"] if index else {}
        return group if group and all(map(_is_intact, group.values())) else None

    def put(self, data: Any, filename: str, binary: bool = True) -> str:
        path = super().put(data, filename, binary)
        super().put(_checksum(path), filename + _CHECKSUM)
        return path


def _checksum(path: str) -> bytes:
    return hashlib.sha256(Path(path).read_bytes()).digest()


def _is_intact(path: str) -> bool:
    try:
        return Path(path + _CHECKSUM).read_bytes() == _checksum(path)
    except OSError:
        return False
