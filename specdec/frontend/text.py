"""Turning a growing list of tokens into text, and finding stop strings in it."""

from collections.abc import Callable, Sequence

Decode = Callable[[Sequence[int]], str]

_CONTEXT = 4  # tokens before the new ones, which decide such things as a leading space
_MOST_PENDING = 8  # a character spans at most 4 tokens, so a longer run holds bytes that will never be one


class TextStream:
    def __init__(self, decode: Decode, prompt: Sequence[int], stops: Sequence[str]) -> None:
        self._decode = decode
        self._stops = stops
        self._context = list(prompt[-_CONTEXT:])
        self._pending: list[int] = []
        self._taken = 0  # characters of the pending tokens that are in `text` already
        self.text = ""

    def push(self, token: int, may_stop: bool = True) -> str | None:
        """Add a token. If it completes a stop string, cut the text before that string and return it."""
        self._pending.append(token)
        before, added = len(self.text), self._pending_text()
        whole = added.rstrip("\ufffd") if len(self._pending) < _MOST_PENDING else added.removesuffix("\ufffd")
        self.text += whole[self._taken :]
        self._taken = max(self._taken, len(whole))
        if added and whole == added:
            self._context, self._pending, self._taken = self._pending, [], 0
        if not (self._stops and may_stop):
            return None
        found = [
            (at, stop) for stop in self._stops if (at := self.text.find(stop, max(0, before - len(stop) + 1))) >= 0
        ]
        if not found:
            return None
        at, stop = min(found, key=lambda match: (match[0] + len(match[1]), match[0]))
        self.text, self._pending, self._taken = self.text[:at], [], 0
        return stop

    def finish(self) -> None:
        """No more tokens will come, so hold nothing back."""
        self.text += self._pending_text()[self._taken :]
        self._pending, self._stops = [], ()

    def settled(self) -> int:
        """How much of `text` cannot turn out to be part of a stop string."""
        end = len(self.text)
        for stop in self._stops:
            at = self.text.find(stop[0], max(0, len(self.text) - len(stop) + 1))
            while 0 <= at < end and not stop.startswith(self.text[at:]):
                at = self.text.find(stop[0], at + 1)
            end = min(end, at) if at >= 0 else end
        return end

    def _pending_text(self) -> str:
        known, text = self._decode(self._context), self._decode(self._context + self._pending)
        # They differ where the prompt ends inside a character.
        return text[len(known) :] if text.startswith(known) else self._decode(self._pending)
