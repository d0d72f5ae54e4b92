"""Decoding tokens one at a time, to the text that the tokenizer gives for all of them at once.

The tokenizer's own `DecodeStream` gets the tokens that are whole characters. The others go to Python's UTF-8 decoder,
because with them `DecodeStream` raises at a stray byte, repeats a prompt that ends inside a character, holds back the
characters before an unfinished one, and slows down with each U+FFFD in a row.
"""

import codecs
from collections.abc import Sequence
from itertools import islice
from typing import NamedTuple

from tokenizers.decoders import DecodeStream

from specdec.models.checkpoint.spelling import REPLACEMENT, Spelling
from specdec.models.checkpoint.tokenizer import Tokenizer

_CONTEXT = 16  # tokens of the prompt that are decoded before the output


class _Bytes(NamedTuple):
    """Where a run of bytes stands. Each method gives the text that is now certain, and the state after it."""

    held: bytes = b""  # the start of a character
    fallback: bool = False  # they are SentencePiece's byte tokens
    broken: bool = False  # one of those was no character, so the tokenizer gives U+FFFD for each of the run
    in_prompt: int = 0  # the U+FFFD that `held` already made at the end of the prompt's text

    def add(self, spelling: Spelling) -> tuple[str, "_Bytes"]:
        data = self.held + spelling.data
        if not self.broken:
            try:
                text, used = codecs.utf_8_decode(data, "strict" if spelling.fallback else "replace", False)
            except UnicodeDecodeError:
                pass
            else:
                return self._new(text), _Bytes(data[used:], spelling.fallback, in_prompt=0 if text else self.in_prompt)
        return self._new(REPLACEMENT * len(data)), _Bytes(fallback=True, broken=True)

    def end(self) -> tuple[str, "_Bytes"]:
        text = REPLACEMENT * len(self.held) if self.fallback else self.held.decode(errors="replace")
        return self._new(text), _NO_BYTES

    def takes(self, spelling: Spelling) -> bool:
        return spelling.partial or (spelling.fallback and (self.broken or bool(self.held)))

    def _new(self, text: str) -> str:
        return text.removeprefix(REPLACEMENT * self.in_prompt)


_NO_BYTES = _Bytes()


class Decoder:
    """Decodes the continuation of `context`. A character that `context` leaves unfinished belongs to the continuation.

    Text is never taken back. That is the one departure from the tokenizer, which turns a whole run of SentencePiece's
    byte tokens into U+FFFD if a later byte of it is no character.
    """

    def __init__(self, tokenizer: Tokenizer, context: Sequence[int]) -> None:
        self._tokenizer, self._spellings = tokenizer, tokenizer.opening_spellings
        self._stream: DecodeStream | None = None
        self._bytes = _NO_BYTES
        for token in _tail(tokenizer, context):
            self.step(token)
        self._bytes = self._bytes._replace(in_prompt=len(self._bytes.end()[0]))

    def spelling(self, token: int) -> Spelling:
        """Of `token`, if it came next."""
        return self._spellings[token]

    def peek(self, token: int) -> str:
        """What `step` would give."""
        spelling = self._spellings[token]
        if spelling.hidden:
            return ""
        if self._bytes.takes(spelling):
            return self._bytes.add(spelling)[0]
        return self._bytes.end()[0] + spelling.text if self._bytes.held else spelling.text

    def step(self, token: int) -> str:
        """The characters that `token` completes."""
        spelling = self._spellings[token]
        if spelling.hidden:
            return ""
        if self._bytes.takes(spelling):
            text, self._bytes = self._bytes.add(spelling)
        elif spelling.text.endswith(REPLACEMENT):  # the character itself, which the stream would hold back
            text = self.flush() + spelling.text
        else:
            text = self.flush() + self._streamed(token)
        self._spellings = self._tokenizer.spellings
        return text

    def flush(self) -> str:
        """Give up on an unfinished character."""
        if self._bytes is _NO_BYTES:
            return ""
        text, self._bytes = self._bytes.end()
        return text

    def _streamed(self, token: int) -> str:
        if self._stream is None:  # after text that it has not seen, any token tells it that this is not the opening
            self._stream = DecodeStream([token] if self._spellings is self._tokenizer.spellings else [])
        return self._stream.step(self._tokenizer.backend, token) or ""


def _tail(tokenizer: Tokenizer, tokens: Sequence[int]) -> list[int]:
    """The last few that decoding does not skip, from the start of a character."""
    spellings = tokenizer.spellings
    tail = list(islice((token for token in reversed(tokens) if not spellings[token].hidden), _CONTEXT))
    if len(tail) == _CONTEXT:
        for _ in range(3):  # a character has at most 3 continuation bytes
            if b"\x80" <= spellings[tail[-1]].data < b"\xc0":
                tail.pop()
    return tail[::-1]
