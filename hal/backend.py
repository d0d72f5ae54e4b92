"""What a device gives the engine. Every member has a default, so a vendor starts with `device` alone."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import torch

from hal.errors import CaptureError
from hal.graphs.capture import Graph, Recording, capture
from hal.graphs.params import GraphParams
from hal.ops.negotiation import negotiate
from hal.ops.reference import Ops

T = TypeVar("T")


@dataclass(frozen=True, kw_only=True)
class Capabilities:
    """What a device can do. Callers ask these, never the device's name."""

    dtypes: tuple[torch.dtype, ...] = (torch.float64, torch.float32, torch.bfloat16, torch.float16)
    # Names of `Ops` methods that run between graph pieces instead of inside them.
    uncapturable: frozenset[str] = frozenset()
    # Work is queued and no op reads `Batch.host_lengths`, so a step can be queued before the last is read.
    overlap: bool = False
    # Work is queued, and ops read `Batch.host_lengths` as they queue it. So a step can be queued behind one that
    # drafts nothing, whose lengths the host can foresee.
    overlap_undrafted: bool = False
    # Reading a tensor costs nothing, so the host may choose the next graph from one.
    free_reads: bool = False
    # Graphs are recorded on first use, not at start-up.
    lazy_capture: bool = False
    # The block tables of one batch may together name more blocks than the cache has, by sharing some.
    oversubscribed_blocks: bool = True
    # Static buffers are poisoned wherever nothing may read them.
    poison: bool = False
    # The torch.distributed backend that joins several of these devices, or None if there is none.
    collective: str | None = None
    # The engine's defaults on this device.
    max_num_seqs: int = 8
    max_num_batched_tokens: int = 512


@dataclass(frozen=True, kw_only=True)
class Workload:
    """What an engine means to run, put to `Backend.settle` before any weight is read."""

    # A backend may change these.
    dtype: torch.dtype
    block_size: int
    draft_tokens: int
    max_model_len: int
    max_num_seqs: int
    graph_sizes: int
    workspace_bytes: int = field(default=0, compare=False)  # that a pass's kernels need besides their tensors
    # What the kernels hold while they run. The defaults are the reference's, which works on wide copies.
    sampler_bytes: int = field(default=32, compare=False)  # for each logit
    wide_activations: bool = field(default=True, compare=False)
    prompt_graph_tokens: int | None = field(default=None, compare=False)  # the most in a graph that reads prompts
    # These it can only accept or refuse.
    attention_shapes: tuple[tuple[int, int, int], ...]  # (heads, KV heads, head size) of `attention` calls, if any
    graphs_per_size: int  # recordings: each piece of a piecewise graph counts
    attention_calls_per_size: int  # inside those recordings
    # Each (heads, latent size, turned key size) of `latent_attention`, and how many of those calls have it.
    latent_calls: tuple[tuple[tuple[int, int, int], int], ...] = ()
    max_num_batched_tokens: int = field(default=0, compare=False)
    state_size: int = field(default=0, compare=False)  # the largest state, key or value size of a recurrent op
    exact: bool = field(default=False, compare=False)  # the ops will be those of `Ops.exact`
    features: frozenset[str] = field(default=frozenset(), compare=False)  # the op features that were granted


class Memory(NamedTuple):
    """Device memory in bytes."""

    free: int
    total: int


class Backend:
    """One device. Each engine makes its own instance, and all graphs of an instance share one memory pool."""

    name: str = "unregistered"  # set by `load_backend`
    device: torch.device = torch.device("cpu")
    capabilities: Capabilities = Capabilities()

    @cached_property
    def ops(self) -> Ops:
        """The kernels. Assign an instance of an `Ops` subclass to override some."""
        return Ops()

    @cached_property  # unlike a property, it lets a plugin assign an attribute of this name
    def has_graphs(self) -> bool:
        """Whether the backend overrides `record`."""
        return _records(self)

    def negotiate_ops(
        self, required: Iterable[str] = (), optional: Iterable[str] = (), exact: bool = False
    ) -> tuple[Ops, frozenset[str]]:
        """At load: ops that support the `required` features, and all the features that the caller may use on them.

        An op that lacks a required feature gives way to the reference. An `optional` feature only buys speed, so it
        is left out instead. `exact` starts from `ops.exact()`, and raises `HalError` if the result would not be exact.
        The backend does not change: give the ops to `GraphRegistry` too.
        """
        return negotiate(self.name, self.ops, required, optional, exact)

    def memory(self) -> Memory | None:
        """Free and total memory, or None if unknown: the cache then gets its default size unchecked."""
        return None

    def describe(self) -> dict[str, str]:
        """The chip, its driver and its libraries, for a conformance report. Leave out what names a machine or a user.

        A plugin may use this name for something else, so a caller must be ready for any result.
        """
        chip = getattr(getattr(torch, self.device.type, None), "get_device_name", None)
        return {"device": str(self.device), **({"chip": chip(self.device)} if chip else {})}

    def pin(self, host: torch.Tensor) -> torch.Tensor:
        """`host` in memory that the device can copy to and from without blocking."""
        return host

    def upload(self, values: object, dtype: torch.dtype = torch.int64) -> torch.Tensor:
        """Nested lists as a device tensor, without waiting for queued work.

        A plugin may use this name for something else. To serve any plugin, call `Backend.upload(backend, values)`.
        """
        return self.pin(torch.tensor(values, dtype=dtype)).to(self.device, non_blocking=True)

    def fence(self) -> Callable[[], None]:
        """Mark the work queued so far. Calling the result waits until that work is done."""
        return lambda: None

    def settle(self, workload: Workload) -> Workload:
        """Fit `workload` to the device's limits, or raise `HalError` with the remedy. The caller reports changes."""
        return workload

    def record(self, params: GraphParams) -> Recording:
        """A new recording for one stretch of the graph that `params` belongs to. Override it to have graphs."""
        raise CaptureError(f"Backend {self.name!r} has no graphs.")

    def capture(
        self, fn: Callable[[], T], params: GraphParams | None = None, eager_ops: Iterable[str] = ()
    ) -> Graph[T]:
        """Record `fn`, which may run any number of times meanwhile. Backends rarely override this.

        The recording is cut at `eager_ops` and at the ops declared uncapturable. On a backend with no graphs,
        replaying the result calls `fn` again.
        """
        params = params or GraphParams()
        if not _records(self):
            return Graph(fn, params)
        return capture(fn, params, self.record, self.ops, self.capabilities.uncapturable.union(eager_ops))

    def abort_collectives(self, group: Any) -> None:
        """Stop the kernels of this process group that wait for other ranks. Any thread may call it."""
        group.abort()

    def close(self) -> None:
        """Give back cached device memory. Called once the graphs are closed."""


def _records(backend: Backend) -> bool:
    return type(backend).record is not Backend.record
