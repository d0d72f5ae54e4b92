"""What identifies a graph, and what a device keeps for it."""

import enum
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any, TypeVar

R = TypeVar("R")


class GraphType(enum.Enum):
    """The graph types of a language model. A registry takes any other hashable value too."""

    TARGET = "target"  # verify, accept and commit; plain decoding is its one-token case
    DRAFT = "draft"  # all of a drafter's steps
    PREFILL = "prefill"  # a chunk of a prompt


@dataclass(eq=False)
class GraphParams:
    """One graph's key, and the backend's record for it. They live and die with the graph."""

    graph_type: Hashable = None  # None for a graph captured outside a registry
    requests: int = 0
    tokens_per_request: int = 0
    _records: dict[type, Any] = field(default_factory=dict, repr=False)

    def record(self, kind: type[R]) -> R:
        """This graph's one instance of `kind`, made with no arguments on first use."""
        if kind not in self._records:
            self._records[kind] = kind()
        return self._records[kind]

    def clear(self) -> None:
        self._records.clear()
