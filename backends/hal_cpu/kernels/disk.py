"""Numba's cache on disk, made safe to lose: a damaged file is a miss, and a failed write costs only time."""

import hashlib
import io
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

from numba.core.caching import FunctionCache, IndexDataCacheFile, NullCache

log = logging.getLogger("hal.cpu")

_DIGEST_BYTES = hashlib.sha256().digest_size


def cache_for(function: Any) -> Any:
    try:
        return _Cache(function)
    except (RuntimeError, OSError):  # Numba found no folder that it can write
        _warn("no folder can be written")
        return NullCache()


class _Cache(FunctionCache):
    def __init__(self, function: Any) -> None:
        super().__init__(function)
        self._cache_file = _Files(self.cache_path, self._impl.filename_base, self._impl.locator.get_source_stamp())

    def save_overload(self, sig: Any, data: Any) -> None:
        try:
            super().save_overload(sig, data)
        except OSError as error:
            _warn(f"{self.cache_path}: {error.strerror}")


class _Files(IndexDataCacheFile):
    """Each file ends in its checksum, which pickle skips. Damaged machine code would crash the process, not raise."""

    def save(self, key: Any, data: Any) -> None:
        super().save(key, (key, data))

    def load(self, key: Any) -> Any:
        """An index that was started afresh, or written by two processes at once, may name another signature's code."""
        stored_key, data = super().load(key) or (None, None)
        return data if stored_key == key else None

    def _load_index(self) -> Any:
        return super()._load_index() if _is_intact(self._index_path) else {}

    def _load_data(self, name: str) -> Any:
        return super()._load_data(name) if _is_intact(self._data_path(name)) else None

    @contextmanager
    def _open_for_write(self, filepath: str) -> Iterator[io.BytesIO]:
        yield (content := io.BytesIO())
        with super()._open_for_write(filepath) as file:
            file.write(content.getvalue() + hashlib.sha256(content.getvalue()).digest())


def _is_intact(path: str) -> bool:
    try:
        content = Path(path).read_bytes()
    except OSError:
        return False
    return hashlib.sha256(content[:-_DIGEST_BYTES]).digest() == content[-_DIGEST_BYTES:]


@cache  # once for each cause, not for each kernel
def _warn(cause: str) -> None:
    log.warning("Kernels cannot be cached (%s), so each run compiles them. Make room, or set NUMBA_CACHE_DIR.", cause)
