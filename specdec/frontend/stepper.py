"""Stepping the engine on a thread of its own, for callers on an event loop."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncGenerator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, Self

from specdec.engine.core import Engine
from specdec.errors import SpecdecError
from specdec.frontend.streaming import DROPPED, Stream
from specdec.outputs import Delta

News = list[Delta | None]  # None marks an abort


class Stepper:
    """Adds, aborts and steps take turns in one thread's queue, so none waits behind more than one step."""

    def __init__(self, engine: Engine) -> None:
        self.on_failure: Callable[[BaseException], None] = lambda error: None  # called on that thread
        self._engine = engine
        self._thread = ThreadPoolExecutor(1, "specdec-engine")
        self._feeds: dict[Feed, None] = {}  # that thread's own, as is `_stepping`
        self._stepping = False
        engine.executor.on_loss(lambda: self._queue(engine.executor.check))  # so that an idle server does not look well

    def add(self, feed: "Feed") -> None:
        self._queue(self._add, feed)

    def abort(self, feed: "Feed") -> None:
        self._queue(self._abort, feed)

    async def stats(self) -> dict[str, Any]:
        """The engine's, and the lengths of its queues."""
        return await asyncio.wrap_future(self._thread.submit(self._stats))

    def after_fork(self) -> None:
        """In a child, the thread is gone, and so are the event loops that its feeds were for."""
        self._thread, self._stepping = ThreadPoolExecutor(1, "specdec-engine"), False
        for feed in list(self._feeds):
            self._abort(feed)

    def _stats(self) -> dict[str, Any]:
        scheduler = self._engine.scheduler
        return self._engine.stats() | {"running": len(scheduler.running), "waiting": len(scheduler.waiting)}

    def _queue(self, work: Callable[..., None], *arguments: object) -> None:
        with suppress(RuntimeError):  # the interpreter is exiting
            self._thread.submit(self._guarded, work, *arguments)

    def _guarded(self, work: Callable[..., None], *arguments: object) -> None:
        try:
            work(*arguments)
        except BaseException as error:
            self.on_failure(error)
            self._publish(error)

    def _add(self, feed: "Feed") -> None:
        self._feeds[feed] = None
        self._engine.add(feed.stream.requests)
        if not self._stepping:
            self._stepping = True
            self._queue(self._step)

    def _abort(self, feed: "Feed") -> None:
        self._feeds.pop(feed, None)
        self._engine.abort(feed.stream.requests)

    def _step(self) -> None:
        self._stepping = False
        if self._feeds:
            self._engine.step()
            self._publish()
            self._stepping = True
            self._queue(self._step)

    def _publish(self, failure: BaseException | None = None) -> None:
        """Wakes each event loop once, however many of its feeds have news."""
        mail: dict[asyncio.AbstractEventLoop, dict[Feed, News]] = defaultdict(dict)
        for feed in list(self._feeds):
            if failure or not feed.stream.unfinished:  # read first, since another thread may be stepping too
                del self._feeds[feed]
            if feed.stream.ready or failure:
                mail[feed.loop][feed] = feed.stream.take() + ([None] if failure else [])
        for loop, news in mail.items():
            try:
                loop.call_soon_threadsafe(_hand_over, news, failure)
            except RuntimeError:  # the loop has closed, so nobody is listening
                for feed in news:
                    self.abort(feed)


def _hand_over(news: dict["Feed", News], failure: BaseException | None) -> None:
    for feed, deltas in news.items():
        feed.receive(deltas, failure)


class Feed:
    """A stream's deltas, on an event loop. It runs inside a `with` block, whether or not anyone reads it."""

    def __init__(self, stepper: Stepper, stream: Stream) -> None:
        self.stream, self.loop = stream, asyncio.get_running_loop()
        self._stepper = stepper
        self._left = stream.unfinished
        self._unread: list[Delta] = []
        self._dropped = False
        self._cause: BaseException | None = None
        self._readable = asyncio.Event()
        self._resting = False

    def __enter__(self) -> Self:
        self._stepper.add(self)
        return self

    def __exit__(self, *_: object) -> None:
        self.drop()

    def drop(self) -> None:
        """Abort what has not finished. The reader then gets an error."""
        if self._left:
            self._stepper.abort(self)
            self.receive([None], None)

    def receive(self, news: News, failure: BaseException | None) -> None:
        for delta in news:
            if not self._left:
                break
            if delta is None:
                self._left, self._dropped, self._cause = 0, True, failure
            else:
                self._left -= delta.finish_reason is not None
                self._unread.append(delta)
        if not (self._resting and self._left):
            self._readable.set()

    async def batches(self, gap: float = 0) -> AsyncGenerator[list[Delta], None]:
        """All that has come since the last batch: `gap` seconds after it at the soonest, unless this is the end."""
        while self._unread or self._left:
            await self._readable.wait()
            self._readable.clear()
            if batch := self._unread:
                self._unread = []
                if gap and self._left:
                    self._resting = True
                    self.loop.call_later(gap, self._rested)
                yield batch
        if self._dropped:
            raise SpecdecError(DROPPED) from self._cause

    def _rested(self) -> None:
        self._resting = False
        if self._unread:
            self._readable.set()
