"""What clients may send. These models check shapes and sizes; `SamplingParams` checks the values."""

import inspect
from dataclasses import fields
from typing import Annotated, Any, Literal, Self, TypeVar

import transformers
from PIL.Image import Image
from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator
from pydantic_core import PydanticCustomError

from specdec.frontend.images import MAX_PIXELS, decode_data_url
from specdec.frontend.inputs import Prompt
from specdec.sampling import MAX_LOGPROBS, SamplingParams
from specdec.server.errors import ApiError, to_json

MAX_VALUES = 2**20
MAX_STRUCTURES = 2**16  # strings, keys, lists and objects
MAX_CHOICES = 128  # prompts times n
MAX_STOPS = 16
MAX_ID_ENTRIES = 1024
MAX_MESSAGES = 4096
MAX_PARTS = 256
MAX_IMAGES = 16
MAX_TEMPLATE_VARIABLES = 32

T = TypeVar("T")
Many = Annotated[list[T], Field(fail_fast=True)]  # or a huge bad list would make an error for each entry
Prompts = Annotated[list[T], Field(fail_fast=True, min_length=1, max_length=MAX_CHOICES)]

_SAMPLING = frozenset(field.name for field in fields(SamplingParams))
# Passed as a template variable, one of these would steer the renderer, or replace the template itself.
_RENDERER_ARGUMENTS = frozenset(inspect.signature(transformers.PreTrainedTokenizerBase.apply_chat_template).parameters)


def _unsupported(*harmless: Any) -> Any:
    """A field that would change the answer, unless it is null or has one of these values."""
    return Field(None, description="Not supported.", json_schema_extra={"enum": [None, *harmless]})


def _ignored() -> Any:
    return Field(None, description="Has no bearing on the answer, and is ignored.")


def _refusal(field: str, message: str) -> PydanticCustomError:
    return PydanticCustomError("refused", "{message}", {"field": field, "message": message})


class _Strict(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid")

    @model_validator(mode="after")
    def _refuse_unsupported(self) -> Self:
        for name in sorted(self.model_fields_set):
            extra: Any = type(self).model_fields[name].json_schema_extra
            if extra and getattr(self, name) not in extra["enum"]:
                others = "".join(f" or set it to {to_json(value)}" for value in extra["enum"][1:])
                raise _refusal(name, f"this server does not support it. Leave it out{others}")
        return self


class StreamOptions(_Strict):
    include_usage: bool | None = None
    include_obfuscation: bool | None = _ignored()


class Body(_Strict):
    """A null stands for the default, which is the checkpoint's where it has one."""

    model: str | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    n: int | None = Field(None, ge=1, le=MAX_CHOICES)
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    seed: int | None = None
    max_tokens: int | None = None
    min_tokens: int | None = None
    stop: Annotated[Many[str], Field(max_length=MAX_STOPS)] | str | None = None
    stop_token_ids: Many[int] | None = Field(None, max_length=MAX_ID_ENTRIES)
    ignore_eos: bool | None = None
    repetition_penalty: float | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    logit_bias: dict[str, Any] | None = Field(None, max_length=MAX_ID_ENTRIES)
    user: str | None = _ignored()

    @classmethod
    def parse(cls, raw: bytes) -> Self:
        _check_counts(raw)
        try:
            return cls.model_validate_json(raw)
        except ValidationError as error:
            raise _explained(error) from None

    def prompts(self) -> list[Prompt]:
        raise NotImplementedError

    def sampling(self) -> dict[str, Any]:
        """The `SamplingParams` that the request sets."""
        return {name: value for name in _SAMPLING if (value := getattr(self, name)) is not None}


class CompletionBody(Body):
    prompt: str | Prompts[str] | Annotated[Many[int], Field(min_length=1)] | Prompts[Many[int]]
    logprobs: int | None = Field(None, ge=0, le=MAX_LOGPROBS)
    best_of: Any = _unsupported(1)
    echo: Any = _unsupported(False)
    suffix: Any = _unsupported("")

    def prompts(self) -> list[Prompt]:
        single = isinstance(self.prompt, str) or isinstance(self.prompt[0], int)
        listed: list[Any] = [self.prompt] if single else list(self.prompt)
        if (choices := len(listed) * (self.n or 1)) > MAX_CHOICES:
            raise ApiError(400, f"These prompts and n make {choices} choices; the limit is {MAX_CHOICES}.", param="n")
        return [each if isinstance(each, str) else {"prompt_token_ids": each} for each in listed]

    def sampling(self) -> dict[str, Any]:
        return {"max_tokens": 16} | super().sampling()


class ImageUrl(_Strict):
    url: str = Field(description="A base64 data URL.")
    detail: Any = _unsupported("auto", "high")

    @model_validator(mode="after")
    def _refuse_locations(self) -> Self:
        if not self.url.startswith("data:"):
            raise _refusal("url", "this server fetches nothing. Send the image itself, as data:image/png;base64,DATA")
        return self


class _Images:
    """One request's images share the pixel limit, because a few kilobytes can decode to hundreds of megabytes."""

    def __init__(self) -> None:
        self._pixels = 0

    def decode(self, url: str) -> Image:
        image = decode_data_url(url)
        self._pixels += image.width * image.height
        if self._pixels > MAX_PIXELS:
            raise ApiError(
                400, f"The images have over {MAX_PIXELS:,} pixels in all. Scale them down.", param="messages"
            )
        return image


class Part(_Strict):
    type: Literal["text", "image_url"]
    text: str | None = None
    image_url: ImageUrl | None = None
    prompt_cache_breakpoint: Any = _ignored()

    @model_validator(mode="after")
    def _match_type(self) -> Self:
        if getattr(self, self.type) is None or (self.text is not None and self.image_url is not None):
            raise _refusal(self.type, f"a part of type {self.type} must have this field, and no other content")
        return self

    def for_engine(self, images: _Images) -> dict[str, Any]:
        if self.image_url is None:
            return {"type": "text", "text": self.text}
        return {"type": "image", "image": images.decode(self.image_url.url)}


class Message(_Strict):
    role: Literal["system", "developer", "user", "assistant"]
    content: Annotated[Many[Part], Field(max_length=MAX_PARTS)] | str
    name: str | None = None
    annotations: Any = _ignored()
    audio: Any = _unsupported()
    function_call: Any = _unsupported()
    refusal: Any = _unsupported()
    tool_calls: Any = _unsupported([])

    def for_engine(self, images: _Images) -> dict[str, Any]:
        role = "system" if self.role == "developer" else self.role
        content = self.content if isinstance(self.content, str) else [p.for_engine(images) for p in self.content]
        return {"role": role, "content": content} | ({"name": self.name} if self.name else {})


class ChatBody(Body):
    messages: Many[Message] = Field(min_length=1, max_length=MAX_MESSAGES)
    max_completion_tokens: int | None = None
    logprobs: bool | None = None
    top_logprobs: int | None = Field(None, ge=0, le=MAX_LOGPROBS)
    chat_template_kwargs: dict[str, Any] | None = Field(None, max_length=MAX_TEMPLATE_VARIABLES)
    audio: Any = _unsupported()
    function_call: Any = _unsupported("none", "auto")
    functions: Any = _unsupported([])
    modalities: Any = _unsupported(["text"])
    moderation: Any = _unsupported()
    reasoning_effort: Any = _unsupported()
    response_format: Any = _unsupported({"type": "text"})
    tool_choice: Any = _unsupported("none", "auto")
    tools: Any = _unsupported([])
    verbosity: Any = _unsupported()
    web_search_options: Any = _unsupported()
    metadata: Any = _ignored()
    parallel_tool_calls: bool | None = _ignored()
    prediction: Any = _ignored()
    prompt_cache_key: str | None = _ignored()
    prompt_cache_options: Any = _ignored()
    prompt_cache_retention: str | None = _ignored()
    safety_identifier: str | None = _ignored()
    service_tier: str | None = _ignored()
    store: bool | None = _ignored()

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise _refusal("top_logprobs", "it needs logprobs to be true")
        if len({self.max_tokens, self.max_completion_tokens} - {None}) > 1:
            raise _refusal("max_tokens", "it differs from max_completion_tokens. Give one of them")
        for name, value in (self.chat_template_kwargs or {}).items():
            if name in _RENDERER_ARGUMENTS or isinstance(value, list | dict):
                raise _refusal("chat_template_kwargs", f"{name!r:.60} is not a template variable with a plain value")
        parts = (part for message in self.messages if isinstance(message.content, list) for part in message.content)
        if (images := sum(part.image_url is not None for part in parts)) > MAX_IMAGES:
            raise _refusal("messages", f"there are {images} images; the limit is {MAX_IMAGES}")
        return self

    def prompts(self) -> list[Prompt]:
        images = _Images()
        messages = [message.for_engine(images) for message in self.messages]
        return [{"messages": messages, "chat_template_kwargs": self.chat_template_kwargs}]

    def sampling(self) -> dict[str, Any]:
        logprobs = (self.top_logprobs or 0) if self.logprobs else None
        return {"max_tokens": self.max_completion_tokens} | super().sampling() | {"logprobs": logprobs}


def _check_counts(raw: bytes) -> None:
    """Parsing holds the interpreter lock, so millions of tiny values would stall every stream for seconds."""
    pieces = raw.replace(b"\\\\", b"").replace(b'\\"', b"").split(b'"', 2 * MAX_STRUCTURES + 2)
    outside = b"".join(pieces[::2])  # of strings
    if len(pieces) // 2 + outside.count(b"[") + outside.count(b"{") > MAX_STRUCTURES:
        raise ApiError(400, f"The request body has over {MAX_STRUCTURES:,} strings, lists and objects.")
    if outside.count(b",") >= MAX_VALUES:
        raise ApiError(400, f"The request body has over {MAX_VALUES:,} values.")


def _explained(error: ValidationError) -> ApiError:
    """A union fails once for each of its forms. The form that got furthest is the one that was meant."""
    problems = error.errors(include_url=False, include_input=False)
    problem = max(
        problems, key=lambda each: (each["type"] != "extra_forbidden", len(each["loc"]), each["type"] == "too_long")
    )
    path = [str(step)[:60] for step in problem["loc"] if step != "str" and "[" not in str(step)]  # less the forms
    if problem["type"] == "refused":
        path.append(problem["ctx"]["field"])
    cause = "this server does not know this field" if problem["type"] == "extra_forbidden" else problem["msg"]
    param = ".".join(path) or None
    return ApiError(400, f"{param or 'The request body'}: {cause}.", param=param)
