"""`specdec chat`."""

import io
import sys
from collections.abc import Iterator
from contextlib import closing, suppress
from typing import TYPE_CHECKING, Annotated

import typer

from specdec.cli import terminal
from specdec.cli.options import Options, with_engine_flags, with_sampling_flags
from specdec.cli.tally import Tally
from specdec.errors import SpecdecError

if TYPE_CHECKING:
    from specdec import LLM, SamplingParams

Messages = list[dict[str, str]]


@with_sampling_flags
@with_engine_flags
def chat(
    engine: Options,
    sampling: Options,
    system: Annotated[str | None, typer.Option(metavar="TEXT", help="The system message.")] = None,
) -> None:
    """Talk with a model, a line a turn. Ctrl-C stops an answer, /clear starts afresh, and Ctrl-D or /exit leaves."""
    if sampling.get("n", 1) != 1 or "logprobs" in sampling:
        raise SpecdecError("A chat prints one answer a turn, as text. For --n and --logprobs, use generate --chat.")
    from specdec.frontend.preflight import Preflight
    from specdec.llm import LLM

    opening = [{"role": "system", "content": system}] if system else []
    preflight = Preflight(engine)
    params = preflight.sampling_params({"max_tokens": None} | sampling)
    preflight.encode({"messages": [*opening, {"role": "user", "content": "?"}]})
    with LLM(**preflight.options) as llm:
        complete = _converse(llm, params, opening)
    if not (complete or sys.stdin.isatty()):
        raise typer.Exit(terminal.MISTAKE)


def _converse(llm: "LLM", params: "SamplingParams", opening: Messages) -> bool:
    """Returns whether every turn was answered."""
    history, complete = opening, True
    for turn in _turns():
        if turn == "/clear":
            history = opening
            continue
        asked = [*history, {"role": "user", "content": turn}]
        try:
            if answer := _answer(llm, params, asked):
                history = [*asked, {"role": "assistant", "content": answer}]
        except SpecdecError as error:
            terminal.error(f"{error} This turn is not kept; /clear starts afresh.")
            complete = False
    return complete


def _answer(llm: "LLM", params: "SamplingParams", messages: Messages) -> str:
    """As much of the answer as was shown."""
    pieces, tally = [], Tally()
    try:
        with closing(llm.stream({"messages": messages}, params)) as deltas:
            for delta in deltas:
                tally.count(delta)
                pieces.append(delta.text)
                terminal.result(delta.text, end="")
        ending = str(tally)
    except KeyboardInterrupt:
        if not sys.stdin.isatty():
            raise
        ending = "Stopped."
    terminal.result("")
    terminal.note(ending)
    return "".join(pieces)


def _turns() -> Iterator[str]:
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(errors="surrogateescape")  # bad bytes spoil only their own turn
    for line in _typed() if sys.stdin.isatty() else sys.stdin:
        turn = line.removeprefix("\ufeff").strip()
        if turn == "/exit":
            return
        if turn:
            yield turn


def _typed() -> Iterator[str]:
    with suppress(ImportError):
        import readline  # noqa: F401 (gives `input` editing and history)

    terminal.note("Ctrl-C stops an answer, /clear starts afresh, and Ctrl-D or /exit leaves.")
    with suppress(EOFError):
        while True:
            if sys.stdout.isatty():
                yield input("> ")
            else:  # `input` would put its prompt among the results
                print("> ", end="", file=sys.stderr, flush=True)
                yield input()
    terminal.note("")
