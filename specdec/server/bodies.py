"""What clients may send. These models check shapes and sizes; `SamplingParams` checks the values."""

import codecs
import inspect
from dataclasses import fields
from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar

import transformers
from PIL.Image import Image
from pydantic import BaseModel, ConfigDict, Field, ValidationError, ValidationInfo, field_validator, model_validator

from specdec.errors import SpecdecError
from specdec.frontend.images import MAX_PIXELS, decode_data_url
from specdec.frontend.inputs import Prompt
from specdec.sampling import MAX_LOGPROBS, SamplingParams
from specdec.server.errors import ApiError, to_json
from specdec.server.validation import by_form, explain, form, refusal

MAX_VALUES = 2**20
MAX_STRUCTURES = 2**16  # strings, keys, lists and objects
MAX_CHOICES = 128  # prompts times n
MAX_STOPS = 16
MAX_ID_ENTRIES = 1024
MAX_MESSAGES = 4096
MAX_PARTS = 256
MAX_ROLE_LENGTH = 64
MAX_IMAGES = 16
MAX_TEMPLATE_VARIABLES = 32

T = TypeVar("T")
Many = Annotated[list[T], Field(fail_fast=True)]  # or a huge bad list would make an error for each entry
Prompts = Annotated[list[T], Field(fail_fast=True, min_length=1, max_length=MAX_CHOICES)]
Text = Annotated[str, form("str")]

_SAMPLING = [field.name for field in fields(SamplingParams)]
# Passed as a template variable, one of these would steer the renderer, or replace the template itself.
_RENDERER_ARGUMENTS = frozenset(inspect.signature(transformers.PreTrainedTokenizerBase.apply_chat_template).parameters)


def _unsupported(*harmless: Any) -> Any:
    """A field that would change the answer, unless it is null or has one of these values."""
    return Field(None, description="Not supported.", json_schema_extra={"enum": [None, *harmless]})


def _ignored() -> Any:
    return Field(None, description="Has no bearing on the answer, and is ignored.")


def _prompt_form(value: Any) -> str:
    """A list goes by its first entry."""
    if not isinstance(value, list):
        return type(value).__name__
    return {"str": "texts", "list": "id lists"}.get(type(value[0]).__name__, "ids") if value else "ids"


Stop = Annotated[
    Text | Annotated[Many[str], Field(max_length=MAX_STOPS), form("list")], by_form("a string or an array of strings")
]
CompletionPrompt = Annotated[
    Text
    | Annotated[Prompts[str], form("texts")]
    | Annotated[Many[int], Field(min_length=1), form("ids")]
    | Annotated[Prompts[Many[int]], form("id lists")],
    by_form("a string, an array of token ids, or an array of either", _prompt_form),
]


class _Strict(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid")

    @field_validator("*")
    @classmethod
    def _refuse_unsupported(cls, value: Any, info: ValidationInfo) -> Any:
        field = cls.model_fields.get(info.field_name or "")
        extra: Any = field and field.json_schema_extra
        if extra and value not in extra["enum"]:
            others = "".join(f" or set it to {to_json(each)}" for each in extra["enum"][1:])
            code = "unsupported_value" if others else "unsupported_parameter"
            raise refusal(f"this server does not support it. Leave it out{others}", code)
        return value


class StreamOptions(_Strict):
    include_usage: bool | None = None
    include_obfuscation: bool | None = _ignored()


class Body(_Strict):
    """A null stands for the default, which is the checkpoint's where it has one."""

    PROMPT_FIELD: ClassVar[str]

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
    stop: Stop | None = None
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
            return cls.model_validate_json(raw.removeprefix(codecs.BOM_UTF8))
        except ValidationError as error:
            raise explain(error) from None

    def prompts(self) -> list[Prompt]:
        raise NotImplementedError

    def sampling(self) -> dict[str, Any]:
        """The `SamplingParams` that the request sets, in that class's order."""
        return {name: value for name in _SAMPLING if (value := getattr(self, name)) is not None}


class CompletionBody(Body):
    PROMPT_FIELD = "prompt"

    prompt: CompletionPrompt
    logprobs: int | None = Field(None, ge=0, le=MAX_LOGPROBS)
    best_of: Any = _unsupported(1)
    echo: Any = _unsupported(False)
    suffix: Any = _unsupported("")

    def prompts(self) -> list[Prompt]:
        single = isinstance(self.prompt, str) or isinstance(self.prompt[0], int)
        listed: list[Any] = [self.prompt] if single else list(self.prompt)
        if (choices := len(listed) * (self.n or 1)) > MAX_CHOICES:
            message = f"These prompts and n make {choices} choices; the limit is {MAX_CHOICES}."
            raise ApiError(400, message, code="integer_above_max_value", param="n")
        return [each if isinstance(each, str) else {"prompt_token_ids": each} for each in listed]

    def sampling(self) -> dict[str, Any]:
        return {"max_tokens": 16} | super().sampling()


class ImageUrl(_Strict):
    url: str = Field(description="A base64 data URL.")
    detail: Any = _unsupported("auto", "high")

    @model_validator(mode="after")
    def _refuse_locations(self) -> Self:
        if not self.url.startswith("data:"):
            raise refusal(
                "this server fetches nothing. Send the image itself, as data:image/png;base64,DATA",
                "invalid_image_url",
                "url",
            )
        return self


class _Images:
    """One request's images share the pixel limit, because a few kilobytes can decode to hundreds of megabytes."""

    def __init__(self) -> None:
        self._pixels = 0

    def decode(self, url: str) -> Image:
        image = decode_data_url(url)
        self._pixels += image.width * image.height
        if self._pixels > MAX_PIXELS:
            raise SpecdecError(f"The images have over {MAX_PIXELS:,} pixels in all. Scale them down.")
        return image


class Part(_Strict):
    type: Literal["text", "image_url"]
    text: str | None = None
    image_url: ImageUrl | None = None
    prompt_cache_breakpoint: Any = _ignored()

    @model_validator(mode="after")
    def _match_type(self) -> Self:
        if getattr(self, self.type) is None:
            raise refusal(f"a part of type {self.type} must have this field", "missing_required_parameter", self.type)
        if self.text is not None and self.image_url is not None:
            raise refusal("a part has either text or an image_url. Send two parts")
        return self

    def for_engine(self, images: _Images) -> dict[str, Any]:
        if self.image_url is None:
            return {"type": "text", "text": self.text}
        return {"type": "image", "image": images.decode(self.image_url.url)}


Content = Annotated[
    Text | Annotated[Many[Part], Field(max_length=MAX_PARTS), form("list")], by_form("a string or an array of parts")
]


class Message(_Strict):
    """A client library sends an answer back with every field that it knows, so any other field may be null."""

    model_config = ConfigDict(extra="allow")
    __pydantic_extra__: dict[str, None] = Field(init=False)

    role: str = Field(max_length=MAX_ROLE_LENGTH, examples=["system", "developer", "user", "assistant"])
    content: Content
    name: str | None = None
    annotations: Any = _ignored()
    parsed: Any = _ignored()  # the openai client's helpers add it
    audio: Any = _unsupported()
    function_call: Any = _unsupported()
    refusal: Any = _unsupported()
    tool_call_id: Any = _unsupported()
    tool_calls: Any = _unsupported([])

    def for_engine(self, images: _Images) -> dict[str, Any]:
        content = self.content if isinstance(self.content, str) else [p.for_engine(images) for p in self.content]
        return {"role": self.role, "content": content} | ({"name": self.name} if self.name else {})


class ChatBody(Body):
    PROMPT_FIELD = "messages"

    messages: Many[Message] = Field(min_length=1, max_length=MAX_MESSAGES)
    max_completion_tokens: int | None = Field(None, ge=1, le=2**63 - 1)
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
            raise refusal("it needs logprobs to be true", field="top_logprobs")
        if len({self.max_tokens, self.max_completion_tokens} - {None}) > 1:
            raise refusal("it differs from max_completion_tokens. Give one of them", field="max_tokens")
        for name, value in (self.chat_template_kwargs or {}).items():
            if name in _RENDERER_ARGUMENTS or isinstance(value, list | dict):
                message = f"{name!r:.60} is not a template variable with a plain value"
                raise refusal(message, field="chat_template_kwargs")
        parts = (part for message in self.messages if isinstance(message.content, list) for part in message.content)
        if (images := sum(part.image_url is not None for part in parts)) > MAX_IMAGES:
            raise refusal(f"there are {images} images; the limit is {MAX_IMAGES}", field="messages")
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
