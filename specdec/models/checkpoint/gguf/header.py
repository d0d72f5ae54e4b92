"""A GGUF model's metadata and its list of tensors, checked against the files' sizes."""

import struct
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, GGUFReader, GGUFValueType, ReaderField

from specdec.errors import SpecdecError
from specdec.models.checkpoint.gguf.blocks import FLOATS, QUANTIZED, Entry

MAX_HEADER_BYTES = 2**27
MAX_KEYS = 2**12
MAX_TENSORS = 2**15
MAX_ITEMS = 2**22  # of all arrays together
MAX_DIMENSIONS = 4

_TYPE_NAMES = {each.value: each.name for each in GGMLQuantizationType}
_LENGTH = struct.Struct("<Q")


@dataclass(frozen=True)
class Header:
    name: str  # for messages
    metadata: dict[str, Any]
    tensors: dict[str, Entry]

    @classmethod
    def read(cls, name: str, paths: Sequence[Path]) -> "Header":
        """`paths` are the model's splits. The first one has the metadata."""
        metadata: dict[str, Any] = {}
        tensors: dict[str, Entry] = {}
        for number, path in enumerate(paths):
            own, entries = _read(path)
            if (own.get("split.no", 0), own.get("split.count") or 1) != (number, len(paths)):
                raise SpecdecError(
                    f"{path} has another name than its header calls for, with split.no {own.get('split.no')!r:.20} and "
                    f"split.count {own.get('split.count')!r:.20}. Splits must be named NAME-00001-of-0000N.gguf."
                )
            if twice := tensors.keys() & entries.keys():
                raise SpecdecError(f"{name} holds the tensor {min(twice)!r:.80} in two splits.")
            metadata, tensors = metadata or own, tensors | entries
        return cls(name, metadata, tensors)


def _read(path: Path) -> tuple[dict[str, Any], dict[str, Entry]]:
    try:
        reader = _Reader(path)
        return {key: _value(field) for key, field in reader.fields.items()}, reader.entries
    except SpecdecError:
        raise
    except OSError as error:
        raise SpecdecError(f"Cannot read {path}: {error.strerror}.") from error
    except (ValueError, KeyError, OverflowError, struct.error) as error:
        cause = "".join(filter(str.isprintable, str(error)[:200]))
        raise SpecdecError(f"{path} is truncated, damaged or no GGUF file ({cause}). Download it again.") from error


def _value(field: ReaderField) -> Any:
    if field.types[0] == GGUFValueType.ARRAY:
        return field.parts[-1]
    if field.types[0] == GGUFValueType.FLOAT32:
        return float(str(field.parts[-1][0]))  # 0.7 as it was written, and not 0.699999988
    return field.contents()


class _Reader(GGUFReader):
    """The package's reader believes every count, and makes two arrays for each token, which takes it many seconds.

    This one has limits, reads an array as one list, and keeps no view of the tensors, so the map is soon closed.
    """

    def __init__(self, path: Path) -> None:
        self._path, self._items = path, 0
        self.entries: dict[str, Entry] = {}
        super().__init__(path)

    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Any:
        self._check_end(offset + int(count) * np.dtype(dtype).itemsize)
        return np.frombuffer(self.data, dtype, int(count), offset)

    def _build_fields(self, offs: int, count: int) -> int:
        if self.byte_order != "I":
            raise SpecdecError(f"{self._path} is a big-endian GGUF file. Use a little-endian one.")
        return super()._build_fields(offs, _at_most(count, MAX_KEYS, "keys"))

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> tuple[int, list[Any], list[int], list[GGUFValueType]]:
        if raw_type != GGUFValueType.ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        kind, count = struct.unpack("<IQ", self._get(orig_offs, np.uint8, 12))
        self._items, start = _at_most(self._items + count, MAX_ITEMS, "items in arrays"), orig_offs + 12
        if kind == GGUFValueType.STRING:
            items, end = self._strings(start, count)
        elif kind in self.gguf_scalar_to_np:
            numbers = self._get(start, self.gguf_scalar_to_np[kind], count)
            items, end = numbers.tolist(), start + numbers.nbytes
        else:
            raise ValueError(f"an array must hold numbers or strings, not the type {kind}")
        return end - orig_offs, [items], [0], [GGUFValueType.ARRAY]

    def _strings(self, end: int, count: int) -> tuple[list[Any], int]:
        data, strings = self.data.data, []
        for _ in range(count):
            start, end = end + 8, end + 8 + _LENGTH.unpack_from(data, end)[0]
            self._check_end(end)
            strings.append(str(data[start:end], "utf-8", "replace"))
        return strings, end

    def _build_tensor_info(self, offs: int, count: int) -> tuple[int, list[ReaderField]]:
        return super()._build_tensor_info(offs, _at_most(count, MAX_TENSORS, "tensors"))

    def _build_tensors(self, start_offs: int, fields: list[ReaderField]) -> None:
        end = 0
        for field in sorted(fields, key=lambda field: field.parts[-1][0]):  # by offset
            entry, title = self._entry(field, int(start_offs)), f"the tensor {field.name!r:.80}"
            if entry.end > len(self.data):
                raise ValueError(f"{title} runs past the end of the file")
            if entry.start < end or field.name in self.entries:
                raise ValueError(f"{title} overlaps another, or has its name")
            self.entries[field.name], end = entry, entry.end

    def _entry(self, field: ReaderField, data_start: int) -> Entry:
        *_, sizes, number, offset = field.parts
        _at_most(len(sizes), MAX_DIMENSIONS, "dimensions")
        shape, kind = tuple(reversed(sizes.tolist())), _TYPE_NAMES.get(int(number[0]), f"number {number[0]}")
        if kind not in FLOATS and kind not in QUANTIZED:
            raise SpecdecError(
                f"{self._path} has the tensor {field.name!r:.80} in an unsupported GGUF type, {kind}. "
                f"Supported: {', '.join([*FLOATS, *QUANTIZED])}."
            )
        weights, size = GGML_QUANT_SIZES[GGMLQuantizationType[kind]]
        if not shape or not all(shape) or shape[-1] % weights:
            raise ValueError(f"the tensor {field.name!r:.80} has shape {shape}, which is no rows of {kind} blocks")
        return Entry(self._path, data_start + int(offset[0]), kind, shape, shape[-1] // weights * size)

    def _check_end(self, end: int) -> None:
        if end > len(self.data):
            raise ValueError("its header runs past the end of the file")
        _at_most(end, MAX_HEADER_BYTES, "bytes")


def _at_most(count: int, limit: int, what: str) -> int:
    if count > limit:
        raise ValueError(f"its header claims {count} {what}; the limit is {limit}")
    return int(count)
