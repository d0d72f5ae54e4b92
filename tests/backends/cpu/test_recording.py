"""The CPU backend's own side: options, memory, and where its graphs keep a device's hazards."""

import dataclasses
import weakref

import psutil
import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

import hal
from hal.ops.features import OPS, is_overridden
from hal_cpu.memory import host_memory
from hal_cpu.ops import CpuOps


@pytest.fixture
def backend():
    return hal.load_backend("cpu")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sanitize": "yes"}, "true or false, not 'yes'"),
        ({"uncapturable": "attention"}, "list of op names"),
        ({"uncapturable": ["atention"]}, "Did you mean 'attention'"),
        ({"uncapturable": [["attention"]]}, "Unknown op"),
        ({"sanitise": True}, "Did you mean 'sanitize'"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(hal.HalError, match=message):
        hal.load_backend("cpu", **options)


def test_sanitizing_poisons_and_uses_the_reference_ops(backend):
    sanitizing = hal.load_backend("cpu", sanitize=True)
    assert (type(sanitizing.ops).__bases__, type(backend.ops)) == ((hal.Ops,), CpuOps)
    own = {name for name in OPS if is_overridden(sanitizing.ops, name)}
    assert own == {"quantized_bytes", "pack_experts", "quantized_rows"}  # only to declare their features
    assert (sanitizing.capabilities.poison, backend.capabilities.poison) == (True, False)


V2 = {"proc/self/cgroup": "0::/a/b\n", "sys/fs/cgroup/a/b/memory.max": "max", "sys/fs/cgroup/a/b/memory.current": "5"}
V2 |= {
    f"sys/fs/cgroup/a/memory.{name}": text
    for name, text in {"max": "1000\n", "current": "700\n", "stat": "anon 600\ninactive_file 100\n"}.items()
}
V1 = {"proc/self/cgroup": "5:cpu:/\n4:memory:/not/mounted\n"} | {
    f"sys/fs/cgroup/memory/memory.{name}": text
    for name, text in {"limit_in_bytes": "1000", "usage_in_bytes": "600"}.items()
}


@pytest.mark.parametrize("files", [V1, V2], ids=["v1", "v2"])
def test_memory_respects_a_cgroup_limit(tmp_path, files):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert host_memory(tmp_path) == hal.Memory(free=400, total=1000)


def test_memory_without_cgroups_is_the_machines(tmp_path, backend):
    assert host_memory(tmp_path).total == psutil.virtual_memory().total
    free, total = backend.memory()
    assert 0 < free <= total


def test_python_does_not_run_again_and_scalars_are_baked_in(backend):
    x, scale, runs = torch.ones(2), 2, []
    graph = backend.capture(lambda: runs.append(None) or x * scale)
    scale = 5
    runs.clear()
    assert (graph.replay().tolist(), runs) == ([2, 2], [])


def test_outside_tensors_are_frozen(backend):
    memory = torch.arange(4.0)
    replaced, reshaped = memory[:2], memory[2:]
    graph = backend.capture(lambda: replaced + reshaped)
    replaced = torch.zeros(2)
    reshaped.set_(torch.zeros(7))
    memory *= 10
    assert graph.replay().tolist() == [20, 40]


@dataclasses.dataclass(frozen=True)
class Packed(hal.Linear):
    def __post_init__(self):
        object.__setattr__(self, "table", self.weight.numpy())


class Kernels(hal.Ops):
    """Reads the host and calls other ops, as compiled kernels and their fallbacks do."""

    def __init__(self):
        self.inputs = []
        self.alive = []

    def swiglu(self, x):
        self.alive.append(sum(not earlier.expired() for earlier in self.inputs))
        self.inputs.append(StorageWeakRef(x.untyped_storage()))
        return torch.from_numpy(x.numpy() + 1)

    def linear(self, x, layer, residual=None):
        return self.swiglu(torch.from_numpy(x.numpy() @ layer.table)) + residual

    def attention(self, queries, cache, batch, scale, window=None):
        cache.keys.add_(1)
        return queries * scale + batch.lengths.max().item() + 100 * batch.host_lengths()[0]


def test_intermediates_are_freed_after_their_last_use(backend):
    ops = backend.ops = Kernels()
    x = torch.zeros(2)
    graph = backend.capture(lambda: ops.swiglu(ops.swiglu(ops.swiglu(x + 1)[:1])))
    ops.inputs.clear(), ops.alive.clear()
    assert graph.replay().tolist() == [4]
    assert ops.alive == [0, 0, 0]


@pytest.mark.parametrize("eager_ops", [[], ["swiglu"], ["linear"]])
def test_a_kernel_is_one_node_whatever_it_calls(backend, eager_ops):
    ops = backend.ops = Kernels()
    x, layer = torch.ones(1, 2), Packed(2 * torch.eye(2))
    graph = backend.capture(lambda: ops.linear(x + 1, layer, residual=x * 10) * 2, eager_ops=eager_ops)
    x.fill_(2)
    ops.inputs.clear()
    assert graph.replay().tolist() == [[54, 54]]
    assert len(ops.inputs) == 1


def test_a_kernel_reads_this_replays_lengths(backend):
    ops = backend.ops = Kernels()
    lengths, mirror, cache = torch.tensor([1]), torch.tensor([1]), hal.KVCache(torch.zeros(1), torch.zeros(1))

    def fn():
        batch = hal.Batch(1, torch.zeros(1, 1), lengths + 1, lengths * 2, mirror, mirror_offset=1)
        return ops.attention(ops.attention(torch.ones(1), cache, batch, 2), cache, batch, scale=1)

    graph = backend.capture(fn)
    lengths.fill_(4), mirror.fill_(6), cache.keys.zero_()
    assert graph.replay().tolist() == [2 + 2 * (5 + 700)]
    assert cache.keys.tolist() == [2]


def test_a_failed_capture_leaves_the_kernels_as_they_were(backend):
    ops = backend.ops = Kernels()
    with pytest.raises(hal.CaptureError, match="host read"):
        backend.capture(lambda: ops.swiglu(torch.ones(1)).item(), eager_ops=["linear"])
    assert set(vars(ops)) == {"inputs", "alive"}


def test_closing_a_graph_frees_its_memory_at_once(backend):
    x = torch.ones(2)
    graph = backend.capture(lambda: x * 2)
    result = weakref.ref(graph.replay().untyped_storage())
    assert result() is not None
    graph.close()
    assert result() is None
