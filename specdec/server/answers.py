"""Deltas as OpenAI's completions and chunks."""

import secrets
import time
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterable
from typing import Any, ClassVar

from specdec.outputs import Delta, RequestOutput
from specdec.sampling import SamplingParams
from specdec.server.errors import to_json
from specdec.server.logprobs import chat_logprobs, text_logprobs

Json = dict[str, Any]


def event(content: Json) -> str:
    return f"data: {to_json(content)}\n\n"


class Answer(ABC):
    """One request's answer: `whole`, or in turn `opening`, any number of `events`, and `closing`."""

    _PREFIX: ClassVar[str]
    _WHOLE: ClassVar[str]
    _CHUNK: ClassVar[str]

    def __init__(self, model: str, params: SamplingParams, include_usage: bool) -> None:
        self._params, self._include_usage = params, include_usage
        self._head = {"id": self._PREFIX + secrets.token_hex(12), "created": int(time.time()), "model": model}
        self._outputs: list[RequestOutput] = []
        # All of a chunk but its choice is serialized once.
        constant = self._head | {"object": self._CHUNK} | ({"usage": None} if include_usage else {})
        self._chunk_start = f'data: {to_json(constant)[:-1]},"choices":['

    def whole(self, deltas: Iterable[Delta]) -> Json:
        choices = self._choices(deltas, False)
        return self._head | {"object": self._WHOLE, "choices": choices, "usage": self._usage()}

    def opening(self) -> str:
        return ""

    def events(self, deltas: Iterable[Delta]) -> str:
        """One chunk for each choice that these deltas add to."""
        return "".join(map(self._chunk, self._choices(deltas, True)))

    def closing(self) -> str:
        usage = self._head | {"object": self._CHUNK, "choices": [], "usage": self._usage()}
        return (event(usage) if self._include_usage else "") + "data: [DONE]\n\n"

    @abstractmethod
    def _content(self, text: str, streamed: bool) -> Json: ...

    @abstractmethod
    def _logprobs(self, deltas: list[Delta]) -> Json: ...

    def _chunk(self, choice: Json) -> str:
        return f"{self._chunk_start}{to_json(choice)}]}}\n\n"

    def _choices(self, deltas: Iterable[Delta], streamed: bool) -> list[Json]:
        grouped: dict[int, list[Delta]] = defaultdict(list)
        for delta in deltas:
            grouped[delta.prompt_index * self._params.n + delta.sample_index].append(delta)
            if delta.output:
                self._outputs.append(delta.output)
        choices = []
        for index, group in sorted(grouped.items()):
            text, reason = "".join([delta.text for delta in group]), group[-1].finish_reason
            logprobs = None if self._params.logprobs is None else self._logprobs(group)
            if text or reason or logprobs:
                rest = {"index": index, "logprobs": logprobs, "finish_reason": reason}
                choices.append(self._content(text, streamed) | rest)
        return choices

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
