"""The list of commands, and how each of them ends."""

import errno
from collections.abc import Sequence
from importlib import metadata
from typing import Annotated

import typer

from specdec.cli import terminal
from specdec.cli.arguments import EngineCommand
from specdec.cli.backends import backends
from specdec.cli.bench import bench
from specdec.cli.chat import chat
from specdec.cli.conformance import conformance
from specdec.cli.generate import generate
from specdec.cli.inspect import inspect
from specdec.cli.serve import serve
from specdec.cli.train import train
from specdec.errors import SpecdecError

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)  # a full disk, a quota, or a limit on a file's size

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # rich's tables cut long flags short
    context_settings={
        "help_option_names": ["-h", "--help"],
        "token_normalize_func": lambda flag: flag.replace("_", "-"),  # vLLM takes --max_model_len too
    },
)
app.command(cls=EngineCommand)(generate)
app.command(cls=EngineCommand)(chat)
app.command(cls=EngineCommand)(serve)
app.command(cls=EngineCommand)(inspect)
app.command()(backends)
app.command(cls=EngineCommand)(bench)
app.command()(conformance)
app.command(cls=EngineCommand)(train)


def _show_version(asked: bool) -> None:
    if asked:
        terminal.result(f"specdec {metadata.version('specdec-hal')}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    """Speculative decoding on CUDA, Ascend, the CPU and vendors' plugins."""


def main(arguments: Sequence[str] | None = None) -> int:
    """Returns the exit status: 2 with an error message, such as for a user's mistake, and 130 after Ctrl-C."""
    terminal.prepare()
    try:
        app(arguments, prog_name="specdec")
    except SystemExit as end:
        if isinstance(end.code, str):
            raise
        return end.code or 0
    except Exception as error:
        if (message := _explained(error)) is None:
            raise
        terminal.error(message)
        return terminal.MISTAKE
    finally:
        terminal.drop_unwritten()
    return 0


def _explained(error: Exception) -> str | None:
    """None for a bug, which keeps its traceback."""
    if isinstance(error, SpecdecError):
        return str(error)
    if isinstance(error, OSError) and error.errno in _NO_ROOM:
        failure = f"Cannot write to {error.filename}" if error.filename else "A write failed"
        return f"{failure}: {error.strerror}."
    from hal import HalError

    return str(error) if isinstance(error, HalError) else None
