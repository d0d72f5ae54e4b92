"""The errors that hal raises, and the wording they share."""

import difflib
from collections.abc import Iterable


class HalError(Exception):
    """A backend, an option or a shape cannot be used. The message gives the cause and a remedy."""


class CaptureError(HalError):
    """A function does something that a device graph cannot hold."""


def unknown(what: str, name: object, choices: Iterable[str]) -> str:
    """Words for a name that is not among `choices`, with the nearest one if any is near."""
    known = sorted(choices)
    near = difflib.get_close_matches(str(name).lower(), known, n=1)
    hint = f" Did you mean {near[0]!r}?" if near else ""
    return f"Unknown {what} {name!r}.{hint} Choices: {', '.join(known) or 'none'}."
