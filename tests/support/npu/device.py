"""The emulated device: a queue for each stream, run only when the host waits, and the state of a capture."""

import math
from collections import Counter, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from tests.support.npu.errors import Hang, require
from tests.support.npu.memory import Allocator, Block, Pool, block_of


@dataclass(eq=False, slots=True)
class Launch:
    """A kernel with its arguments frozen: addresses for tensors, values for the rest."""

    name: str
    kernel: Callable[..., object]
    args: Sequence[Any]
    tensors: list[Tensor]
    ran: Counter[str]

    def __call__(self) -> None:
        self.ran[self.name] += 1
        self.kernel(*self.args)

    def addresses(self) -> list[tuple[Any, ...]]:
        return [(tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype) for tensor in self.tensors]


@dataclass(eq=False, slots=True)
class Wait:
    """Holds up its queue until `passes` is true."""

    passes: Callable[[], bool]
    what: str


Task = Callable[[], None] | Wait


@dataclass(eq=False)
class Queue:
    tasks: deque[Task] = field(default_factory=deque)
    group: list[Launch] | None = None  # the launches of an open task group or update
    updating: Any = None  # the handle of an open update

    def step(self) -> bool:
        """Run the next task, if there is one that can run."""
        if not self.tasks or (isinstance(self.tasks[0], Wait) and not self.tasks[0].passes()):
            return False
        if not isinstance(task := self.tasks.popleft(), Wait):
            task()
        return True


@dataclass(eq=False)
class Capture:
    queue: Queue
    pool: Pool
    tasks: list[Task] = field(default_factory=list)
    borrowed: set[Block] = field(default_factory=set)  # memory from outside any pool, which must outlive the graph
    spoiled: bool = False


class Device:
    """What a test can see and set.

    `waits` names each time that the host waited; `ran` counts kernels as they run, replays included; `faulty` replaces
    an aten op's kernel. `streams` and `events` are what is left of the budgets: a graph takes a stream.

    `old_cann` has head sizes 64, 128 and 192 alone, latent attention for 32 heads or more and up to 16 tokens a
    request, and no sinks, clipped SwiGLU or gated delta ops. The chunked one overflows below `least_log_decay`.
    `workspace` is the fixed part of attention's. While `dry` is set, kernels are queued and counted but compute
    nothing, so a model of any size fits. With `drops_nan`, the kernels that round to int8 pass over a NaN in short rows
    too, and the clipped SwiGLU clamps one, as their manuals allow.
    """

    def __init__(
        self,
        streams: int = 1984,
        events: int = 65536,
        memory: int = 2**30,
        old_cann: bool = False,
        least_log_decay: float = -math.inf,
        workspace: int = 4096,
        drops_nan: bool = False,
    ) -> None:
        self.old_cann, self.least_log_decay, self.workspace = old_cann, least_log_decay, workspace
        self.drops_nan, self.dry = drops_nan, False
        self.on_launch: Callable[[Launch], None] = lambda launch: None  # as it is queued or recorded
        self.streams = streams
        self.events = events
        self.memory = Allocator(memory, self._freed)
        self.waits: list[str] = []
        self.ran: Counter[str] = Counter()
        self.faulty: dict[Any, Callable[..., Tensor]] = {}
        self.default = self.current = Queue()
        self.queues = [self.default]
        self.pools: dict[object, Pool] = {}
        self.capture: Capture | None = None

    @property
    def ai_cpu_ops(self) -> list[str]:
        """The kernels in `ran` that the real device runs on its slow auxiliary processor."""
        return [name for name in self.ran if name.endswith("on the AI CPU")]

    def empty(self, shape: Sequence[int], dtype: torch.dtype, strides: Any = None, pinned: bool = False) -> Tensor:
        strides = torch.empty(shape, device="meta").stride() if strides is None else strides
        pool = self.capture.pool if self.capture and not pinned else None
        return self.memory.empty(shape, strides, dtype, pool, pinned, self.dry)

    def launch(self, name: str, kernel: Callable[..., object], *args: Any) -> None:
        """Queue or record `kernel(*args)` on the current stream."""
        tensors: list[Tensor] = []
        launch = Launch(name, (lambda *_: None) if self.dry else kernel, self._freeze(args, tensors), tensors, self.ran)
        self.on_launch(launch)
        if self.current.group is None:
            self.submit(self.current, launch)
        else:
            self.current.group.append(launch)

    def submit(self, queue: Queue, task: Task) -> None:
        require(queue.group is None, "507009: only kernel launches may go in a task group or its update.")
        if self.capture is None:
            queue.tasks.append(task)
        elif queue is self.capture.queue:
            self.capture.tasks.append(task)
        else:
            self.forbid_in_capture("work on another stream")

    def forbid_in_capture(self, what: str) -> None:
        if self.capture:
            self.capture.spoiled = True
        require(self.capture is None, f"107027: {what} is not allowed while a stream is capturing.")

    def wait(self, what: str, queue: Queue | None = None, done: Callable[[], bool] | None = None) -> None:
        """The host waits for `queue` to get `done` or empty, or with no queue for all of them.

        The other queues run as far ahead as they can, which brings out any missing order between streams.
        """
        self.forbid_in_capture(what)
        self.waits.append(what)
        last, awaited = (queue, [queue]) if queue else (self.default, self.queues)
        done = done or (lambda: not any(each.tasks for each in awaited))
        others = [each for each in self.queues if each is not last]
        try:
            with torch._C.DisableTorchFunction(), torch.inference_mode():
                while not done():
                    if not (any(other.tasks and other.step() for other in others) or last.step()):
                        stuck = sorted({each.tasks[0].what for each in self.queues if each.tasks})
                        raise Hang(f"The device hangs in {what}: it waits for {' and '.join(stuck)}.")
        except Exception:
            for each in self.queues:  # so that a fault is reported once, and cleanup can wait
                each.tasks.clear()
            raise

    def _freeze(self, value: Any, tensors: list[Tensor]) -> Any:
        if isinstance(value, list | tuple):
            return [self._freeze(item, tensors) for item in value]
        if isinstance(value, dict):
            return {key: self._freeze(item, tensors) for key, item in value.items()}
        if not isinstance(value, Tensor):
            return value
        if (block := block_of(value)) is None:
            return value.clone()
        if self.capture and block.pool is None:
            self.capture.borrowed.add(block)
        tensors.append(block.data.view(value.dtype).as_strided(value.shape, value.stride(), value.storage_offset()))
        return tensors[-1]

    def _freed(self, block: Block) -> None:
        if self.capture and block.pool is self.capture.pool and not self.dry:
            self.capture.tasks.append(block.poison)
