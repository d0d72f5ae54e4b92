"""What the target is asked: a user's prompts, or ones that it writes itself."""

import hashlib
import json
import logging
import random
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from itertools import chain, count
from pathlib import Path

from specdec.errors import SpecdecError
from specdec.frontend.inputs import InputProcessor
from specdec.frontend.promptfiles import PromptLine, as_chat, read_prompts
from specdec.models.source import ModelSource
from specdec.sampling import SamplingParams
from specdec.train.seeds import seed

log = logging.getLogger(__name__)

_WRITING_TEMPERATURE, _WRITING_MIN_P = 0.9, 0.02
_TO_REACH_A_STOP = 48  # tokens
_MARK = "USERTEXT"


@dataclass(frozen=True)
class Question:
    """A prompt. With `writing`, the target first continues `tokens`, and `closing` is added after that."""

    tokens: list[int]
    writing: SamplingParams | None = None
    closing: list[int] = field(default_factory=list)


class Questions:
    """Numbered from 1, so that a run can go on where it stopped. None has more than `longest` tokens."""

    def __init__(self, source: ModelSource, path: Path | None, chat: bool, longest: int) -> None:
        """Refuses a file with a bad line. `chat` puts its plain prompts in the chat template."""
        self._source, self._path, self._chat, self._longest = source, path, chat, longest
        self._inputs = InputProcessor(source, 2**24)
        self.fingerprint = None if path is None else self._check(path)

    def remaining(
        self, asked: int, unanswered: Collection[int], rank: int = 0, ranks: int = 1
    ) -> Iterator[tuple[int, Question]]:
        """One rank's share of those after number `asked`, and of the `unanswered` ones before it."""
        if self._path is None:
            numbers = chain(unanswered, count(asked + 1))
            yield from ((number, self._invented(number)) for number in numbers if number % ranks == rank)
            return
        unanswered = set(unanswered)
        for line in read_prompts(self._path):
            if line.line % ranks == rank and (line.line > asked or line.line in unanswered):
                try:
                    yield line.line, self._read(line)
                except SpecdecError as error:
                    log.warning("Skipping %s", error)

    def shortened(self, tokens: list[int]) -> list[int]:
        """The middle goes, since instructions and the chat template are at the ends."""
        head = self._longest // 2
        return tokens if len(tokens) <= self._longest else tokens[:head] + tokens[head - self._longest :]

    def _check(self, path: Path) -> str:
        if path.exists() and not path.is_file():
            raise SpecdecError(f"{path} is not a regular file. Training reads its prompts more than once.")
        digest = hashlib.sha256(bytes([self._chat]))
        for at, line in enumerate(read_prompts(path)):
            if line.error or at == 0:  # tokenizing every line would take too long
                self._read(line)
            digest.update(json.dumps([line.line, line.prompt]).encode())
        return digest.hexdigest()

    def _read(self, line: PromptLine) -> Question:
        try:
            if line.prompt is None:
                raise SpecdecError(line.error)
            prompt = as_chat(line.prompt) if self._chat and isinstance(line.prompt, str) else line.prompt
            return Question(self.shortened(self._inputs.encode(prompt).tokens))
        except SpecdecError as error:
            raise SpecdecError(f"{self._path}, line {line.line}: {error}") from error

    def _invented(self, number: int) -> Question:
        start, tokenizer = seed(number), self._source.tokenizer
        writing = SamplingParams(
            temperature=_WRITING_TEMPERATURE,
            min_p=_WRITING_MIN_P,
            seed=number,
            min_tokens=start.least,
            max_tokens=start.least + _TO_REACH_A_STOP,
            stop=list(start.stops) if tokenizer else None,
        )
        if tokenizer is None:
            return Question([random.Random(number).randrange(self._source.arch.vocabulary)], writing)
        chat = bool(tokenizer.inner.chat_template)
        turn = tokenizer.render([{"role": "user", "content": _MARK}], {}) if chat else f"{_MARK}\n"
        before, _, after = turn.partition(_MARK)
        opening = tokenizer.encode(before + start.opening, add_special_tokens=not chat)
        return Question(self.shortened(opening), writing, tokenizer.encode(start.closing + after, False))
