"""A config's lists of modules. Only random weights need them: real ones show for themselves what is quantized.

A checkpoint's regular expression is never run, since it could take for ever. It is rewritten as wildcards.
"""

import fnmatch
import re
from collections.abc import Iterable, Iterator

from specdec.errors import SpecdecError

_MAX_LENGTH, _MAX_WILDCARDS = 1000, 4096
_CHOICE = re.compile(r"\((?:\?:)?([^()]*)\)(?![*+?{])")
_TOKEN = re.compile(r"\.[*+]|\\d\+?|\\\.|\[[\w-]+\]|.", re.DOTALL)
_WILDCARDS = {".*": "*", ".+": "?*", r"\d+": "[0-9]*", r"\d": "[0-9]", r"\.": ".", ".": "?"}
_WRAPPER = re.compile(r"^(model\.)?language_model\.(model\.)?")  # around a vision model's decoder


class Modules:
    """Each entry is some of a name's dotted parts, a wildcard, or `re:` and an expression that starts a name."""

    def __init__(self, entries: Iterable[str]) -> None:
        self._parts: set[str] = set()
        self._wildcards: list[str] = []
        for entry in entries:
            plain = not entry.startswith("re:") and "*" not in entry
            for each in _rewritten(entry[3:]) if entry.startswith("re:") else [entry]:
                (self._parts.add if plain else self._wildcards.append)(_WRAPPER.sub("model.", each))
                if len(self._wildcards) > _MAX_WILDCARDS or len(each) > _MAX_LENGTH:
                    raise _too_intricate(entry)

    def __contains__(self, module: str) -> bool:
        parts = module.split(".")
        runs = (".".join(parts[start:stop]) for stop in range(len(parts) + 1) for start in range(stop))
        return not self._parts.isdisjoint(runs) or any(fnmatch.fnmatchcase(module, each) for each in self._wildcards)


def _rewritten(expression: str) -> Iterator[str]:
    pending = [expression]
    for _ in range(_MAX_WILDCARDS if len(expression) <= _MAX_LENGTH else 0):
        if not pending:
            return
        text = pending.pop()
        if choice := _CHOICE.search(text):
            pending += [text[: choice.start()] + each + text[choice.end() :] for each in choice[1].split("|")]
            continue
        for each in text.split("|"):
            tokens = _TOKEN.findall(each.removeprefix("^").removesuffix("$"))
            if not all(token in _WILDCARDS or re.fullmatch(r"\w|\[.+\]", token) for token in tokens):
                raise _too_intricate(expression)
            yield "".join(_WILDCARDS.get(token, token) for token in tokens) + ("" if each.endswith("$") else "*")
    raise _too_intricate(expression)


def _too_intricate(pattern: str) -> SpecdecError:
    return SpecdecError(
        f"The quantization_config's pattern {pattern!r:.80} is too intricate to follow with dummy weights. "
        "Load the real ones, or name the modules."
    )
