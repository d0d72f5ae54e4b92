"""How much memory this process may still take."""

from collections.abc import Iterator
from pathlib import Path

import psutil

import hal

# By controller, which cgroup v2 leaves unnamed: the limit's file, the usage's file, and the reclaimable part of that.
_CGROUP_NAMES = {
    "": ("memory.max", "memory.current", "inactive_file"),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
}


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
