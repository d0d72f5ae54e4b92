"""The cache of compiled kernels may be damaged, full or read-only, and the kernels are right all the same."""

import errno
import random

import numba
import pytest
from numba import types
from numba.core import caching

from hal_cpu.kernels import disk
from hal_cpu.kernels.native import native

INTEGERS, FLOATS = types.int64(types.int64), types.float64(types.float64)
DAMAGE = {
    "emptied": lambda content: b"",
    "cut short": lambda content: content[: len(content) // 2],
    "garbage": lambda content: random.Random(0).randbytes(len(content)),
    "a hole that still unpickles": lambda content: content.replace(b"\x7fELF", bytes(4)).replace(b".nbc", bytes(4)),
}


def triple(x):
    return 3 * x


def hits(signature=INTEGERS):
    compiled = native(triple, signature)
    assert compiled.ctypes(5) == 15
    return compiled.cache_hits


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    disk._warn.cache_clear()
    return tmp_path


@pytest.mark.parametrize("suffix", ["nbi", "nbc"])
@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_file_is_compiled_again_and_mended(folder, suffix, damage):
    assert hits() == 0
    (path,) = folder.rglob(f"*.{suffix}")
    path.write_bytes(DAMAGE[damage](path.read_bytes()))
    assert [hits(), hits()] == [0, 1]


def test_another_signatures_code_is_never_run(folder):
    assert [hits(INTEGERS), hits(FLOATS)] == [0, 0]
    first, second = sorted(folder.rglob("*.nbc"))
    first.write_bytes(second.read_bytes())
    assert [hits(INTEGERS), hits(FLOATS)] == [0, 1]


@pytest.mark.parametrize(
    ("owner", "name", "code"),
    [(caching.os, "replace", errno.ENOSPC), (caching.tempfile, "TemporaryFile", errno.EROFS)],
    ids=["full", "read-only"],
)
def test_a_folder_that_cannot_be_written_costs_one_warning(folder, monkeypatch, caplog, owner, name, code):
    def refuse(*_, **__):
        raise OSError(code, "cannot write")

    with monkeypatch.context() as patch:
        patch.setattr(owner, name, refuse)
        assert [hits(INTEGERS), hits(FLOATS)] == [0, 0]
    assert ["NUMBA_CACHE_DIR" in message for message in caplog.messages] == [True]
    assert not list(folder.rglob("*.nb*"))
