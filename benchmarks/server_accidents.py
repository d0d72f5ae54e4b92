"""Accidents that must not stop `specdec serve`, each while another client keeps asking for `/health`.

    python benchmarks/server_accidents.py [NAME ...]

The server has a tiny model, a context of 131,072 tokens and 1,024 descriptors. Prints JSON, and exits 1 if a check
fails. The checks on waits need a quiet machine. The soak runs all of this too.
"""

import argparse
import asyncio
import json
import resource
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
from server_kit import CHAT, TEXT, Connection, ServerProcess, make_model

CONTEXT, DESCRIPTORS, SILENT = 2**17, 1024, 1100
MOST_WAIT_SECONDS, MOST_SILENT_SECONDS, MOST_PROMPT_MIB = 0.15, 30, 500
FLAGS = ["--backend=cpu", "--dtype=float32", "--max-num-seqs=40", "--drain-seconds=2"]
LARGE = {
    "messages": [{"role": "user", "content": "a"}],
    "n": 32,
    "max_tokens": 1000,
    "ignore_eos": True,
    "logprobs": True,
    "top_logprobs": 20,
}
UNREAD = LARGE | {"n": 16, "max_tokens": 500}  # still more than the kernel's buffers hold
HEADERS = f"POST {TEXT} HTTP/1.1\r\nhost: localhost\r\ncontent-type: application/json\r\ncontent-length: 9\r\n\r\n"
SILENCES = ["", HEADERS[:30], HEADERS + "{"]

Figures = dict[str, Any]  # `ok` says whether the accident ended as it should


async def ask(port: int, path: str, body: dict[str, Any] | None = None) -> tuple[int, bytes]:
    connection = Connection(port)
    answer = await connection.send(path, body and json.dumps(body).encode()), await connection.read()
    connection.close()
    return answer


async def long_prompts(port: int) -> Figures:
    answers = await asyncio.gather(*(ask(port, TEXT, {"prompt": "word " * 1_600_000}) for _ in range(3)))
    return {"ok": all(status == 400 and b"context_length_exceeded" in body for status, body in answers)}


async def silent_connections(port: int) -> Figures:
    """They send nothing, half of their headers, or the start of a body."""

    async def stay_silent(data: str) -> float:
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        start = time.perf_counter()
        writer.write(data.encode())
        with suppress(ConnectionError):
            await reader.read()
        writer.close()
        return time.perf_counter() - start

    longest = max(await asyncio.gather(*(stay_silent(SILENCES[at % 3]) for at in range(SILENT))))
    return {"longest_open_seconds": round(longest, 1), "ok": longest < MOST_SILENT_SECONDS}


async def large_answer(port: int, stream: bool = False, read_late: bool = False) -> Figures:
    connection = Connection(port)
    status = await connection.send(CHAT, json.dumps(LARGE | {"stream": stream}).encode())
    if read_late:
        await until_idle(port)
    size = await connection.skip()
    connection.close()
    return {"mib": round(size / 2**20, 1), "ok": status == 200 and size > 2**24}


async def never_reading(port: int) -> Figures:
    connection = await leave_unread(port)
    while b'dropped_connections_total{reason="unread"}' not in (await ask(port, "/metrics"))[1]:
        await asyncio.sleep(0.5)
    try:
        await connection.skip()
    except (asyncio.IncompleteReadError, ConnectionError):
        return {"ok": True}
    finally:
        connection.close()
    return {"ok": False}


async def leave_unread(port: int) -> Connection:
    connection = Connection(port)
    await connection.send(CHAT, json.dumps(UNREAD).encode())
    return connection


async def until_idle(port: int) -> None:
    await asyncio.sleep(1)
    while b"specdec_samples_running 0.0" not in (await ask(port, "/metrics"))[1]:
        await asyncio.sleep(0.5)


ACCIDENTS = {
    "long_prompts": long_prompts,  # first, since memory that the others leave to the allocator would hide its own
    "silent_connections": silent_connections,
    "large_answer": large_answer,
    "large_stream": lambda port: large_answer(port, stream=True),
    "large_stream_read_late": lambda port: large_answer(port, stream=True, read_late=True),
    "never_reading": never_reading,
}


async def watched(name: str, server: ServerProcess, port: int) -> Figures:
    process, lines, start = psutil.Process(server.pid), len(server.log), time.perf_counter()
    memory, waits, statuses = [process.memory_info().rss], [], set()
    accident = asyncio.create_task(ACCIDENTS[name](port))
    while not accident.done():
        await asyncio.sleep(0.02)
        asked = time.perf_counter()
        statuses.add((await ask(port, "/health"))[0])
        waits.append(time.perf_counter() - asked)
        memory.append(process.memory_info().rss)
    figures = accident.result() | {
        "seconds": round(time.perf_counter() - start, 2),
        "longest_health_wait": round(max(waits), 3),
        "growth_mib": round((max(memory) - memory[0]) / 2**20),
        "log_lines": len(server.log) - lines,
    }
    figures["ok"] &= statuses == {200} and (await ask(port, TEXT, {"prompt": "a"}))[0] == 200
    return figures


async def suffer(server: ServerProcess, port: int, names: Sequence[str]) -> tuple[Figures, dict[str, bool]]:
    await ask(port, CHAT, LARGE | {"max_tokens": 3})  # what is compiled or captured at first use
    figures = {name: await watched(name, server, port) for name in names}
    checks = {name: each.pop("ok") and each["log_lines"] <= 1 for name, each in figures.items()}
    # The first two keep this process busy too, so their waits say less about the server.
    waits = [each["longest_health_wait"] for name, each in figures.items() if name.startswith("large")]
    if waits:
        checks["others_not_held_up"] = max(waits) <= MOST_WAIT_SECONDS
    if "long_prompts" in figures:
        checks["long_prompts"] &= figures["long_prompts"]["growth_mib"] <= MOST_PROMPT_MIB
    connection, lines = await leave_unread(port), len(server.log)
    status = await asyncio.to_thread(server.stop)
    connection.close()
    checks["sigterm_with_an_unread_answer"] = status == 0 and len(server.log) - lines <= 2  # stopping, and the drop
    return figures, checks


def run(timeout: float, names: Sequence[str] = tuple(ACCIDENTS)) -> tuple[Figures, dict[str, bool]]:
    """The figures and the checks."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 2 * SILENT), hard))
    with tempfile.TemporaryDirectory() as folder:
        make_model(Path(folder), CONTEXT)
        with ServerProcess(folder, *FLAGS, descriptors=DESCRIPTORS) as server:
            return asyncio.run(asyncio.wait_for(suffer(server, server.port(), names), timeout))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"all if left out: {', '.join(ACCIDENTS)}")
    parser.add_argument("--timeout", type=float, default=900, help="seconds after which the run fails")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(ACCIDENTS):
        parser.error(f"no such accident: {', '.join(sorted(unknown))}")
    figures, checks = run(arguments.timeout, arguments.names or list(ACCIDENTS))
    print(json.dumps(figures | {"checks": checks}))
    return 0 if all(checks.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
