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
from specdec.frontend.inputs import InputProcessor
from specdec.frontend.text import TextStream
from specdec.sampling import SamplingParams
from specdec.train.questions import Question, Questions
from specdec.train.recorder import Recorder
from specdec.train.samples import Sample
from specdec.worker.loading import load
from specdec.worker.worker import LocalExecutor


@dataclass
class _Job:
    question: Question
    request: Request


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
        self._previous: list[int] = []
        self.last_asked, self.exhausted = 0, False

    @property
    def unanswered(self) -> list[int]:
        return list(self._jobs)

    def answers(self, asked: Iterator[tuple[int, Question]], go_on: Callable[[], bool]) -> Iterator[Sample]:
        """Once `go_on` is false, answers under way are given as far as they got."""
        while go_on():
            for number, question in islice(asked, self._engine.spec.max_num_seqs - len(self._jobs)):
                self._submit(number, question)
                self.last_asked = max(self.last_asked, number)
            if not self._jobs:
                self.exhausted = True
                return
            yield from self._step()
        for number, job in list(self._jobs.items()):
            placement, length = job.request.placement, len(job.request.tokens)
            if placement and not job.question.writing and placement.computed >= length - 1 > job.request.prompt_length:
                yield from self._harvest(number, placement)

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
        if not placement or len(request.tokens) < max(request.prompt_length, 2) + 2:  # there is nothing to draft
            return
        states = functional.pad(self._read_states(placement.table.blocks, len(request.tokens) - 1), (0, 0, 0, 0, 0, 1))
        shared = sum(takewhile(bool, map(operator.eq, self._previous, request.tokens[: request.prompt_length - 1])))
        self._previous = request.tokens
        yield Sample(torch.tensor(request.tokens), states, request.prompt_length, shared)
