"""Reading text files however an editor saved them."""

import codecs
import json
from pathlib import Path
from typing import Any

from specdec.errors import SpecdecError


def read_text(path: str | Path, most_bytes: int) -> str:
    """UTF-8, UTF-16 or UTF-32 text, without its BOM and with every line ending as a line feed."""
    try:
        with open(Path(path).expanduser(), "rb") as file:
            data = file.read(most_bytes + 1)
    except (OSError, ValueError, RuntimeError) as error:
        raise unreadable(path, error) from error
    if len(data) > most_bytes:
        raise SpecdecError(f"{path} is over the limit of {most_bytes // 2**20} MiB.")
    encoding = json.detect_encoding(data)  # goes by the BOM or the zero bytes, so it suits any text
    try:
        decoded = codecs.decode(data, encoding)
    except UnicodeDecodeError as error:
        line = data[: error.start].count(b"\n") + 1
        raise SpecdecError(f"{path}, line {line}: the text is not UTF-8 or UTF-16. Save the file as UTF-8.") from error
    return decoded.replace("\r\n", "\n").replace("\r", "\n")


def unreadable(path: str | Path, error: Exception) -> SpecdecError:
    return SpecdecError(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}.")


def read_json_object(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(read_text(path, 64 * 2**20))
    except (ValueError, RecursionError) as error:
        raise SpecdecError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(value, dict):
        raise SpecdecError(f"{path} must hold a JSON object.")
    return value
