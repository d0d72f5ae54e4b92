"""Checking prompts and turning them into the engine's requests."""

import random
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from specdec.common import checks
from specdec.engine.prompt_image import PromptImage
from specdec.engine.request import Request
from specdec.errors import InputError, SpecdecError
from specdec.frontend.conversations import MAX_IMAGES, Template, read_messages
from specdec.frontend.grammars import GrammarCompiler
from specdec.frontend.images import as_rgb
from specdec.models.checkpoint.tokenizer import Tokenizer
from specdec.models.source import ModelSource
from specdec.sampling import SamplingParams

Prompt = str | Mapping[str, Any]

MAX_SALT_LENGTH = 1024

_FORMS = ("prompt", "prompt_token_ids", "messages")
_EXTRAS = ("chat_template_kwargs", "multi_modal_data", "cache_salt", "add_special_tokens")
_DEFAULTS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")


@dataclass(frozen=True)
class Encoded:
    text: str | None
    tokens: list[int]
    images: tuple[PromptImage, ...] = ()
    chat: bool = False  # the output is then a text of its own, and not the prompt's continuation
    salt: str | None = None  # only prompts with the same salt share the cache


class InputProcessor:
    def __init__(self, source: ModelSource, max_model_len: int, seed: int | None = None) -> None:
        """`seed` draws the seeds of the requests that have none."""
        self._seeds = None if seed is None else random.Random(seed)
        self._source, self._max_model_len = source, max_model_len
        self.tokenizer = source.tokenizer
        self._vocabulary, self._eos = source.arch.vocabulary, source.eos_token_ids
        banned = source.checkpoint.generation_config.get("suppress_tokens") or ()
        name = f"suppress_tokens in the generation_config.json of {source.checkpoint.name}"
        self._bans = dict.fromkeys(self._token_ids(name, checks.sequence(name, banned, self._vocabulary)), -100.0)

    def with_limit(self, max_model_len: int) -> "InputProcessor":
        """For counting the tokens of prompts that are too long to run."""
        return InputProcessor(self._source, max_model_len)

    def default_params(self, overrides: Mapping[str, Any]) -> SamplingParams:
        """The checkpoint's generation defaults, under `overrides`."""
        config = self._source.checkpoint.generation_config
        defaults = {key: config[key] for key in _DEFAULTS if config.get(key) is not None}
        if config.get("do_sample") is False:
            defaults["temperature"] = 0
        if config.get("max_new_tokens"):
            defaults["max_tokens"] = config["max_new_tokens"]
        defaults = {key: value for key, value in defaults.items() if key not in overrides}
        try:
            SamplingParams(**defaults)
        except SpecdecError as error:
            raise SpecdecError(
                f"The generation_config.json of {self._source.checkpoint.name} has a bad default: {error}"
            ) from None
        return SamplingParams(**defaults, **overrides)

    def encode(self, prompt: Prompt | Encoded) -> Encoded:
        if isinstance(prompt, Encoded):
            return prompt
        if not isinstance(prompt, str | Mapping):
            raise checks.refuse("A prompt", 'a string or {"prompt_token_ids": [...]}', prompt)
        given = {"prompt": prompt} if isinstance(prompt, str) else dict(prompt)
        checks.mapping("prompt", given, (*_FORMS, *_EXTRAS))
        if sum(form in given for form in _FORMS) != 1:
            raise SpecdecError(f"A prompt has exactly one of: {', '.join(_FORMS)}.")
        pictures = _pictures(given.get("multi_modal_data"))
        messages = read_messages(given["messages"], pictures) if "messages" in given else []
        if pictures:
            _ = self._source.preprocessor  # a text model refuses here, before its template does
        if "prompt_token_ids" in given:
            if isinstance(ids := given["prompt_token_ids"], set | frozenset):  # it has no order
                raise checks.refuse("prompt_token_ids", "a list", ids)
            encoded = Encoded(None, checks.sequence("prompt_token_ids", ids, 2**24))
        elif "messages" in given:
            variables = checks.mapping("chat_template_kwargs", given.get("chat_template_kwargs") or {})
            encoded = self._tokenize(Template(self._tokenizer(), variables).render(messages), False)
        else:
            special = checks.flag("add_special_tokens", given.get("add_special_tokens", True))
            encoded = self._tokenize(given["prompt"], special)
        if not encoded.tokens:
            raise SpecdecError("The prompt is empty.")
        if len(encoded.tokens) >= self._max_model_len:
            raise self._too_long(f"{len(encoded.tokens)} tokens")
        encoded = self._expanded(encoded.text, self._token_ids("A prompt's token id", encoded.tokens), pictures)
        return replace(encoded, chat="messages" in given, salt=_salt(given.get("cache_salt")))

    def requests(
        self, tokens: list[int], params: SamplingParams, images: tuple[PromptImage, ...] = (), salt: str | None = None
    ) -> list[Request]:
        """One for each sample."""
        if not isinstance(params, SamplingParams):
            raise checks.refuse("sampling_params", "a SamplingParams, or a list with one for each prompt", params)
        params = replace(params)  # checks fields set since it was made, and shields the request from later changes
        self._token_ids("A logit_bias token id", params.logit_bias or ())
        if self._bans:
            params.logit_bias = self._bans | dict(params.logit_bias or {})
        stop_ids = frozenset(self._token_ids("A stop token id", params.stop_token_ids or ()))
        stop_ids |= frozenset() if params.ignore_eos else self._eos
        if params.min_tokens and len(stop_ids) == self._vocabulary:
            raise SpecdecError("min_tokens cannot be met: every token is a stop token.")
        if params.stop:
            self._tokenizer()  # refuses if there is none
        if params.seed is None and self._seeds:
            params.seed = self._seeds.getrandbits(64)
        constraint, params.structured_outputs = params.structured_outputs, None  # the workers have no use for it
        grammars = self._compiler.grammars(constraint, params.n) if constraint else [None] * params.n
        return [
            Request(
                list(tokens),
                params,
                limit=min(self._max_model_len, len(tokens) + (params.max_tokens or self._max_model_len)),
                stop_ids=stop_ids,
                sample_index=index,
                images=images,
                salt=salt,
                grammar=grammar,
            )
            for index, grammar in enumerate(grammars)
        ]

    @cached_property
    def _compiler(self) -> GrammarCompiler:
        return GrammarCompiler(self._tokenizer(), self._vocabulary, self._eos)

    def _expanded(self, text: str | None, tokens: list[int], pictures: list[Any]) -> Encoded:
        """Each picture's one placeholder becomes one for each of its tokens."""
        if (vision := self._source.family.vision) is None:
            return Encoded(text, tokens)
        places = [at for at, token in enumerate(tokens) if token == vision.placeholder]
        if len(places) != len(pictures):
            spelt = f", {self.tokenizer.spellings[vision.placeholder].text}" if self.tokenizer else ""
            raise SpecdecError(
                f"The prompt has {len(places)} image placeholder(s) (token {vision.placeholder}{spelt}) but "
                f"{len(pictures)} image(s). Give one placeholder for each image, or let the chat template write them."
            )
        images, added, preprocessor = [], 0, self._source.preprocessor
        for number, (place, given) in enumerate(zip(places, pictures, strict=True), 1):
            picture = as_rgb(given, name := f"Image {number}")
            (rows, columns), start = preprocessor.grid(picture, name), place + added
            added += rows * columns - 1
            if len(tokens) + added >= self._max_model_len:
                raise self._too_long(f"{len(tokens) + added} tokens with the {rows * columns} of image {number}")
            images.append(preprocessor.scaled(picture, start, rows, columns))
        for image in images:
            tokens[image.start : image.start + 1] = [vision.placeholder] * (image.end - image.start)
        return Encoded(text, tokens, tuple(images))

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
        if self._tokenizer().surely_exceeds(text, self._max_model_len):
            raise self._too_long(f"{len(text)} characters, which make over {self._max_model_len} tokens")
        return Encoded(text, self._tokenizer().encode(text, add_special_tokens) if text else [])

    def _too_long(self, size: str) -> SpecdecError:
        return InputError(
            f"The prompt is too long: it has {size}, and max_model_len {self._max_model_len} must also hold one "
            "output token. Shorten the prompt or raise max_model_len.",
            "context_length_exceeded",
        )

    def _token_ids(self, name: str, tokens: Iterable[Any]) -> list[int]:
        size, name = self._vocabulary, f"{name}, to be in the vocabulary,"
        return [t if type(t) is int and 0 <= t < size else checks.integer(name, t, 0, size - 1) for t in tokens]


def _salt(given: Any) -> str | None:
    if given is not None and len(checks.text("cache_salt", given)) > MAX_SALT_LENGTH:
        raise checks.refuse("cache_salt", f"at most {MAX_SALT_LENGTH} characters", given)
    return given


def _pictures(data: Any) -> list[Any]:
    given = checks.mapping("multi_modal_data", {} if data is None else data, ["image"]).get("image")
    if given is None:
        return []
    return checks.sequence("multi_modal_data.image", given, MAX_IMAGES) if isinstance(given, list | tuple) else [given]
