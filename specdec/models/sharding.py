"""All that model code knows of ranks: which share of a dimension is its own, and how partial results are combined."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn import functional

from specdec.errors import SpecdecError


@dataclass(frozen=True)
class Share:
    """The runs of a dimension that one rank holds. Its `len` is their total length."""

    whole: int
    runs: tuple[range, ...]

    @classmethod
    def of(cls, size: "Size") -> "Share":
        return size if isinstance(size, Share) else cls(size, (range(size),))

    def __len__(self) -> int:
        return sum(map(len, self.runs))

    def __mul__(self, width: int) -> "Share":
        """From heads to their channels."""
        return Share(self.whole * width, tuple(range(run.start * width, run.stop * width) for run in self.runs))

    def __add__(self, other: "Share") -> "Share":
        """For a tensor that holds two projections, one after the other."""
        later = (range(self.whole + run.start, self.whole + run.stop) for run in other.runs)
        return Share(self.whole + other.whole, (*self.runs, *later))

    @property
    def partial(self) -> bool:
        return len(self) < self.whole

    def splits(self, group: int) -> bool:
        """Whether a run starts or ends inside a group of this size. The last group may be short."""
        return any(edge % group for run in self.runs for edge in (run.start, run.stop) if edge < self.whole)

    def groups(self, group: int) -> "Share":
        """From channels to the groups that they are in."""
        runs = (range(run.start // group, -(-run.stop // group)) for run in self.runs)
        return Share(-(-self.whole // group), tuple(runs))


Size = int | Share  # a plain number is held whole by every rank


class Collectives(Protocol):
    """Each is queued like a kernel, on contiguous tensors, and may be captured in a graph."""

    def all_reduce(self, x: Tensor) -> None: ...

    def all_gather(self, x: Tensor, into: Tensor) -> None: ...

    def broadcast(self, x: Tensor) -> None: ...


@dataclass(frozen=True)
class Group:
    """One rank's place among those that share a model. With no `collectives`, it adds no op to a pass."""

    rank: int = 0
    size: int = 1
    collectives: Collectives | None = None

    def heads(self, count: int, kind: str = "attention heads") -> Share:
        """An equal share. `kind` is for messages, and ends with its noun."""
        if count % self.size:
            raise self._refusal(f"it does not divide {count} {kind}", f"a divisor of the {kind.split()[-1]}")
        return self.channels(count)

    def kv_heads(self, count: int, kind: str = "KV heads") -> Share:
        """With fewer of them than ranks, each rank keeps a copy of the one that its query heads use."""
        if max(count, self.size) % min(count, self.size):
            raise self._refusal(f"it does not fit {count} {kind}", f"a divisor or a multiple of the {kind}")
        own = self.rank * count // self.size
        return Share(count, (range(own, own + max(1, count // self.size)),))

    def channels(self, count: int, group: int = 1) -> Share:
        """Of an MLP's width or a vocabulary. The shares differ by at most one, or one `group` if each can have one."""
        if count < self.size:
            raise self._refusal(f"a layer has only {count} channels", "a smaller one")
        step = group if count > (self.size - 1) * group else 1
        run = self._run(-(-count // step), self.rank)
        return Share(count, (range(run.start * step, min(count, run.stop * step)),))

    def split_group(self, matrix: str, inputs: int, group: int) -> SpecdecError:
        cause = f"it would split a quantization group of {matrix}, whose {inputs} inputs are in groups of {group}"
        return self._refusal(cause, "a smaller one")

    def once(self, bias: Tensor) -> Tensor | None:
        """A term of a sum over ranks that only one of them may add."""
        return None if self.rank else bias

    def summed(self, kernel: Callable[..., Tensor], *args: Any, onto: Tensor | None = None) -> Tensor:
        """`onto` plus every rank's `kernel(*args, residual)`: the end of a projection that is split by its inputs."""
        if self.collectives is None:
            return kernel(*args, onto)
        total = kernel(*args, None)  # Inside the sum, the large residual would be rounded once for each rank.
        self.collectives.all_reduce(total)
        return total if onto is None else total.add_(onto)

    def gathered(self, x: Tensor, columns: int) -> Tensor:
        """(tokens, this rank's `channels` of `columns`) -> (tokens, columns)."""
        if self.collectives is None:
            return x
        if missing := -(-columns // self.size) - x.shape[1]:
            x = functional.pad(x, (0, missing))
        parts = x.new_empty(self.size, *x.shape)
        self.collectives.all_gather(x, parts)
        return torch.cat([parts[rank, :, : len(self._run(columns, rank))] for rank in range(self.size)], 1)

    def rows(self, look_up: Callable[[Tensor], Tensor], share: Share, index: Tensor) -> Tensor:
        """The rows at `index` of a table of which this rank holds `share`."""
        if self.collectives is None:
            return look_up(index)
        index = index - share.runs[0].start
        nearest = index.clamp(0, len(share) - 1)
        found = look_up(nearest).masked_fill_((nearest != index)[..., None], 0)
        self.collectives.all_reduce(found)
        return found

    def agreed(self, tokens: Tensor) -> Tensor:
        """Rank 0's tokens. Unlike devices may round a near-tie each their own way, and would then drift apart."""
        if self.collectives is not None:
            tokens = tokens.contiguous()
            self.collectives.broadcast(tokens)
        return tokens

    def _run(self, count: int, rank: int) -> range:
        return range(rank * count // self.size, (rank + 1) * count // self.size)

    def _refusal(self, cause: str, remedy: str) -> SpecdecError:
        return SpecdecError(f"tensor_parallel_size {self.size} cannot be used: {cause}. Choose {remedy}.")
