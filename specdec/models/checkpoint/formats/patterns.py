"""A config's lists of modules. Only random weights need them: real ones show for themselves what is quantized.

A checkpoint's regular expression could keep `re` backtracking for ever. Here it takes one step for each of its tokens,
on the set of positions in the name that it may have reached. Those are the bits of an integer.
"""

import re
from collections.abc import Callable, Iterable, Iterator
from functools import cache

from specdec.errors import SpecdecError

_MAX_LENGTH = 100_000  # of all of a list's patterns together
_ATOM = r"\\[dw._-]|\[\^?(?:[\w.-]|\\[dw.])+\]|[\w.-]"
_TOKEN = re.compile(rf"({_ATOM})([*+?]?)|\((?:\?:)?|\)\??|\\Z|[|^$]")
_WRAPPERS = ("model.", "model.language_model.", "language_model.model.")  # a vision model's decoder has a longer name

Token = tuple[str, str | None]  # a character's pattern and its repeat, or a piece of syntax and None


class Modules:
    """Each entry is some of a name's dotted parts, a wildcard, or `re:` and an expression that starts a name."""

    def __init__(self, entries: Iterable[str]) -> None:
        self._parts: set[str] = set()
        self._patterns: list[list[Token]] = []
        length = 0
        for entry in entries:
            if not entry.startswith("re:") and "*" not in entry:
                self._parts.add(entry)
                continue
            if (length := length + len(entry)) > _MAX_LENGTH:
                raise _too_intricate(entry)
            wildcard = entry.replace(".", r"\.").replace("?", ".").replace("*", ".*") + "$"
            self._patterns.append(list(_tokens(entry[3:] if entry.startswith("re:") else wildcard)))

    def __contains__(self, module: str) -> bool:
        return any(map(self._lists, {module.replace("model.", wrapper, 1) for wrapper in _WRAPPERS}))

    def _lists(self, name: str) -> bool:
        @cache
        def fitting(atom: str) -> int:
            try:
                return sum(1 << each.start() for each in re.finditer(atom, name))
            except re.error:
                raise _too_intricate(atom) from None

        parts = name.split(".")
        runs = (".".join(parts[start:stop]) for stop in range(len(parts) + 1) for start in range(stop))
        return not self._parts.isdisjoint(runs) or any(_ends(each, fitting, len(name)) for each in self._patterns)


def _tokens(expression: str) -> Iterator[Token]:
    at = depth = 0
    while depth >= 0 and (token := _TOKEN.match(expression, at)):
        at, depth = token.end(), depth + token[0].startswith("(") - token[0].startswith(")")
        yield token[1] or token[0], token[2]
    if depth or at < len(expression):
        raise _too_intricate(expression)


def _ends(tokens: list[Token], fitting: Callable[[str], int], length: int) -> int:
    """Where a match from the start of a name can end. `fitting` gives the positions of the characters that fit."""
    reached = 1
    groups = [[1, 0]]  # for each that is open: where it began, and where its earlier alternatives ended
    for text, repeat in tokens:
        if repeat is not None:
            reached = _past(reached, fitting(text), repeat)
        elif text.startswith("("):
            groups.append([reached, 0])
        elif text == "|":
            groups[-1][1] |= reached
            reached = groups[-1][0]
        elif text.startswith(")"):
            began, ended = groups.pop()
            reached |= ended | (began if text == ")?" else 0)
        else:
            reached &= 1 if text == "^" else 1 << length
    return reached | groups[0][1]


def _past(reached: int, fitting: int, repeat: str) -> int:
    once = (reached & fitting) << 1
    if repeat in ("*", "+"):
        once |= ((once & fitting) + fitting) ^ fitting  # a carry runs to the end of the characters that fit
    return once | reached if repeat in ("*", "?") else once


def _too_intricate(pattern: str) -> SpecdecError:
    return SpecdecError(
        f"The quantization_config's pattern {pattern!r:.80} is too intricate to follow with dummy weights. "
        "Load the real ones, or name the modules."
    )
