"""The one reader of text files, however an editor saved them."""

import codecs
import io
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from specdec.errors import SpecdecError

# Bytes that cannot be decoded become a lone surrogate, which no sound file holds, so only their own line is lost.
_BAD_BYTES = "\udc80"
codecs.register_error("specdec.mark", lambda error: (_BAD_BYTES, error.end))


@contextmanager
def open_text(path: str | Path) -> Iterator[TextIO]:
    """A file or a pipe in UTF-8, UTF-16 or UTF-32, without its BOM. LF, CRLF and CR all read as a line feed."""
    try:
        with open(Path(path).expanduser(), "rb") as raw:
            yield io.TextIOWrapper(raw, json.detect_encoding(raw.peek(4)[:4]), "specdec.mark")
    except (OSError, ValueError, RuntimeError) as error:
        raise unreadable(path, error) from error


def is_text(line: str) -> bool:
    """Whether a line from `open_text` was text in one of its encodings."""
    return _BAD_BYTES not in line and "\0" not in line


def read_text(path: str | Path, most_mib: int) -> str:
    with open_text(path) as file:
        text = file.read(most_mib * 2**20 + 1)
    if len(text) > most_mib * 2**20:
        raise SpecdecError(f"{path} is over the limit of {most_mib} MiB.")
    if not is_text(text):
        number = next(number for number, line in enumerate(text.split("\n"), 1) if not is_text(line))
        raise SpecdecError(f"{path}, line {number}: the text is not UTF-8 or UTF-16. Save the file as UTF-8.")
    return text


def unreadable(path: str | Path, error: Exception) -> SpecdecError:
    return SpecdecError(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}.")


def read_json_object(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(read_text(path, 64))
    except (ValueError, RecursionError) as error:
        raise SpecdecError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(value, dict):
        raise SpecdecError(f"{path} must hold a JSON object.")
    return value
