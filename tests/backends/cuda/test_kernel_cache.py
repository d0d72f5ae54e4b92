"""A damaged file in Triton's cache is a miss, after which Triton compiles the kernel again."""

import os
from pathlib import Path

import pytest

KEY = "ab" * 32
FILES = {"kernel.cubin": b"\x7fELF" + bytes(60), "kernel.json": '{"name": "kernel"}'}


@pytest.fixture
def managers(tmp_path):
    triton = pytest.importorskip("triton")
    from hal_cuda.kernels.disk import check_cached_kernels

    with triton.knobs.cache.scope():
        triton.knobs.cache.dir = triton.knobs.cache.override_dir = str(tmp_path)
        check_cached_kernels()
        yield triton.runtime.cache


def store(cache):
    group = {name: cache.put(content, name) for name, content in FILES.items()}
    cache.put_group("kernel.json", group)
    return group


@pytest.mark.parametrize("name", [*FILES, "__grp__kernel.json"])
@pytest.mark.parametrize("damage", [os.remove, lambda path: os.truncate(path, 9)], ids=["removed", "cut short"])
def test_a_kernel_with_a_damaged_file_is_a_miss_until_it_is_stored_again(managers, name, damage):
    cache = managers.get_cache_manager(KEY)
    assert store(cache) == cache.get_group("kernel.json")
    damage(cache.get_file(name))
    assert (cache.get_group("kernel.json"), cache.get_file(name)) == (None, None)
    assert store(cache) == cache.get_group("kernel.json")


def test_a_developers_override_needs_no_checksum(managers):
    cache = managers.get_override_manager(KEY)
    (path := Path(cache.cache_dir, "kernel.ptx")).parent.mkdir()
    path.write_text("")
    assert cache.get_file("kernel.ptx") == str(path)
