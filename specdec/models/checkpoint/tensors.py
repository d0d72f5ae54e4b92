"""The tensors in a checkpoint's files, listed from the headers and read on demand."""

import json
import zipfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from specdec.errors import SpecdecError
from specdec.models.checkpoint.codes import Codes, Scheme, StoredCodes
from specdec.models.checkpoint.files import Checkpoint

_FLOATS = ("F64", "F32", "BF16", "F16")
_SPELLINGS = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.bfloat16: "BF16",
    torch.float16: "F16",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
    torch.float8_e8m0fnu: "F8_E8M0",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}
_DTYPES = {spelling: dtype for dtype, spelling in _SPELLINGS.items()}

Index = tuple[slice, ...]  # one for each dimension


@dataclass(frozen=True)
class Stored:
    """A tensor in a file, not yet read."""

    shape: tuple[int, ...]
    dtype: str  # as safetensors spells it
    read: Callable[[], Tensor]
    read_part: Callable[[Index], Tensor] | None = None  # where that costs less than reading it all
    alias: str | None = None  # its name in the file, where it goes by another
    codes: StoredCodes | None = None  # of a quantized weight, for which `read` gives the expanded values
    optional: bool = False  # a model that has no use for it may leave it

    @classmethod
    def quantized(cls, shape: tuple[int, ...], scheme: Scheme, read: Callable[[], Codes]) -> "Stored":
        whole, part = lambda: read().expanded(scheme), lambda index: read().expanded_part(scheme, index)
        return cls(shape, "F32", whole, part, codes=StoredCodes(scheme, read))

    @property
    def is_float(self) -> bool:
        return self.dtype in _FLOATS

    def part(self, index: Index) -> Tensor:
        return self.read_part(index) if self.read_part else self.read()[index]

    def transposed(self) -> "Stored":
        """With its last two dimensions exchanged."""

        def read(index: Index | None = None) -> Tensor:
            return (self.part((*index[:-2], *index[-2:][::-1])) if index else self.read()).mT.contiguous()

        return replace(self, shape=(*self.shape[:-2], *self.shape[-2:][::-1]), read=read, read_part=read, codes=None)


def stored_tensors(checkpoint: Checkpoint) -> dict[str, Stored]:
    """The contents of a checkpoint's weight files, under the names that they have there."""
    tensors: dict[str, Stored] = {}
    for path in checkpoint.weight_files:
        tensors |= _safetensors(path) if path.suffix == ".safetensors" else _pickled(path)
    return tensors | _upright_experts(tensors) if checkpoint.config.get("model_type") == "qwen3_vl_moe" else tensors


def _upright_experts(tensors: dict[str, Stored]) -> dict[str, Stored]:
    """Qwen3-VL's stacks of experts are published as (experts, inputs, outputs), and saved again the other way round.

    They are turned here, with their scales, so that every format's reader meets only the usual layout.
    """
    turned = []
    for stem in (name.removesuffix("down_proj") for name in tensors if name.endswith(".experts.down_proj")):
        first, second = tensors.get(f"{stem}gate_up_proj"), tensors[f"{stem}down_proj"].shape
        if first and len(second) == 3 and first.shape == (second[0], second[2], 2 * second[1]):
            turned.append(stem)
    stems = tuple(turned)
    return {name: own.transposed() for name, own in tensors.items() if name.startswith(stems) and len(own.shape) == 3}


class _Place(NamedTuple):
    """Where a tensor lies in a safetensors file."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    start: int
    stop: int


def _safetensors(path: Path) -> dict[str, Stored]:
    try:
        with safe_open(path, "pt"), path.open("rb") as file:  # the library checks the header
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            data = file.tell()
    except (SafetensorError, OSError) as error:
        raise SpecdecError(f"{path} is truncated or damaged ({error}). Download it again.") from error
    tensors = {}
    for name in sorted(header.keys() - {"__metadata__"}):
        entry = header[name]
        place = _Place(name, entry["dtype"], tuple(entry["shape"]), *(data + at for at in entry["data_offsets"]))
        read = partial(_read, path, place)
        tensors[name] = Stored(place.shape, place.dtype, read, read)
    return tensors


def _pickled(path: Path) -> dict[str, Stored]:
    """No code in the file is run."""
    try:
        # Only the zip format can be mapped; files from before torch 1.6 are read whole.
        loaded = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except Exception as error:  # torch's own message advises turning the safeguard off
        raise SpecdecError(
            f"{path} is damaged, or holds objects other than tensors, which are never loaded "
            f"({type(error).__name__}). Download it again, or use a safetensors copy."
        ) from error
    tensors = {
        name: Stored(tuple(tensor.shape), _SPELLINGS.get(tensor.dtype, str(tensor.dtype)), tensor.detach().contiguous)
        for name, tensor in (loaded.items() if isinstance(loaded, dict) else ())
        if isinstance(name, str) and torch.is_tensor(tensor)
    }
    if not tensors:
        raise SpecdecError(f"{path} is not a mapping from names to tensors. Save the model's state_dict alone.")
    return tensors


def _read(path: Path, place: _Place, index: Index | None = None) -> Tensor:
    """A view of a private mapping, which goes when the tensor does.

    The library parses the header at every opening, which for a file of quantized experts would add up to hours.
    """
    dtype = _DTYPES.get(place.dtype)
    if dtype is None or place.start % dtype.itemsize:
        with safe_open(path, "pt") as file:
            tensor = file.get_tensor(place.name)
    else:
        mapped = torch.from_file(str(path), shared=False, size=place.stop, dtype=torch.uint8, device="cpu")
        tensor = mapped[place.start :].view(dtype).view(place.shape)
    return tensor if index is None else tensor[index]
