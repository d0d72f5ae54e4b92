"""Deltas as OpenAI's completions and chunks."""

import secrets
import time
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, ClassVar

from specdec.outputs import Delta, RequestOutput
from specdec.sampling import SamplingParams
from specdec.server.errors import to_json
from specdec.server.logprobs import chat_logprobs, text_logprobs

Json = dict[str, Any]
Parts = list[bytes | bytearray]  # JSON, once joined


def event(content: Json) -> str:
    return f"data: {to_json(content)}\n\n"


class _WholeChoice:
    """A choice that grows. Logprobs become JSON as they come, since all at once they can take seconds."""

    def __init__(self) -> None:
        self.texts: list[str] = []
        self.finish_reason: str | None = None
        self._logprobs: dict[str, bytearray | None] = {}  # each list's entries, without the brackets

    def add_logprobs(self, logprobs: Json) -> None:
        for name, entries in logprobs.items():
            held = self._logprobs.setdefault(name, None if entries is None else bytearray())
            if entries and held is not None:
                held += ("," * bool(held) + to_json(entries)[1:-1]).encode()

    def logprobs(self) -> Parts:
        parts: Parts = []
        for name, held in self._logprobs.items():
            parts.append(f"{',' if parts else '{'}{to_json(name)}:".encode())
            parts += [b"null"] if held is None else [b"[", held, b"]"]
        return [*parts, b"}"] if parts else [b"null"]


class Answer(ABC):
    """One request's answer: any number of `add` and then `whole`, or `opening`, any number of `events`, `closing`."""

    _PREFIX: ClassVar[str]
    _WHOLE: ClassVar[str]
    _CHUNK: ClassVar[str]

    def __init__(self, model: str, params: SamplingParams, include_usage: bool) -> None:
        self._params, self._include_usage = params, include_usage
        self._head = {"id": self._PREFIX + secrets.token_hex(12), "created": int(time.time()), "model": model}
        self._outputs: list[RequestOutput] = []
        self._whole: dict[int, _WholeChoice] = defaultdict(_WholeChoice)
        # All of a chunk but its choice is serialized once.
        constant = self._head | {"object": self._CHUNK} | ({"usage": None} if include_usage else {})
        self._chunk_start = f'data: {to_json(constant)[:-1]},"choices":['

    def add(self, deltas: Iterable[Delta]) -> None:
        for index, text, logprobs, reason in self._news(deltas):
            choice = self._whole[index]
            choice.texts.append(text)
            choice.add_logprobs(logprobs or {})
            choice.finish_reason = reason

    def whole(self) -> Parts:
        head = self._head | {"object": self._WHOLE, "usage": self._usage()}
        parts: Parts = [f'{to_json(head)[:-1]},"choices":['.encode()]
        for index, choice in sorted(self._whole.items()):
            rest = self._content("".join(choice.texts), False) | {"index": index, "finish_reason": choice.finish_reason}
            parts += [f'{"," * bool(index)}{to_json(rest)[:-1]},"logprobs":'.encode(), *choice.logprobs(), b"}"]
        return [*parts, b"]}"]

    def opening(self) -> str:
        return ""

    def events(self, deltas: Iterable[Delta]) -> str:
        """One chunk for each choice that these deltas add to."""
        return "".join(
            self._chunk(self._content(text, True) | {"index": index, "logprobs": logprobs, "finish_reason": reason})
            for index, text, logprobs, reason in self._news(deltas)
        )

    def closing(self) -> str:
        usage = self._head | {"object": self._CHUNK, "choices": [], "usage": self._usage()}
        return (event(usage) if self._include_usage else "") + "data: [DONE]\n\n"

    @abstractmethod
    def _content(self, text: str, streamed: bool) -> Json: ...

    @abstractmethod
    def _logprobs(self, deltas: list[Delta]) -> Json: ...

    def _chunk(self, choice: Json) -> str:
        return f"{self._chunk_start}{to_json(choice)}]}}\n\n"

    def _news(self, deltas: Iterable[Delta]) -> Iterator[tuple[int, str, Json | None, str | None]]:
        """The index, text, logprobs and finish reason of each choice that these deltas add to."""
        grouped: dict[int, list[Delta]] = defaultdict(list)
        for delta in deltas:
            grouped[delta.prompt_index * self._params.n + delta.sample_index].append(delta)
            if delta.output:
                self._outputs.append(delta.output)
        for index, group in sorted(grouped.items()):
            text, reason = "".join([delta.text for delta in group]), group[-1].finish_reason
            logprobs = None if self._params.logprobs is None else self._logprobs(group)
            if text or reason or logprobs:
                yield index, text, logprobs, reason

    def _usage(self) -> Json:
        prompt = sum(len(output.prompt_token_ids) for output in self._outputs)
        completion = sum(len(sample.token_ids) for output in self._outputs for sample in output.outputs)
        accepted = sum(output.accepted_tokens for output in self._outputs)
        rejected = sum(output.drafted_tokens for output in self._outputs) - accepted
        drafts = {"accepted_prediction_tokens": accepted, "rejected_prediction_tokens": rejected}
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "completion_tokens_details": drafts,
        }


class TextAnswer(Answer):
    _PREFIX, _WHOLE, _CHUNK = "cmpl-", "text_completion", "text_completion"

    def _content(self, text: str, streamed: bool) -> Json:
        return {"text": text}

    def _logprobs(self, deltas: list[Delta]) -> Json:
        return text_logprobs(deltas)


class ChatAnswer(Answer):
    _PREFIX, _WHOLE, _CHUNK = "chatcmpl-", "chat.completion", "chat.completion.chunk"

    def opening(self) -> str:
        choice = {"delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}
        return "".join(self._chunk(choice | {"index": index}) for index in range(self._params.n))

    def _content(self, text: str, streamed: bool) -> Json:
        if streamed:
            return {"delta": {"content": text}}
        return {"message": {"role": "assistant", "content": text, "refusal": None}}

    def _logprobs(self, deltas: list[Delta]) -> Json:
        return chat_logprobs(deltas, self._params.logprobs)
