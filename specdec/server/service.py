"""Taking requests in and seeing them through the engine. All of its state belongs to the event loop."""

import asyncio
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass, replace

from fastapi import Response
from starlette.types import Receive, Scope, Send

from specdec.errors import InputError, SpecdecError
from specdec.frontend.frontend import Frontend
from specdec.frontend.stepper import Feed
from specdec.frontend.streaming import Stream
from specdec.outputs import Delta
from specdec.sampling import SamplingParams
from specdec.server.answers import Answer
from specdec.server.bodies import Body
from specdec.server.connections import Connections, connection_limit
from specdec.server.errors import ApiError
from specdec.server.log import log
from specdec.server.metrics import Metrics
from specdec.server.options import ServerOptions
from specdec.server.sending import send_events, send_whole

# Each write takes the interpreter lock from the stepping thread, so a fast model's tokens share chunks.
CHUNK_GAP_SECONDS = 0.02
# Of one answer, about this many tokens and alternatives are formatted before other clients get a turn.
SLICE_ENTRIES = 512


@dataclass(frozen=True)
class PreparedRequest:
    """A request that has passed every check."""

    stream: Stream
    answer: Answer
    streamed: bool
    alternatives: int
    arrived: float


class Service:
    def __init__(self, frontend: Frontend, options: ServerOptions) -> None:
        self.options, self.metrics, self.stepper = options, Metrics(), frontend.stepper
        self.failure: BaseException | None = None  # set from the stepping thread
        self._frontend = frontend
        frontend.inputs.default_params({})  # a bad default is the operator's to hear of, not every client's
        spec = frontend.engine.spec
        self.max_model_len, self._capacity = spec.max_model_len, spec.max_num_seqs + options.max_queue
        self.connections = Connections(connection_limit(self._capacity), self.metrics.dropped)
        self._most_requests = self.connections.limit * 7 // 8  # so that /health and a 429 always find a connection
        self._feeds: set[Feed] = set()
        self._preparing = 0
        self._halted = False

    def check_health(self) -> None:
        if self.failure or self._halted:
            raise self._unavailable()

    def check_model(self, name: str | None) -> None:
        if name not in (None, served := self.options.model_name):
            message = f"The model {name!r:.80} is not served here. This server has {served!r}."
            raise ApiError(404, message, code="model_not_found", param="model")

    def check_room(self, samples: int = 1) -> None:
        """An idle server takes any one request, so that a 429 always means that a later try can work."""
        self.check_health()
        load = self._preparing + sum(feed.stream.unfinished for feed in self._feeds)
        if load and load + samples > self._capacity:
            message = f"The queue is full: the server holds {load} of at most {self._capacity} samples. Try again soon."
            raise ApiError(429, message, code="queue_full")
        if self._preparing + len(self._feeds) >= self._most_requests:
            message = f"The server has connections for only {self._most_requests} requests at once. Try again soon."
            raise ApiError(429, message, code="queue_full")

    def halt(self) -> None:
        """End every request with an error, and take no more."""
        self._halted = True
        for feed in self._feeds:
            feed.drop()

    async def prepare(self, raw: bytes, body_type: type[Body], answer_type: type[Answer]) -> Response:
        self.check_room()
        self._preparing += 1
        try:
            return _Reply(self, await asyncio.to_thread(self._prepared, raw, body_type, answer_type, time.monotonic()))
        finally:
            self._preparing -= 1

    async def respond(self, request: PreparedRequest, receive: Receive, send: Send) -> None:
        self.check_room(request.stream.unfinished)
        with Feed(self.stepper, request.stream) as feed:
            self._feeds.add(feed)
            watcher = asyncio.create_task(self._drop_on_disconnect(feed, receive))
            try:
                batches = self._sliced(self._timed(feed, request.arrived), request.alternatives, watcher)
                await (send_events if request.streamed else send_whole)(request.answer, batches, send)
            except ApiError:
                if not watcher.done():
                    raise
            finally:
                watcher.cancel()
                self._feeds.remove(feed)

    def _prepared(
        self, raw: bytes, body_type: type[Body], answer_type: type[Answer], arrived: float
    ) -> PreparedRequest:
        """Runs off the event loop: it parses, decodes images, renders the template and tokenizes."""
        body = body_type.parse(raw)
        self.check_model(body.model)
        try:
            params = self._frontend.inputs.default_params(body.sampling())
            stream = self._frontend.prepare(body.prompts(), params, keep_logprobs=False)
        except SpecdecError as error:
            raise self._blamed(body, error) from None
        include_usage = bool(body.stream_options and body.stream_options.include_usage)
        answer = answer_type(self.options.model_name, params, include_usage)
        return PreparedRequest(stream, answer, bool(body.stream), params.logprobs or 0, arrived)

    def _blamed(self, body: Body, error: SpecdecError) -> ApiError:
        """Finds the field at fault by trying the options, one more at a time. If all pass, it is the prompt."""
        param, params = body.PROMPT_FIELD, SamplingParams(max_tokens=None)
        for name, value in body.sampling().items():
            try:
                self._frontend.inputs.requests([0], params := replace(params, **{name: value}))
            except SpecdecError as found:
                param, error = name, found
                break
        code = error.code if isinstance(error, InputError) else "invalid_value"
        return ApiError(400, str(error), code=code, param=param)

    async def _timed(self, feed: Feed, arrived: float) -> AsyncIterator[list[Delta]]:
        first = True
        try:
            async for batch in feed.batches(CHUNK_GAP_SECONDS):
                if first:
                    self.metrics.first_token.observe(time.monotonic() - arrived)
                    first = False
                if failed := next((delta for delta in batch if delta.finish_reason == "error"), None):
                    error = self._non_finite(str(failed.stop_reason))
                    feed.drop()
                    yield [
                        replace(each, finish_reason=None) if each.finish_reason == "error" else each for each in batch
                    ]
                    raise error
                yield batch
        except SpecdecError:
            raise self._unavailable() from None
        self.metrics.duration.observe(time.monotonic() - arrived)

    async def _sliced(
        self, batches: AsyncIterator[list[Delta]], alternatives: int, watcher: asyncio.Task[None]
    ) -> AsyncIterator[list[Delta]]:
        """Cuts up a large batch, such as many samples make in one step."""
        size = SLICE_ENTRIES // (1 + alternatives)
        async for batch in batches:
            for at in range(0, len(batch), size):
                if at:
                    await asyncio.sleep(0)
                if watcher.done():
                    raise self._unavailable()  # which nobody is left to read
                yield batch[at : at + size]

    async def _drop_on_disconnect(self, feed: Feed, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self.metrics.disconnects.inc(bool(feed.stream.unfinished))
        feed.drop()

    def _non_finite(self, cause: str) -> ApiError:
        self.metrics.non_finite.inc()
        log.error("A request failed. %s", cause)
        return ApiError(500, cause, code="non_finite_logits")

    def _unavailable(self) -> ApiError:
        if self.failure:
            return ApiError(503, "The engine has failed, and the server is exiting.", code="engine_failed")
        return ApiError(503, "The server is shutting down.", code="shutting_down")


class _Reply(Response):
    """Nothing runs until this is sent, so a request is in the engine only while its connection is watched."""

    def __init__(self, service: Service, request: PreparedRequest) -> None:
        super().__init__()
        self._service, self._prepared = service, request

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._service.respond(self._prepared, receive, send)
