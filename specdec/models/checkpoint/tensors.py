"""The tensors in a checkpoint's files, listed from the headers and read on demand."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from safetensors import SafetensorError, safe_open
from torch import Tensor

from specdec.errors import SpecdecError
from specdec.models.checkpoint.files import Checkpoint

_FLOATS = ("F64", "F32", "BF16", "F16")

Index = tuple[slice, ...]  # one for each dimension


@dataclass(frozen=True)
class Stored:
    """A tensor in a file, not yet read."""

    shape: tuple[int, ...]
    dtype: str  # as safetensors spells it
    read: Callable[[], Tensor]
    read_part: Callable[[Index], Tensor] | None = None  # where that costs less than reading it all

    @property
    def is_float(self) -> bool:
        return self.dtype in _FLOATS

    def part(self, index: Index) -> Tensor:
        return self.read_part(index) if self.read_part else self.read()[index]


def stored_tensors(checkpoint: Checkpoint) -> dict[str, Stored]:
    """The contents of a checkpoint's safetensors files, from their headers alone."""
    if not checkpoint.weight_files:
        raise SpecdecError(f"{checkpoint.name} has no weights: there is no model.safetensors, nor an index of shards.")
    tensors = {}
    for path in checkpoint.weight_files:
        try:
            with safe_open(path, "pt") as file:
                for name in file.keys():  # noqa: SIM118 (the handle is not iterable)
                    header = file.get_slice(name)
                    read = partial(_read, path, name)
                    tensors[name] = Stored(tuple(header.get_shape()), header.get_dtype(), read, read)
        except (SafetensorError, OSError) as error:
            raise SpecdecError(f"{path} is truncated or damaged ({error}). Download it again.") from error
    return tensors


def _read(path: Path, name: str, index: Index | None = None) -> Tensor:
    with safe_open(path, "pt") as file:
        return file.get_tensor(name) if index is None else file.get_slice(name)[index]
