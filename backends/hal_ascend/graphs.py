"""ACL graphs whose attention calls get new lengths on every replay.

Each attention call is recorded as a task group behind an event. A replay starts the graph, which stops at the first
event; on a second stream the host then issues each call again and sets its event, so the two work side by side.
"""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from torch_npu import npu

import hal
from hal.interrupts import defer_interrupts
from hal_ascend.attention import AttentionCall, address_of

_FEWER_GRAPHS = "Capture fewer sizes: lower the backend option max_graphs, or list fewer capture_sizes."
_REMEDIES = {
    "207008": f"The device is out of streams. {_FEWER_GRAPHS}",
    "207007": f"The device is out of events. {_FEWER_GRAPHS} Graph mode 'piecewise' needs no events.",
    "Alloc sq cq fail": f"The driver is out of queues; 25.5.1 and later have more. {_FEWER_GRAPHS}",
    "out of memory": f"The device is out of memory. {_FEWER_GRAPHS} Or lower memory_utilization.",
    "507009": "This CANN cannot update attention in a graph. Use graph mode 'piecewise'.",
    "TASK_QUEUE_ENABLE": "Set TASK_QUEUE_ENABLE to 1, or use graph mode 'none'.",
    "pin_memory_expandable_segments": "Take pin_memory_expandable_segments out of PYTORCH_NPU_ALLOC_CONF.",
}


@dataclass(frozen=True, eq=False)
class AttentionTask:
    """A recorded attention call, with all that it takes to issue it again.

    It has only the addresses of its queries and outputs. They are in the graphs' pool, where later layers reuse them.
    """

    call: AttentionCall
    workspace: Tensor
    outputs: list[Tensor]
    handle: Any
    event: npu.ExternalEvent


@dataclass
class AclParams:
    """A graph's record in `GraphParams`: the attention tasks of each of its recordings, in capture order."""

    tasks: dict[hal.Recording, list[AttentionTask]] = field(default_factory=dict)


class Recorder:
    """What one backend's graphs share: two streams, a memory pool and an attention workspace."""

    def __init__(self) -> None:
        self.capture_stream = npu.Stream()
        self.update_stream = npu.Stream()
        self.active: AclRecording | None = None
        self._pool: Any = None
        self._pool_users: set[npu.NPUGraph] = set()
        self._workspace: weakref.ref[Tensor] | None = None

    def begin(self, graph: npu.NPUGraph) -> None:
        # The allocator aborts on a pool whose graphs are all gone, or in which a capture failed to begin.
        if not self._pool_users:
            self._pool = npu.graph_pool_handle()
        try:
            graph.capture_begin(pool=self._pool)
        except BaseException:
            self._pool_users.clear()
            raise
        self._pool_users.add(graph)

    def release(self, graph: npu.NPUGraph) -> None:
        self._pool_users.discard(graph)
        graph.reset()

    def workspace(self, needed: Tensor) -> Tensor:
        """`needed`, or one as large that a graph already holds: attention calls never run at the same time."""
        held = self._workspace() if self._workspace else None
        if held is not None and held.nbytes >= needed.nbytes:
            return held
        self._workspace = weakref.ref(needed)
        return needed


class AclRecording(hal.Recording):
    def __init__(self, recorder: Recorder, params: hal.GraphParams) -> None:
        self._recorder = recorder
        self._params = params
        self._graph = npu.NPUGraph()
        self._outer_stream: npu.Stream | None = None  # set while this recording has the current stream

    @property
    def tasks(self) -> list[AttentionTask]:
        return self._params.record(AclParams).tasks.setdefault(self, [])

    def begin(self) -> None:
        if self._recorder.active:
            raise hal.CaptureError("A graph cannot be captured inside another capture.")
        npu.synchronize()
        self._outer_stream = npu.current_stream()
        self._recorder.active = self
        npu.set_stream(self._recorder.capture_stream)
        with _remedied():
            self._recorder.begin(self._graph)

    def attention(self, call: AttentionCall) -> list[Tensor]:
        """Record `call` so that each replay can give it new lengths."""
        stream, lengths = self._recorder.capture_stream, call.lengths()
        with _remedied():
            workspace = self._recorder.workspace(call.new_workspace(lengths))
            outputs = call.new_outputs()
            event = npu.ExternalEvent()
            event.wait(stream)
            event.reset(stream)  # Older CANN does not clear the event in `wait`.
            npu.graph_task_group_begin(stream)
            try:
                call.issue(lengths, workspace, outputs)
            except BaseException:
                with suppress(RuntimeError):
                    npu.graph_task_group_end(stream)
                raise
            handle = npu.graph_task_group_end(stream)
            self.tasks.append(
                AttentionTask(call.by_address(), workspace, list(map(address_of, outputs)), handle, event)
            )
        return outputs

    def end(self) -> None:
        try:
            with _remedied():
                self._graph.capture_end()
        finally:
            npu.set_stream(self._outer_stream)
            self._outer_stream = self._recorder.active = None

    def replay(self) -> None:
        tasks, stream = self.tasks, self._recorder.update_stream
        if not tasks:
            self._graph.replay()
            return
        lengths = _lengths(tasks)  # Whatever can be refused is refused before the device starts to wait.
        # An event is a flag, not a counter: it must not be set again until the last replay has used it.
        stream.wait_stream(npu.current_stream())
        # Ctrl-C could fall between setting an event and counting it, where no cleanup is right.
        with defer_interrupts():
            self._graph.replay()
            self._update(tasks, lengths)

    def close(self) -> None:
        if self._outer_stream is not None:
            with suppress(hal.CaptureError):  # The failure that cut the capture short is already on its way up.
                self.end()
        try:
            if not self._recorder.active:
                npu.synchronize()  # A graph must outlive its replays.
        finally:
            self._recorder.release(self._graph)
            self._params.record(AclParams).tasks.pop(self, None)

    def _update(self, tasks: list[AttentionTask], lengths: list[list[int]]) -> None:
        stream, released = self._recorder.update_stream, 0
        try:
            with npu.stream(stream):
                for task, current in zip(tasks, lengths, strict=True):
                    _reissue(task, current, stream)
                    task.event.record(stream)
                    released += 1
        finally:
            # After an error the rest run on their old lengths: the results are void, but the device is not stuck.
            for task in tasks[released:]:
                task.event.record(stream)


def _lengths(tasks: list[AttentionTask]) -> list[list[int]]:
    """Each task's lengths. The layers of one pass share a batch, which is read once."""
    passes = {id(task.call.batch): task.call for task in tasks}
    lengths = {key: call.lengths() for key, call in passes.items()}
    return [lengths[id(task.call.batch)] for task in tasks]


def _reissue(task: AttentionTask, lengths: list[int], stream: npu.Stream) -> None:
    npu.graph_task_update_begin(stream, task.handle)
    try:
        task.call.issue(lengths, task.workspace, task.outputs)
    except BaseException:
        with suppress(RuntimeError):
            npu.graph_task_update_end(stream)
        raise
    npu.graph_task_update_end(stream)


@contextmanager
def _remedied() -> Iterator[None]:
    """The runtime's errors are plain RuntimeErrors with a code somewhere in the text."""
    try:
        yield
    except RuntimeError as error:
        remedies = (remedy for sign, remedy in _REMEDIES.items() if sign in str(error))
        remedy = next(remedies, "Graph mode 'piecewise' or 'none' may still work.")
        raise hal.CaptureError(f"Capturing an ACL graph failed. {remedy} The runtime said: {error}") from error
