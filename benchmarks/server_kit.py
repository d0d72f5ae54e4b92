"""What the server's benchmarks share: a light HTTP client, the server's process, and made-up models."""

import asyncio
import json
import re
import string
import subprocess
import sys
import threading
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any, Self

LETTERS, VOCABULARY = string.ascii_lowercase, 256
TEXT, CHAT = "/v1/completions", "/v1/chat/completions"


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

    async def skip(self) -> int:
        """Reads a whole answer or a stream without keeping it, and returns its size."""
        if "content-length" in self._headers:
            total = int(self._headers["content-length"])
            for at in range(0, total, 2**16):
                await self._reader.readexactly(min(2**16, total - at))
            return total
        total = 0
        while size := int(await self._reader.readline(), 16):
            total += len(await self._reader.readexactly(size + 2)) - 2
        await self._reader.readline()
        return total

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


class ServerProcess:
    """`specdec serve` on a free port of loopback, which may open only `descriptors` files if that is given."""

    def __init__(self, model: str, *flags: str, descriptors: int | None = None) -> None:
        command = [sys.executable, "-m", "specdec", "serve", "--model", model, "--port=0", *flags]
        limit = ["sh", "-c", f'ulimit -n {descriptors} && exec "$@"', "sh"] if descriptors else []
        self._process = subprocess.Popen([*limit, *command], stderr=subprocess.PIPE, text=True)
        self._reader = threading.Thread(target=self._read_log, daemon=True)
        self.pid = self._process.pid
        self.log: list[str] = []  # its lines since it began to serve

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._process.kill()

    def port(self) -> int:
        """Waits until it serves, and passes its log on. Call it once."""
        for line in self._process.stderr:
            sys.stderr.write(line)
            if found := re.search(r":(\d+)/v1$", line):
                self._reader.start()
                return int(found[1])
        raise SystemExit("The server did not start.")

    def stop(self) -> int:
        """Sends SIGTERM, and returns the exit status."""
        self._process.terminate()
        status = self._process.wait(60)
        self._reader.join()
        return status

    def _read_log(self) -> None:
        for line in self._process.stderr:
            sys.stderr.write(line)
            self.log.append(line)


def make_model(folder: Path, context: int) -> None:
    import torch
    import transformers

    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2, "num_hidden_layers": 2}
    config = transformers.LlamaConfig(
        vocab_size=VOCABULARY, max_position_embeddings=context, initializer_range=0.2, **sizes
    )
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    add_tokenizer(folder, VOCABULARY)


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
