"""Finding stop strings in text that comes in pieces, at a cost that does not grow with the text."""

from bisect import bisect_left
from collections.abc import Sequence
from itertools import compress


class StopFinder:
    """Holds back the longest end of the text that starts a stop string. Any later match lies within it."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = sorted(stops)
        self._held = ""
        self._shown = b""  # for each held character, 1 if it is output and 0 if it spells a special token

    def names(self, special: str) -> bool:
        """Whether a stop string has this special token in it."""
        return bool(special) and any(special in stop for stop in self._stops)

    def push(self, text: str, may_stop: bool, special: bool = False) -> tuple[str, str | None]:
        """The text that is now known to come before any stop string, and the first one that `text` completes.

        A `special` token's spelling counts towards the stop strings that have all of it, and is never output.
        """
        if not self._stops:
            return text, None
        before = len(self._held)
        self._held += text
        self._shown += (b"\0" if special else b"\1") * len(text)
        if may_stop:
            stops = [stop for stop in self._stops if text in stop] if special else self._stops
            found = [
                (at + len(stop), at, stop)
                for stop in stops
                if stop in self._held and (at := self._held.find(stop, max(0, before - len(stop) + 1))) >= 0
            ]
            if found:
                _, at, stop = min(found)
                return self._release(at), stop
        start = 0  # it passes each character once, since what it passes is released
        while not self._starts_a_stop(self._held[start:]):
            start += 1
        return self._release(start), None

    def flush(self) -> str:
        return self._release(len(self._held))

    def _starts_a_stop(self, text: str) -> bool:
        at = bisect_left(self._stops, text)
        return at < len(self._stops) and self._stops[at].startswith(text)

    def _release(self, count: int) -> str:
        text, shown = self._held[:count], self._shown[:count]
        self._held, self._shown = self._held[count:], self._shown[count:]
        return "".join(compress(text, shown))
