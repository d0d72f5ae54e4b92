"""How much memory this process may still take, and memory for weights."""

import math
import mmap
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import psutil
import torch
from torch import Tensor

import hal

# By controller, which cgroup v2 leaves unnamed: the limit's file, the usage's file, and the reclaimable part of that.
_CGROUP_NAMES = {
    "": ("memory.max", "memory.current", "inactive_file"),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
}
_LARGE = 2**18  # bytes


def own_pages(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Zeros for a weight. In the heap it would lie among the loader's buffers, and keep their space from the system."""
    size = math.prod(shape) * dtype.itemsize
    if size < _LARGE or device.type != "cpu":
        return torch.zeros(shape, dtype=dtype, device=device)
    pages = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
    with suppress(AttributeError, OSError):  # not every system has huge pages
        pages.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(pages, dtype=dtype).view(*shape)


def host_memory(root: Path = Path("/")) -> hal.Memory:
    """The machine's memory, or less where a container limits it."""
    machine = psutil.virtual_memory()
    limits = [hal.Memory(machine.available, machine.total), *_cgroup_limits(root)]
    return hal.Memory(min(limit.free for limit in limits), min(limit.total for limit in limits))


def _cgroup_limits(root: Path) -> Iterator[hal.Memory]:
    membership = root / "proc/self/cgroup"
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, controller, path = line.split(":", 2)
        if controller in _CGROUP_NAMES:
            group = Path(path.lstrip("/"))
            for level in (group, *group.parents):
                if limit := _limit(root / "sys/fs/cgroup" / controller / level, *_CGROUP_NAMES[controller]):
                    yield limit


def _limit(folder: Path, limit_file: str, usage_file: str, reclaimable: str) -> hal.Memory | None:
    try:
        limit, usage = (int((folder / name).read_text()) for name in (limit_file, usage_file))
    except (OSError, ValueError):  # not mounted here, or "max"
        return None
    stat = folder / "memory.stat"
    counters = dict(line.split() for line in stat.read_text().splitlines()) if stat.exists() else {}
    return hal.Memory(max(0, limit - usage + int(counters.get(reclaimable, 0))), limit)
