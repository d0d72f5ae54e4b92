"""Having the engine answer questions, and collecting the target's hidden states as it does."""

import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import islice, takewhile

import torch
from torch.nn import functional

from specdec.config import EngineConfig
from specdec.drafters.base import DrafterSpec
from specdec.engine.core import Engine
from specdec.engine.request import Placement, Request
from specdec.errors import SpecdecError
from specdec.frontend.inputs import InputProcessor
from specdec.frontend.text import TextStream
from specdec.sampling import SamplingParams
from specdec.train.questions import Question, Questions
from specdec.train.recorder import Recorder
from specdec.train.samples import Sample
from specdec.worker.loading import load
from specdec.worker.worker import LocalExecutor

_AT_ONCE_IN_A_HURRY = 4


@dataclass
class _Job:
    question: Question
    request: Request

    @property
    def can_be_cut_short(self) -> bool:
        """Whether it has begun an answer that would be worth storing as it is."""
        request, placement = self.request, self.request.placement
        if self.question.writing or not placement:
            return False
        return _can_be_drafted(request) and placement.computed >= len(request.tokens) - 1


def _can_be_drafted(request: Request) -> bool:
    return len(request.tokens) >= max(request.prompt_length, 2) + 2


class Answerer:
    """Owns an engine. `taps` are those of the head."""

    def __init__(self, config: EngineConfig, taps: tuple[int, ...], questions: Questions, answer_tokens: int) -> None:
        spec = DrafterSpec(
            build=lambda context, model: Recorder(context, (*taps, model.arch.num_layers), model.arch.hidden)
        )
        worker = load(config, spec)
        self._engine, self._questions = Engine(LocalExecutor(worker)), questions
        recorder = worker.runner.step.drafter
        assert isinstance(recorder, Recorder)
        self._read_states = partial(recorder.read, worker.backend)
        self._inputs = InputProcessor(worker.source, worker.settings.max_model_len)
        self._greedy = SamplingParams(temperature=0, max_tokens=answer_tokens)
        self._jobs: dict[int, _Job] = {}
        self._at_once = self._engine.spec.max_num_seqs
        self._put_off: list[int] = []  # the numbers of questions that are left for a later attempt
        self._previous: list[int] = []
        self.last_asked, self.exhausted = 0, False

    @property
    def unanswered(self) -> list[int]:
        return [*self._jobs, *self._put_off]

    @property
    def under_way(self) -> int:
        """How many more answers there would be if it stopped now."""
        return sum(job.can_be_cut_short for job in self._jobs.values())

    def hurry(self) -> None:
        """Reach a few answers soon, not many later: put off all but the shortest of the prompts being written."""
        self._at_once = min(self._at_once, _AT_ONCE_IN_A_HURRY)
        writing = {number: job.request for number, job in self._jobs.items() if job.question.writing}
        for number in sorted(writing, key=lambda n: writing[n].limit - len(writing[n].tokens))[self._at_once :]:
            self._engine.abort([self._jobs.pop(number).request])
            self._put_off.append(number)

    def answers(self, asked: Iterator[tuple[int, Question]], go_on: Callable[[], bool]) -> Iterator[Sample]:
        """Once `go_on` is false, answers under way are given as far as they got."""
        while go_on():
            for number, question in islice(asked, max(0, self._at_once - len(self._jobs))):
                self._submit(number, question)
                self.last_asked = max(self.last_asked, number)
            if not self._jobs:
                self.exhausted = not self._put_off
                return
            yield from self._step()
        for number, job in list(self._jobs.items()):
            if job.can_be_cut_short:
                yield from self._harvest(number, job.request.placement)

    def close(self) -> None:
        self._engine.close()

    def _step(self) -> Iterator[Sample]:
        # A finished request has given up its blocks, but nothing writes to them before the next step.
        placements = {number: job.request.placement for number, job in self._jobs.items()}
        self._engine.step()
        for number, placement in placements.items():
            question, request = self._jobs[number].question, self._jobs[number].request
            if not request.finish_reason:
                continue
            if request.finish_reason == "error":
                raise SpecdecError(f"The target cannot answer, so training has stopped. {request.stop_reason}")
            if question.writing:
                written = request.tokens[:-1] if request.tokens[-1] in request.stop_ids else request.tokens
                self._submit(number, Question(self._questions.shortened(written + question.closing)))
            else:
                yield from self._harvest(number, placement)

    def _submit(self, number: int, question: Question) -> None:
        (request,) = self._inputs.requests(question.tokens, question.writing or self._greedy)
        if request.params.stop and (tokenizer := self._inputs.tokenizer):  # no other request's text is read
            request.detokenizer = TextStream(tokenizer, request.tokens, request.params.stop)
        self._jobs[number] = _Job(question, request)
        self._engine.add([request])

    def _harvest(self, number: int, placement: Placement | None) -> Iterator[Sample]:
        request = self._jobs.pop(number).request
        if not placement or not _can_be_drafted(request):
            return
        states = functional.pad(self._read_states(placement.table.blocks, len(request.tokens) - 1), (0, 0, 0, 0, 0, 1))
        shared = sum(takewhile(bool, map(operator.eq, self._previous, request.tokens[: request.prompt_length - 1])))
        self._previous = request.tokens
        yield Sample(torch.tensor(request.tokens), states, request.prompt_length, shared)
