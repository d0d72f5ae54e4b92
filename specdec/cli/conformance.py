"""`specdec conformance`."""

import logging
from typing import Annotated

import typer

from specdec.cli import terminal
from specdec.cli.options import AsJson
from specdec.common import checks
from specdec.errors import SpecdecError


def conformance(
    backend: Annotated[str, typer.Option(metavar="NAME", help="The backend to check.")] = "auto",
    backend_options: Annotated[str, typer.Option(metavar="JSON", help="That backend's options.")] = "{}",
    selection: Annotated[
        str, typer.Option("-k", metavar="WORDS", help="Only cases whose names hold every word; !word excludes.")
    ] = "",
    as_json: AsJson = False,
) -> None:
    """Check a backend's ops, graphs and speculative output. Exits 0 only if it ran and conforms."""
    options = checks.json_object("--backend-options", backend_options)
    from specdec.conformance import suite

    logging.getLogger("specdec").setLevel(logging.WARNING)  # Dozens of engines would each say how they were set up.
    report = suite.run(backend, options, selection)
    if as_json:
        terminal.result(terminal.as_json(report.as_json(), indent=2))
    else:
        terminal.table(*report.table(), numbers_from=1)
        terminal.result("\n".join(["", *report.notes(), report.verdict]))
    if report.unavailable:
        raise SpecdecError(report.unavailable)
    if not report.conforms:
        raise typer.Exit(1)
