"""Reading a chat's turns and commands, from a terminal or a pipe."""

import io
import re
import select
import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from specdec.cli import terminal

# Neither takes a path or a comment in C for a command. Nor does the second take a script's "/no_think Hello".
_TYPED_COMMAND, _PIPED_COMMAND = re.compile(r"/+[\w?-]+( .*)?"), re.compile(r"/+[\w?-]+")
_PASTE_GAP = 0.05  # seconds: lines that follow each other sooner than this were not typed by hand


class Turn(NamedTuple):
    text: str
    is_command: bool


def read_turns() -> Iterator[Turn]:
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(errors="surrogateescape")  # bad bytes spoil only their own turn
    entries, command = (_typed(), _TYPED_COMMAND) if sys.stdin.isatty() else (sys.stdin, _PIPED_COMMAND)
    for entry in entries:
        text = entry.removeprefix("\ufeff").strip()
        if "\n" in text:
            yield Turn(entry.lstrip("\n").rstrip(), False)  # pasted code keeps its first line's indentation
        elif text.startswith("//") and command.fullmatch(text):
            yield Turn(text[1:], False)
        elif text:
            yield Turn(text, bool(command.fullmatch(text)))


def _typed() -> Iterator[str]:
    """Lines, or all the lines of a paste at once. Ctrl-C drops what has been typed, or leaves if nothing has."""
    with suppress(ImportError):
        import readline  # gives `input` editing and history

        readline.parse_and_bind("set enable-bracketed-paste on")  # a paste can be edited, and Enter sends it
    while True:
        lines = []
        try:
            lines.append(_line("> "))
            while _more_is_waiting():  # some terminals do not mark a paste, and none does during an answer
                lines.append(_line(""))
        except KeyboardInterrupt:
            terminal.note("")
            if not (lines or ("readline" in sys.modules and readline.get_line_buffer())):
                raise
            continue
        except EOFError:
            terminal.note("")
            yield "\n".join(lines)
            return
        yield "\n".join(lines)


def _line(prompt: str) -> str:
    if sys.stdout.isatty():
        return input(prompt)
    print(prompt, end="", file=sys.stderr, flush=True)  # `input` would put it among the results
    return input()


def _more_is_waiting() -> bool:
    with suppress(OSError):  # not every console can be asked
        return bool(select.select([sys.stdin], [], [], _PASTE_GAP)[0])
    return False
