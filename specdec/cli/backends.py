"""`specdec backends`."""

from dataclasses import asdict

from specdec.cli import terminal
from specdec.cli.options import AsJson


def backends(as_json: AsJson = False) -> None:
    """List the installed backends in the order that `auto` tries them, and why any cannot be used."""
    import hal

    found = hal.list_backends()
    if as_json:
        terminal.result(terminal.as_json([asdict(each) for each in found], indent=2))
    else:
        rows = [(each.name, "yes" if each.available else "no", each.reason or "", each.note) for each in found]
        terminal.table(("Backend", "Available", "Reason", "Note"), rows)
