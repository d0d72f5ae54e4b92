"""Following a batch of requests through the engine, as deltas."""

from collections import deque
from collections.abc import Iterator, Sequence
from functools import partial

from specdec.engine.core import Engine
from specdec.engine.request import Request
from specdec.errors import SpecdecError
from specdec.frontend.inputs import Encoded, InputProcessor, Prompt
from specdec.outputs import Delta, RequestOutput
from specdec.sampling import SamplingParams

DROPPED = "These requests were dropped: the LLM was closed, or another call on it failed."


class Job:
    """One prompt's samples, and how much of each has been handed out."""

    def __init__(self, index: int, prompt: Encoded) -> None:
        self.index, self.prompt = index, prompt
        self.requests: list[Request] = []
        self._sent: dict[int, tuple[int, int]] = {}  # sample -> tokens, characters
        self._finished = 0

    def delta(self, request: Request) -> Delta:
        tokens, characters = self._sent.get(request.sample_index, (request.prompt_length, 0))
        text = request.text.text[characters : request.text.settled()] if request.text else ""
        self._sent[request.sample_index] = len(request.tokens), characters + len(text)
        self._finished += request.finish_reason is not None
        output = None
        if self._finished == len(self.requests):
            output = RequestOutput(self.prompt.text, self.prompt.tokens, [each.output() for each in self.requests])
        logprobs = None if request.params.logprobs is None else request.logprobs[tokens - request.prompt_length :]
        added = request.tokens[tokens:]
        return Delta(self.index, request.sample_index, text, added, output, logprobs, request.finish_reason)


class Stream:
    """Checks every prompt when made, and submits them when iterated. Leaving early aborts what is left."""

    def __init__(self, inputs: InputProcessor, prompts: Sequence[Prompt], params: Sequence[SamplingParams]) -> None:
        self.ready: deque[Delta | None] = deque()  # None marks an abort
        self.requests: list[Request] = []
        for index, (prompt, options) in enumerate(zip(prompts, params, strict=True)):
            try:
                job = Job(index, inputs.encode(prompt))
                job.requests = inputs.requests(
                    job.prompt.tokens, options, partial(self._update, job), job.prompt.images
                )
            except SpecdecError as error:
                raise SpecdecError(f"prompts[{index}]: {error}" if len(prompts) > 1 else str(error)) from None
            self.requests += job.requests
        self.unfinished = len(self.requests)

    def run(self, engine: Engine) -> Iterator[Delta]:
        left = len(self.requests)
        try:
            engine.add(self.requests)
            while left:
                while not self.ready:
                    engine.step()
                if (delta := self.ready.popleft()) is None:
                    raise SpecdecError(DROPPED)
                left -= delta.finish_reason is not None
                yield delta
        finally:
            engine.abort(self.requests)

    def take(self) -> list[Delta | None]:
        return [self.ready.popleft() for _ in range(len(self.ready))]

    def _update(self, job: Job, request: Request) -> None:
        self.ready.append(None if request.finish_reason == "abort" else job.delta(request))
        if request.finish_reason:
            self.unfinished -= 1
            request.on_update = lambda request: None  # breaks a cycle, so that memory comes back without the collector
