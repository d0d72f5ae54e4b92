"""What the server's benchmarks share: a light HTTP client, and a tokenizer for made-up models."""

import asyncio
import json
import string
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

LETTERS = string.ascii_lowercase


class Connection:
    """A kept-alive connection to a server on loopback. An ordinary client would cost more CPU than the server."""

    def __init__(self, port: int) -> None:
        self._port, self._writer = port, None

    async def send(self, path: str, body: bytes | None = None) -> int:
        """Returns the status. Follow it with `read`, `events` or `close`."""
        if self._writer is None:
            self._reader, self._writer = await asyncio.open_connection("127.0.0.1", self._port)
        head = f"{'GET' if body is None else 'POST'} {path} HTTP/1.1\r\nhost: localhost\r\n"
        head += f"content-type: application/json\r\ncontent-length: {len(body or b'')}\r\n\r\n"
        self._writer.write(head.encode() + (body or b""))
        status, *headers = (await self._reader.readuntil(b"\r\n\r\n")).decode().lower().strip().split("\r\n")
        self._headers = dict(header.split(": ", 1) for header in headers)
        return int(status.split()[1])

    async def read(self) -> bytes:
        return await self._reader.readexactly(int(self._headers["content-length"]))

    async def events(self) -> AsyncIterator[dict[str, Any]]:
        pending = b""
        while size := int(await self._reader.readline(), 16):
            *whole, pending = (pending + (await self._reader.readexactly(size + 2))[:-2]).split(b"\n\n")
            for event in whole:
                if event != b"data: [DONE]":
                    yield json.loads(event.removeprefix(b"data: "))
        await self._reader.readline()

    def close(self) -> None:
        if self._writer:
            self._writer.close()
        self._writer = None


def add_tokenizer(folder: Path, size: int) -> None:
    """Prompts are lower-case letters and spaces. Every other token is spelt as its id, so text shows the tokens."""
    import tokenizers
    import transformers

    names = ["Ġ", *LETTERS, *(f"Ġ{token}" for token in range(1 + len(LETTERS), size))]
    inner = tokenizers.Tokenizer(tokenizers.models.BPE({name: token for token, name in enumerate(names)}, []))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = tokenizers.decoders.ByteLevel()
    template = "{% for message in messages %}{{ message.role }} {{ message.content }} {% endfor %}assistant"
    transformers.PreTrainedTokenizerFast(tokenizer_object=inner, chat_template=template).save_pretrained(folder)
