"""Results on standard output and everything else on standard error, with no text able to steer a terminal."""

import io
import json
import logging
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress

from rich import box
from rich.console import Console
from rich.measure import Measurement
from rich.table import Table
from rich.text import Text

MISTAKE = 2  # the exit status that goes with an error message

# C0 but for tab and line feed, C1, and the marks that reorder a line.
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_WIDEST = 10_000


def printable(text: str) -> str:
    """`text` with each control character spelt out, as in `\\x1b`."""
    return _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], text)


def as_json(value: object, indent: int | None = None) -> str:
    """JSON has no NaN or infinity, so they become null."""
    return json.dumps(json.loads(json.dumps(value), parse_constant=lambda name: None), indent=indent)


@contextmanager
def _writing_results() -> Iterator[None]:
    try:
        yield
        sys.stdout.flush()
    except OSError as error:
        error.filename = "standard output"
        raise


def result(text: str, end: str = "\n") -> None:
    """A pipe or a file gets `text` exactly."""
    stream = getattr(sys.stdout, "rich_proxied_file", sys.stdout)  # a progress bar may stand in for it
    with _writing_results():
        sys.stdout.write((printable(text) if stream.isatty() else text) + end)


def note(text: str) -> None:
    with suppress(OSError):  # a log on a full disk must not cost the results
        sys.stderr.write(printable(text) + "\n")


def error(text: str) -> None:
    note(f"Error: {text}")


def table(headings: Sequence[str], rows: Iterable[Sequence[str]], numbers_from: int | None = None) -> None:
    """Columns from `numbers_from` on are set to the right. Only a terminal's tables are wrapped."""
    grid = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for at, heading in enumerate(headings):
        numeric = numbers_from is not None and at >= numbers_from
        grid.add_column(Text(heading), justify="right" if numeric else "left", overflow="fold")
    for row in rows:
        grid.add_row(*(Text(printable(entry)) for entry in row))
    console = Console()
    if not console.is_terminal:
        console.width = Measurement.get(console, console.options.update_width(_WIDEST), grid).maximum
    with _writing_results():
        console.print(grid)


class _LogHandler(logging.Handler):
    """Finds standard error anew for each record, since a progress bar stands in for it."""

    held: list[str] | None = None  # lines that wait for the end of an answer

    def emit(self, record: logging.LogRecord) -> None:
        line = f"{record.levelname.title()}: " * (record.levelno > logging.INFO) + self.format(record)
        if self.held is None:
            note(line)
        else:
            self.held.append(line)


_HANDLER = _LogHandler()


@contextmanager
def holding_logs() -> Iterator[None]:
    """Logs and warnings come after the block, so that none lands in the text that it streams."""
    held: list[str] = []
    _HANDLER.held = held
    try:
        yield
    finally:
        _HANDLER.held = None
        for line in held:
            note(line)


def prepare() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    logging.captureWarnings(True)
    for name in ("hal", "specdec", "py.warnings"):
        logger = logging.getLogger(name)
        logger.handlers = [_HANDLER]
        logger.setLevel(logging.INFO)
        logger.propagate = False


def drop_unwritten() -> None:
    """Closes a stream that cannot be written to. Otherwise Python tries again as it exits, and reports that too."""
    for stream in filter(None, (sys.stdout, sys.stderr)):
        try:
            stream.flush()
        except OSError:
            with suppress(OSError):
                stream.close()
