"""A checkpoint's tokenizer and chat template, through transformers."""

from collections.abc import Sequence
from typing import Any

import transformers

from specdec.common.textfiles import read_json_object
from specdec.errors import SpecdecError
from specdec.models.checkpoint.files import Checkpoint

_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")


class Tokenizer:
    def __init__(self, inner: Any) -> None:
        self.inner = inner
        self._backend = _plain_backend(inner)

    @classmethod
    def find(cls, checkpoint: Checkpoint) -> "Tokenizer | None":
        if not any((checkpoint.folder / name).is_file() for name in _FILES):
            return None
        try:
            inner = transformers.AutoTokenizer.from_pretrained(checkpoint.folder, trust_remote_code=False)
        except Exception as error:  # the Rust tokenizer raises plain Exception
            raise SpecdecError(f"The tokenizer of {checkpoint.name} cannot be loaded: {error}") from error
        if (path := checkpoint.folder / "chat_template.json").is_file():  # a vision model's, which knows of images
            inner.chat_template = read_json_object(path).get("chat_template")
        return cls(inner)

    @property
    def eos_token_id(self) -> int | None:
        return self.inner.eos_token_id

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise SpecdecError(f"The prompt is not valid Unicode at character {error.start}.") from error
        return self.inner.encode(text, add_special_tokens=add_special_tokens, verbose=False)

    def decode(self, tokens: Sequence[int]) -> str:
        if self._backend is not None:
            return self._backend.decode(tokens, skip_special_tokens=True)
        return self.inner.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False)

    def spell(self, token: int) -> str:
        return self.inner.decode([token], clean_up_tokenization_spaces=False)

    def render(self, messages: list[dict[str, Any]], variables: dict[str, Any]) -> str:
        """The conversation as a prompt for the next turn. transformers renders templates in a sandbox."""
        if not self.inner.chat_template:
            raise SpecdecError("This model has no chat template. Give it a plain prompt instead of messages.")
        try:
            return self.inner.apply_chat_template(messages, tokenize=False, add_generation_prompt=True, **variables)
        except Exception as error:  # a template can raise anything
            raise SpecdecError(f"The chat template refused the messages: {error}") from error

    def tokens_by_id(self) -> dict[int, str]:
        return {at: token for token, at in self.inner.get_vocab().items()}

    def added_ids(self) -> set[int]:
        return set(self.inner.get_added_vocab().values())


def _plain_backend(inner: Any) -> Any:
    """The Rust tokenizer, if the class adds nothing to its decoding. transformers' wrapper takes most of a call."""
    base, own = transformers.PreTrainedTokenizerFast, type(inner)
    plain = all(getattr(own, name, None) is getattr(base, name, None) for name in ("decode", "_decode"))
    return inner.backend_tokenizer if plain and isinstance(inner, base) else None
