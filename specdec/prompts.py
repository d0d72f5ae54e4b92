"""Checking prompts and turning them into the engine's requests."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from specdec import checks
from specdec.errors import SpecdecError
from specdec.models.source import ModelSource
from specdec.models.tokenizer import Tokenizer
from specdec.sampling import SamplingParams
from specdec.state.request import Request
from specdec.state.text import TextStream

Prompt = str | Mapping[str, Any]

MAX_MESSAGES = 100_000
# Longer text is refused without being tokenized. Real text has 3 to 5 characters a token.
MAX_CHARACTERS_PER_TOKEN = 128

_FORMS = ("prompt", "prompt_token_ids", "messages")
_DEFAULTS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")


@dataclass(frozen=True)
class Encoded:
    text: str | None
    tokens: list[int]


class Intake:
    def __init__(self, source: ModelSource, max_model_len: int) -> None:
        self._source, self._max_model_len = source, max_model_len
        self._vocabulary, self._eos = source.shape.vocabulary, source.eos_token_ids

    def default_params(self, overrides: Mapping[str, Any]) -> SamplingParams:
        """The checkpoint's generation defaults, under `overrides`."""
        config = self._source.checkpoint.generation_config
        defaults = {key: config[key] for key in _DEFAULTS if config.get(key) is not None}
        if config.get("do_sample") is False:
            defaults["temperature"] = 0
        if config.get("max_new_tokens"):
            defaults["max_tokens"] = config["max_new_tokens"]
        return SamplingParams(**(defaults | dict(overrides)))

    def encode(self, prompt: Prompt) -> Encoded:
        if not isinstance(prompt, str | Mapping):
            raise checks.refuse("A prompt", 'a string or {"prompt_token_ids": [...]}', prompt)
        given = {"prompt": prompt} if isinstance(prompt, str) else dict(prompt)
        if given.pop("multi_modal_data", None):
            raise SpecdecError(f"{self._source.checkpoint.name} is a text model, so it takes no images.")
        checks.mapping("prompt", given, (*_FORMS, "chat_template_kwargs"))
        if sum(form in given for form in _FORMS) != 1:
            raise SpecdecError(f"A prompt has exactly one of: {', '.join(_FORMS)}.")
        if "prompt_token_ids" in given:
            encoded = Encoded(None, checks.sequence("prompt_token_ids", given["prompt_token_ids"], 2**24))
        elif "messages" in given:
            variables = checks.mapping("chat_template_kwargs", given.get("chat_template_kwargs") or {})
            encoded = self._tokenize(self._tokenizer().render(_messages(given["messages"]), variables), False)
        else:
            encoded = self._tokenize(given["prompt"], True)
        if not encoded.tokens:
            raise SpecdecError("The prompt is empty.")
        if len(encoded.tokens) >= self._max_model_len:
            raise self._too_long(f"{len(encoded.tokens)} tokens")
        return Encoded(encoded.text, self._token_ids("A prompt's token id", encoded.tokens))

    def requests(
        self, tokens: list[int], params: SamplingParams, on_update: Callable[[Request], None]
    ) -> list[Request]:
        """One for each sample."""
        if not isinstance(params, SamplingParams):
            raise checks.refuse("sampling_params", "a SamplingParams, or a list with one for each prompt", params)
        params = replace(params)  # checks fields set since it was made, and shields the request from later changes
        self._token_ids("A logit_bias token id", params.logit_bias or ())
        stop_ids = frozenset(self._token_ids("A stop token id", params.stop_token_ids or ()))
        stop_ids |= frozenset() if params.ignore_eos else self._eos
        if params.min_tokens and len(stop_ids) == self._vocabulary:
            raise SpecdecError("min_tokens cannot be met: every token is a stop token.")
        tokenizer = self._tokenizer() if params.stop else self._source.tokenizer
        return [
            Request(
                list(tokens),
                params,
                limit=min(self._max_model_len, len(tokens) + (params.max_tokens or self._max_model_len)),
                stop_ids=stop_ids,
                text=TextStream(tokenizer.decode, tokens, params.stop or ()) if tokenizer else None,
                sample_index=index,
                on_update=on_update,
            )
            for index in range(params.n)
        ]

    def _tokenizer(self) -> Tokenizer:
        if self._source.tokenizer is None:
            raise SpecdecError(
                f"{self._source.checkpoint.name} has no tokenizer, so it takes no text: "
                'give prompts as {"prompt_token_ids": [...]} and stops as stop_token_ids.'
            )
        return self._source.tokenizer

    def _tokenize(self, text: Any, add_special_tokens: bool) -> Encoded:
        if not isinstance(text, str):
            raise checks.refuse("prompt", "a string", text)
        if len(text) > MAX_CHARACTERS_PER_TOKEN * self._max_model_len:
            raise self._too_long(f"{len(text)} characters")
        return Encoded(text, self._tokenizer().encode(text, add_special_tokens) if text else [])

    def _too_long(self, size: str) -> SpecdecError:
        return SpecdecError(
            f"The prompt is too long: it has {size}, and max_model_len {self._max_model_len} must also hold one "
            "output token. Shorten the prompt or raise max_model_len."
        )

    def _token_ids(self, name: str, tokens: Iterable[Any]) -> list[int]:
        size, name = self._vocabulary, f"{name}, to be in the vocabulary,"
        return [t if type(t) is int and 0 <= t < size else checks.integer(name, t, 0, size - 1) for t in tokens]


def _messages(given: Any) -> list[dict[str, Any]]:
    messages = [checks.mapping("A message", message) for message in checks.sequence("messages", given, MAX_MESSAGES)]
    if not messages:
        raise SpecdecError("The conversation is empty.")
    for message in messages:
        checks.text("A message's role", message.get("role"))
        message["content"] = _content(message.get("content"))
    return messages


def _content(content: Any) -> str:
    if isinstance(content, str):
        return content
    if isinstance(content, list) and all(
        isinstance(part, Mapping) and part.get("type") == "text" and isinstance(part.get("text"), str)
        for part in content
    ):
        return "\n".join(part["text"] for part in content)
    raise checks.refuse("A message's content", "a string or a list of text parts", content)
