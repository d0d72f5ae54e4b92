"""`specdec train`."""

import time
from pathlib import Path
from typing import Annotated

import typer

from specdec.cli import terminal
from specdec.cli.options import AsJson, Options, with_engine_flags
from specdec.cli.tally import counted
from specdec.common import checks


@with_engine_flags
def train(
    engine: Options,
    output: Annotated[str, typer.Option(metavar="DIR", help="A new or empty folder, or that of a run to resume.")],
    method: Annotated[
        str, typer.Option(metavar="NAME", help="The kind of drafter: eagle3, dflash or dspark.")
    ] = "eagle3",
    data: Annotated[
        str | None, typer.Option(metavar="FILE", help="Prompts to answer. Without it, the target writes its own.")
    ] = None,
    chat: Annotated[bool, typer.Option("--chat", help="Put each text prompt in the model's chat template.")] = False,
    minutes: Annotated[float, typer.Option(metavar="X", help="The time for everything, over all attempts.")] = 30,
    max_tokens: Annotated[int, typer.Option(metavar="N", help="Most tokens in an answer.")] = 128,
    max_disk: Annotated[float, typer.Option(metavar="GIB", help="Stop answering once the data is this large.")] = 32,
    answers_from: Annotated[
        str | None, typer.Option(metavar="DIR", help="Start with another run's answers. Their time counts.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Train a drafter for a model, within a time budget. The same command resumes after an interruption."""
    started = time.monotonic()
    from specdec.train import run, world

    job = run.Job(
        engine=engine,
        method=method,
        output=Path(checks.text("--output", output)).expanduser(),
        minutes=minutes,
        data=_path("--data", data),
        chat=chat,
        max_tokens=max_tokens,
        max_disk=max_disk,
        answers_from=_path("--answers-from", answers_from),
    )
    report = run.train(job, started)
    if world.follows():
        return
    if as_json:
        terminal.result(terminal.as_json(report))
    else:
        terminal.result(
            f"Saved a head in {output}: {report['held_out']['tokens_per_step']:.2f} tokens per step, after "
            f"{counted(report['training_steps'], 'training step')} on {report['answers']} answers."
        )


def _path(flag: str, given: str | None) -> Path | None:
    return None if given is None else Path(checks.text(flag, given)).expanduser()
