"""Checks on users' values. Each returns the value in its plain type or raises `SpecdecError` naming it."""

import json
import math
import numbers
import reprlib
from collections.abc import Iterable, Mapping
from typing import Any

from specdec.errors import InputError, SpecdecError

_short = reprlib.Repr()
_short.maxstring = _short.maxother = 60
_short.maxlevel = 2


def unknown(what: str, name: object, choices: Iterable[str]) -> SpecdecError:
    """For a name that is not among `choices`."""
    from hal import errors  # hal imports torch, which `specdec --help` must not

    return SpecdecError(errors.unknown(what, name, choices))


def refuse(name: str, wanted: str, value: object, code: str = "invalid_value") -> SpecdecError:
    return InputError(f"{name} must be {wanted}, not {_short.repr(value)}.", code)


def integer(name: str, value: Any, low: int, high: int) -> int:
    whole: Any = int(value) if isinstance(value, numbers.Integral) and not isinstance(value, bool) else math.nan
    if not low <= whole <= high:
        raise refuse(name, f"an integer from {low} to {high}", value, _range_code("integer", whole, high))
    return whole


def number(name: str, value: Any, low: float, high: float, *, above: bool = False) -> float:
    """`above` leaves `low` itself out."""
    real: Any = value if isinstance(value, numbers.Real) and not isinstance(value, bool) else math.nan
    if not low <= real <= high or (above and real == low):
        wanted = f"a number {f'above {low:g}, up' if above else f'from {low:g}'} to {high:g}"
        raise refuse(name, wanted, value, _range_code("decimal", real, high))
    return float(real)


def _range_code(kind: str, value: float, high: float) -> str:
    """For a value that is out of range. NaN stands for one that is no number."""
    if value > high:
        return f"{kind}_above_max_value"
    return f"{kind}_below_min_value" if value <= high else "invalid_type"


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise refuse(name, "true or false", value)
    return value


def text(name: str, value: Any) -> str:
    if not isinstance(value, str) or not value:
        raise refuse(name, "a non-empty string", value)
    return value


def choice(name: str, value: Any, choices: Iterable[str]) -> str:
    """Any letter case will do."""
    choices = list(choices)
    if text(name, value).lower() not in choices:
        raise unknown(name, value, choices)
    return value.lower()


def sequence(name: str, value: Any, most: int) -> list[Any]:
    if hasattr(value, "tolist"):  # an array or a tensor
        value = value.tolist()
    if not isinstance(value, list | tuple | range | set | frozenset):
        raise refuse(name, "a list", value)
    if len(value) > most:
        raise SpecdecError(f"{name} has {len(value)} entries; the limit is {most}.")
    return list(value)


def mapping(name: str, value: Any, keys: Iterable[str] | None = None) -> dict[Any, Any]:
    if not isinstance(value, Mapping):
        raise refuse(name, "a mapping", value)
    if keys is not None:
        known = list(keys)
        for key in value:
            if key not in known:
                raise unknown(f"{name} key", key, known)
    return dict(value)


def json_object(flag: str, text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise SpecdecError(
            f'{flag} must be JSON, not {text!r:.80}: {error}. In a shell, write it as \'{{"key": "value"}}\'.'
        ) from None
    if not isinstance(value, dict):
        raise SpecdecError(f"{flag} must be a JSON object, not {text!r:.80}.")
    return value
