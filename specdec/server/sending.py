"""Writing an answer to its client, whole or as events, with a turn for other clients after each write."""

import asyncio
from collections.abc import AsyncIterator

from starlette.types import Send

from specdec.outputs import Delta
from specdec.server.answers import Answer, event
from specdec.server.errors import ApiError

WRITE_BYTES = 2**18

_EVENT_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


async def send_whole(answer: Answer, batches: AsyncIterator[list[Delta]], send: Send) -> None:
    async for batch in batches:
        answer.add(batch)
    parts = answer.whole()
    headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % sum(map(len, parts)))]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    unsent = b""
    for part in parts:
        for at in range(0, len(part), WRITE_BYTES):
            if len(unsent) >= WRITE_BYTES:
                await _write(send, unsent, True)
                unsent = b""
                await asyncio.sleep(0)
            unsent += part[at : at + WRITE_BYTES]
    await _write(send, unsent, False)


async def send_events(answer: Answer, batches: AsyncIterator[list[Delta]], send: Send) -> None:
    await send({"type": "http.response.start", "status": 200, "headers": _EVENT_HEADERS})
    opening = answer.opening()
    try:
        async for batch in batches:
            if text := opening + answer.events(batch):
                await _write(send, text.encode(), True)
            opening = ""
        end = answer.closing()
    except ApiError as error:
        end = event(error.body())
    await _write(send, end.encode(), False)


async def _write(send: Send, body: bytes, more: bool) -> None:
    await send({"type": "http.response.body", "body": body, "more_body": more})
