"""`torch.npu`: streams, events, graphs and task groups. Public signatures are checked against the real wheel."""

import weakref
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from tests.support.npu.device import Capture, Device, Launch, Queue, Wait
from tests.support.npu.errors import require
from tests.support.npu.memory import Pool


class _Bound:
    _device: Device  # set on a subclass for each emulated device


class Stream(_Bound):
    def __init__(self, device=None, priority=0):
        self._queue = Queue()
        self._device.queues.append(self._queue)

    def wait_stream(self, stream):
        reached = _mark(self._device, stream._queue)
        self._device.submit(self._queue, Wait(lambda: bool(reached), "another stream"))

    def synchronize(self):
        self._device.wait("a stream's synchronize", self._queue)


class Event(_Bound):
    def __init__(self, enable_timing=False, blocking=False, interprocess=False):
        self._queue, self._reached = self._device.default, [True]

    def record(self, stream=None):
        self._queue = _queue(self._device, stream)
        self._reached = _mark(self._device, self._queue)

    def synchronize(self):
        self._device.wait("an event's synchronize", self._queue, lambda: bool(self._reached))


@dataclass(eq=False)
class _Flag:
    """As on older CANN, only `reset` clears it: code that is right here is right on both."""

    is_set: bool = False

    def set(self) -> None:
        require(not self.is_set, "An event was recorded while still set: two records merge, and a later replay hangs.")
        self.is_set = True

    def clear(self) -> None:
        self.is_set = False


class ExternalEvent(_Bound):
    def __init__(self):
        device = self._device
        require(device.events > 0, "aclrtCreateEventWithFlag failed, error code is 207007: no event resource.")
        device.events -= 1
        weakref.finalize(self, lambda: setattr(device, "events", device.events + 1)).atexit = False
        self._flag, self._waited = _Flag(), False

    def record(self, stream=None):
        self._device.submit(_queue(self._device, stream), self._flag.set)
        self._waited = False

    def wait(self, stream=None):
        require(not self._waited, "External event: one record cannot serve several waits.")
        flag, self._waited = self._flag, True
        self._device.submit(_queue(self._device, stream), Wait(lambda: flag.is_set, "an event that nothing records"))

    def reset(self, stream=None):
        self._device.submit(_queue(self._device, stream), self._flag.clear)


class NPUGraph(_Bound):
    def __init__(self):
        self._capture: Capture | None = None
        self._complete = False
        self._last_replay = [True]

    def capture_begin(self, pool=None, capture_error_mode="global"):
        device = self._device
        require(self._capture is None, "This NPUGraph instance already owns a captured graph.")
        require(device.current is not device.default, "NPU graphs must be captured on a non-default stream.")
        device.forbid_in_capture("beginning a capture")
        key = pool or object()
        require(key not in device.pools or device.pools[key].users, "INTERNAL ASSERT FAILED: pool's use_count > 0")
        shared = device.pools.setdefault(key, Pool())
        require(not shared.recording, "beginAllocateToPool: already recording to mempool_id")
        shared.users += 1
        shared.recording = True  # As in torch_npu, a failure below does not undo this.
        require(device.streams > 0, "AclmdlRICaptureBegin failed, error code is 207008: no stream resource.")
        device.streams -= 1
        self._capture = device.capture = Capture(device.current, shared)

    def capture_end(self):
        device, capture = self._device, self._capture
        require(capture and capture is device.capture, "capture_end() called before capture_begin().")
        require(device.current is capture.queue, "Capture must end on the same stream it began on.")
        require(capture.queue.group is None, "107033: a task group is still open.")
        device.capture, capture.pool.recording = None, False
        if capture.spoiled:
            self._capture = None
            device.streams += 1
        require(not capture.spoiled, "107030: the capture was invalidated by an earlier call.")
        self._complete = True

    def replay(self):
        device = self._device
        require(self._complete, "Called NPUGraph::replay without a preceding successful capture.")
        device.forbid_in_capture("replaying a graph")
        require(not any(block.freed for block in self._capture.borrowed), "The graph uses memory that has been freed.")
        device.current.tasks.extend(self._capture.tasks)
        self._last_replay = _mark(device, device.current)

    def reset(self):
        if self._complete:
            running = not self._last_replay and any(queue.tasks for queue in self._device.queues)
            require(not running, "A graph was destroyed while its replay was still queued.")
            self._capture.pool.users -= 1
            self._device.streams += 1
            self._capture, self._complete = None, False


@dataclass(eq=False)
class _TaskGroup:
    launch: Launch
    unused: bool = False  # updated, and not run since

    def __call__(self) -> None:
        self.unused = False
        self.launch()

    def update(self, launch: Launch) -> None:
        require(not self.unused, "A task was updated again before the replay that needed the last update ran.")
        self.launch, self.unused = launch, True


class Functions:
    """The functions of `torch.npu`."""

    def __init__(self, device: Device) -> None:
        self._device = device

    def is_available(self):
        return True

    def set_device(self, device):
        require(device == 0, f"There is no NPU {device}.")

    def device_count(self):
        return 1

    def current_device(self):
        return 0

    def get_device_name(self, device_name=None):
        return "Ascend910B3 (emulated)"

    def mem_get_info(self, device=None):
        memory = self._device.memory
        idle = sum(pool.peak - pool.live for pool in self._device.pools.values() if pool.users)
        return memory.total - memory.used - idle, memory.total

    def empty_cache(self):
        self._device.forbid_in_capture("emptying the cache")

    def synchronize(self, device=None):
        self._device.wait("the device's synchronize")

    def current_stream(self, device=None):
        stream = object.__new__(Stream)
        stream._device, stream._queue = self._device, self._device.current
        return stream

    def set_stream(self, stream):
        if stream is not None:
            self._device.current = stream._queue

    @contextmanager
    def stream(self, stream):
        outer = self.current_stream()
        self.set_stream(stream)
        try:
            yield
        finally:
            self.set_stream(outer)

    def graph_pool_handle(self):
        return object()

    def graph_task_group_begin(self, stream):
        capture = self._device.capture
        require(capture and capture.queue is stream._queue, "A task group needs a capturing stream.")
        require(stream._queue.group is None, "107033: task groups cannot nest.")
        stream._queue.group = []

    def graph_task_group_end(self, stream):
        require(stream._queue.updating is None, "107033: an update is open, not a task group.")
        group = _TaskGroup(_close_group(stream._queue))
        self._device.submit(stream._queue, group)
        return group

    def graph_task_update_begin(self, stream, handle):
        self._device.forbid_in_capture("a task update")
        require(not any(queue.group is not None for queue in self._device.queues), "107033: updates cannot nest.")
        stream._queue.group, stream._queue.updating = [], handle

    def graph_task_update_end(self, stream):
        queue = stream._queue
        group, queue.updating = queue.updating, None
        require(group, "107033: no update is open.")
        launch = _close_group(queue)
        same = launch.name == group.launch.name and launch.addresses() == group.launch.addresses()
        require(same, "An update must issue the recorded kernel on the recorded tensors.")
        self._device.submit(queue, lambda: group.update(launch))


CLASSES = (Stream, Event, ExternalEvent, NPUGraph)


def namespace(device: Device) -> dict[str, Any]:
    functions = Functions(device)
    return {
        **{kind.__name__: type(kind.__name__, (kind,), {"_device": device}) for kind in CLASSES},
        **{name: getattr(functions, name) for name in vars(Functions) if not name.startswith("_")},
    }


def _queue(device: Device, stream: Stream | None) -> Queue:
    return device.current if stream is None else stream._queue


def _mark(device: Device, queue: Queue) -> list[bool]:
    """A list that stops being empty when `queue` gets this far."""
    device.forbid_in_capture("an ordinary event (the emulator does not model forked captures)")
    reached: list[bool] = []
    device.submit(queue, lambda: reached.append(True))
    return reached


def _close_group(queue: Queue) -> Launch:
    launches, queue.group = queue.group, None
    require(launches is not None, "107033: no task group is open.")
    require(len(launches) == 1, f"A task group and its update each hold one kernel, not {len(launches)}.")
    return launches[0]
