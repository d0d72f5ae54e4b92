"""Reading prompts from JSON Lines and text files, a line at a time."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from specdec.common import checks
from specdec.common.textfiles import is_text, open_text
from specdec.errors import SpecdecError

MAX_LINE_CHARACTERS = 2**24

_FORMS = ("prompt", "prompt_token_ids", "messages", "turns")
_BOM = "\ufeff"  # it starts a later line where files were joined


@dataclass(frozen=True)
class PromptLine:
    """Either `prompt`, as `LLM.generate` takes it, or `error` is set."""

    line: int  # from 1, blank lines counted
    prompt: str | dict[str, Any] | None = None
    error: str | None = None
    category: str | None = None


def read_prompts(path: str | Path) -> Iterator[PromptLine]:
    """Each line that is not blank. Raises `SpecdecError` only for a file that is unreadable or has no such line."""
    plain, empty = Path(path).suffix.lower() == ".txt", True
    for number, text in enumerate(_lines(path), 1):
        if text is not None and not text.strip():
            continue
        empty = False
        try:
            yield PromptLine(number, _sound(text)) if plain else _from_json(number, _sound(text))
        except SpecdecError as error:
            yield PromptLine(number, error=str(error))
    if empty:
        raise SpecdecError(f"{path} has no prompts.")


def as_chat(text: str) -> dict[str, Any]:
    """`text` as a user's message, which the chat template then wraps."""
    return {"messages": [{"role": "user", "content": text}]}


def _lines(path: str | Path) -> Iterator[str | None]:
    """None stands for one that is over the limit."""
    with open_text(path) as file:
        while piece := file.readline(MAX_LINE_CHARACTERS + 1):
            text = piece.removesuffix("\n")
            while piece and not piece.endswith("\n"):
                piece = file.readline(MAX_LINE_CHARACTERS)
            yield text.removeprefix(_BOM) if len(text) <= MAX_LINE_CHARACTERS else None


def _sound(text: str | None) -> str:
    if text is None:
        raise SpecdecError(f"The line is over the limit of {MAX_LINE_CHARACTERS} characters.")
    if not is_text(text):
        raise SpecdecError("The line is not UTF-8 or UTF-16 text. Save the file as UTF-8.")
    return text


def _from_json(number: int, text: str) -> PromptLine:
    record = checks.mapping("The line", _parse(text))
    forms = [form for form in _FORMS if record.get(form) is not None]
    if not forms and (near := [key for key in record if key not in _FORMS and get_close_matches(key.lower(), _FORMS)]):
        raise SpecdecError(f"The line has no prompt. {checks.unknown('key', near[0], _FORMS)}")
    if len(forms) != 1:
        raise SpecdecError(f"A line has exactly one of {', '.join(_FORMS)}; this has {' and '.join(forms) or 'none'}.")
    category = record.get("category")
    label = str(category) if isinstance(category, str | int) else None
    return PromptLine(number, _prompt(forms[0], record[forms[0]]), category=label)


def _parse(text: str) -> Any:
    try:
        return json.loads(text)
    except RecursionError:
        raise SpecdecError("The line is nested too deeply: hundreds of levels.") from None
    except ValueError as error:
        cause = f"{error.msg}: column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
        raise SpecdecError(
            f"The line is not valid JSON ({cause}). Give one JSON object a line, or plain prompts in a .txt file."
        ) from None


def _prompt(form: str, value: Any) -> str | dict[str, Any]:
    if form == "prompt":
        return checks.text("prompt", value)
    if not isinstance(value, list) or not value:
        raise checks.refuse(form, "a non-empty list", value)
    if form == "turns":
        return as_chat(checks.text("The first turn", value[0]))
    return {form: value}
