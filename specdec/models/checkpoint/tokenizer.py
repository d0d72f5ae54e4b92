"""A checkpoint's tokenizer and chat template, through transformers."""

import re
from pathlib import Path
from typing import Any

import sentencepiece
import transformers

from specdec.common.textfiles import read_json_object
from specdec.errors import SpecdecError
from specdec.models.checkpoint import kimi
from specdec.models.checkpoint.files import Checkpoint
from specdec.models.checkpoint.spelling import Spellings

_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")

# For counting a long text's tokens in chunks
_CHUNK_CHARACTERS = 2**15
_OVERLAP_CHARACTERS = 2**10


class Tokenizer:
    def __init__(self, inner: Any) -> None:
        self.inner, self.backend = inner, inner.backend_tokenizer
        self.spellings, self.opening_spellings = Spellings(self.backend, False), Spellings(self.backend, True)
        added = self.backend.get_added_tokens_decoder().values()
        self._swallows_spaces = any(token.lstrip or token.rstrip for token in added)
        # A cut can shift the tokens of a long run of one character, which leaves more of them at each end of the run.
        self._tokens_a_cut = 2 * max([8, *(len(token.content) for token in added)])

    @classmethod
    def find(cls, checkpoint: Checkpoint) -> "Tokenizer | None":
        is_kimis = not checkpoint.gguf and kimi.has_tokenizer(checkpoint.folder)
        if not (checkpoint.gguf or is_kimis or any((checkpoint.folder / name).is_file() for name in _FILES)):
            return None
        try:
            if checkpoint.gguf:
                from specdec.models.checkpoint.gguf.vocabulary import build_tokenizer

                return None if (inner := build_tokenizer(checkpoint.gguf)) is None else cls(inner)
            inner = kimi.build_tokenizer(checkpoint.folder) if is_kimis else _load(checkpoint.folder)
        except Exception as error:  # the Rust tokenizer raises plain Exception
            raise SpecdecError(f"The tokenizer of {checkpoint.name} cannot be loaded: {error}") from error
        if (path := checkpoint.folder / "chat_template.json").is_file():  # a vision model's, which knows of images
            inner.chat_template = read_json_object(path).get("chat_template")
        return cls(inner)

    @property
    def eos_token_id(self) -> int | None:
        return self.inner.eos_token_id

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """A text that starts with the BOS token does not get another."""
        _check_unicode(text)
        found = self.inner(text, add_special_tokens=add_special_tokens, return_special_tokens_mask=True, verbose=False)
        tokens, added = found["input_ids"], found["special_tokens_mask"]
        return tokens[1:] if added[:2] == [1, 0] and tokens[0] == tokens[1] else tokens

    def surely_exceeds(self, text: str, limit: int) -> bool:
        """Whether `text` is plainly over `limit` tokens. It reads no further than that, and a chunk at a time.

        Where this is false, the text's tokens are few enough for `encode` to count them exactly.
        """
        if len(text) <= max(limit, _CHUNK_CHARACTERS):
            return False
        _check_unicode(text)
        count = 0
        for start in range(0, len(text), _CHUNK_CHARACTERS):
            # Each chunk is read with the end of the one before, so that a token that spans the cut counts once.
            before = text[max(0, start - _OVERLAP_CHARACTERS) : start]
            chunk = text[start : start + _CHUNK_CHARACTERS]
            count += self._count(before + chunk) - self._count(before) - self._tokens_a_cut
            if count > limit:
                return True
        return False

    def render(self, messages: list[dict[str, Any]], variables: dict[str, Any]) -> str:
        """The conversation as a prompt, by default for the next turn. transformers renders templates in a sandbox."""
        if not self.inner.chat_template:
            raise SpecdecError("This model has no chat template. Give it a plain prompt instead of messages.")
        try:
            return self.inner.apply_chat_template(
                messages, tokenize=False, **{"add_generation_prompt": True} | variables
            )
        except Exception as error:  # a template can raise anything
            raise SpecdecError(f"The chat template refused the messages: {error}") from error

    def tokens_by_id(self) -> dict[int, str]:
        return {at: token for token, at in self.inner.get_vocab().items()}

    def added_ids(self) -> set[int]:
        return set(self.inner.get_added_vocab().values())

    def _count(self, chunk: str) -> int:
        # A token outside the chunk may swallow all the white space at either end of it.
        return len(self.encode(chunk.strip() if self._swallows_spaces else chunk, False))


def _load(folder: Path) -> Any:
    """transformers' choice of class, unless that has no Rust tokenizer or misreads the files."""
    whole, pieces = folder / "tokenizer.json", folder / "tokenizer.model"
    generic, converted = transformers.PreTrainedTokenizerFast, pieces.is_file() and not whole.is_file()
    try:
        inner = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except Exception:
        if converted:  # For a damaged file, transformers' advice is to install tiktoken. This raises the true cause.
            sentencepiece.SentencePieceProcessor(model_file=str(pieces))
        raise
    if not isinstance(inner, generic):
        inner = generic.from_pretrained(folder)
    if "ByteLevel" in str(inner.backend_tokenizer.decoder):
        return inner
    # A class such as LlamaTokenizer builds its own pipeline. Over a byte-level vocabulary, that drops white space.
    if whole.is_file() and re.search(rb'"type":\s*"ByteLevel"', whole.read_bytes()):
        return generic.from_pretrained(folder)
    # In transformers 5.17, the generic class leaves out the word mark that SentencePiece puts before a text.
    if converted and type(inner) is generic:
        original = sentencepiece.SentencePieceProcessor(model_file=str(pieces))
        if inner.tokenize("the") != original.encode("the", out_type=str):
            return transformers.LlamaTokenizer.from_pretrained(folder)
    return inner


def _check_unicode(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise SpecdecError(f"The prompt is not valid Unicode at character {error.start}.") from error
