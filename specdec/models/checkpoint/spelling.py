"""What each token of a vocabulary stands for, as text and as bytes."""

import re
from dataclasses import dataclass
from typing import Any

from transformers.convert_slow_tokenizer import bytes_to_unicode

REPLACEMENT = "\ufffd"  # what decoders give for bytes that are no character

_FALLBACK = re.compile("<0x([0-9A-Fa-f]{2})>")
_BYTE_LEVEL = {letter: byte for byte, letter in bytes_to_unicode().items()}


@dataclass(frozen=True, slots=True)
class Spelling:
    text: str
    data: bytes
    hidden: bool = False  # decoding skips it: a special token, or an id that only pads the model's vocabulary
    fallback: bool = False  # one of SentencePiece's byte tokens, such as <0x0A>
    partial: bool = False  # `data` is not whole characters, so `text` has U+FFFD in their place


class Spellings(dict[int, Spelling]):
    """By token id, each worked out when it is first asked for. `backend` is a `tokenizers.Tokenizer`."""

    def __init__(self, backend: Any, opening: bool) -> None:
        """A token that is `opening` a text may lose its word mark: "▁cat" is "cat" there, and " cat" later."""
        self._backend, self._opening = backend, opening
        for token, added in backend.get_added_tokens_decoder().items():
            if added.special:
                self[token] = Spelling(added.content, added.content.encode(), hidden=True)

    def __missing__(self, token: int) -> Spelling:
        self[token] = self._spell(token)
        return self[token]

    def _spell(self, token: int) -> Spelling:
        if (piece := self._backend.id_to_token(token)) is None:
            return Spelling("", b"", hidden=True)
        alone = self._backend.decode([token])
        byte = _FALLBACK.fullmatch(piece) if alone != piece else None
        if byte and alone == REPLACEMENT:
            return Spelling(alone, bytes.fromhex(byte[1]), fallback=True, partial=True)
        if REPLACEMENT in alone and all(letter in _BYTE_LEVEL for letter in piece):
            return Spelling(alone, bytes(_BYTE_LEVEL[letter] for letter in piece), partial=True)
        text = alone if self._opening else self._backend.decode([token, token])[len(alone) :]
        return Spelling(text, text.encode(), fallback=bool(byte))
