"""A long run of `specdec serve` on a tiny model, over a cache small enough to force preemption.

    python benchmarks/server_soak.py [--requests 10000] [--concurrency 64]

A tenth of the requests are malformed and a tenth hang up in mid-stream. The server speculates; the right answers
come from a plain `LLM` with a roomy cache. Then come the accidents of `server_accidents.py` and
`process_accidents.py`. Prints JSON, and exits 1 if a check fails.
"""

import argparse
import asyncio
import json
import random
import re
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import process_accidents
import psutil
import server_accidents
from server_kit import CHAT, LETTERS, TEXT, VOCABULARY, Connection, ServerProcess, make_model

from specdec import LLM, SamplingParams

DISTINCT, MOST_GROWTH_MIB = 1000, 8
# float64, so that no near-tie lets two batchings pick different tokens.
FLAGS = ["--backend=cpu", "--dtype=float64", "--max-num-seqs=32", "--block-size=4", "--num-blocks=128"]
DRAFTER = '--speculative-config={"method": "ngram", "num_speculative_tokens": 2}'
MALFORMED = [
    b'{"prompt": "a"',
    b'{"prompt": "\xff"}',
    b'{"prompt": ""}',
    b'{"prompt": [%d]}' % VOCABULARY,
    b'{"prompt": "a", "n": 1000}',
    b'{"prompt": "a", "top_p": NaN}',
    b'{"prompt": "a", "echo": true, "stream": true}',
    b'{"prompt": "%s"}' % (b"a" * 500),
    b"[" * 5000,
]


class Case(NamedTuple):
    path: str
    body: dict[str, Any]
    texts: list[str]
    tokens: int


def make_cases(folder: Path, count: int) -> list[Case]:
    rng, prompts, options = random.Random(0), [], []
    for seed in range(count):
        text = "".join(rng.choices(LETTERS, k=rng.randint(1, 12)))
        prompts.append({"messages": [{"role": "user", "content": text}]} if seed % 3 == 0 else {"prompt": text})
        extra = rng.choice([{"temperature": 0}, {"top_p": 0.9}, {"n": 2}, {"stop": ["7 1"]}, {"presence_penalty": -2}])
        options.append({"seed": seed, "max_tokens": rng.randint(2, 16)} | extra)
    with LLM(folder, backend="cpu", dtype="float64", max_num_seqs=32, enable_prefix_caching=False) as llm:
        outputs = llm.generate(prompts, [SamplingParams(**each) for each in options], use_tqdm=False)
    return [
        Case(
            TEXT if "prompt" in prompt else CHAT,
            prompt | sampling,
            [sample.text for sample in output.outputs],
            sum(len(sample.token_ids) for sample in output.outputs),
        )
        for prompt, sampling, output in zip(prompts, options, outputs, strict=True)
    ]


def text_of(choice: dict[str, Any]) -> str:
    return choice["text"] if "text" in choice else (choice.get("delta") or choice["message"])["content"]


async def good(connection: Connection, case: Case, streamed: bool) -> str:
    body = case.body | ({"stream": True, "stream_options": {"include_usage": True}} if streamed else {})
    if (status := await connection.send(case.path, json.dumps(body).encode())) != 200:
        connection.close()
        return f"good got {status}"
    parts = [event async for event in connection.events()] if streamed else [json.loads(await connection.read())]
    if "error" in parts[-1]:
        return "good got an error event"
    texts = [""] * len(case.texts)
    for choice in (choice for part in parts for choice in part["choices"]):
        texts[choice["index"]] += text_of(choice)
    return "right" if (texts, parts[-1]["usage"]["completion_tokens"]) == (case.texts, case.tokens) else "wrong"


async def cancelled(connection: Connection, case: Case) -> str:
    body = case.body | {"stream": True, "max_tokens": 90, "ignore_eos": True, "stop": None}
    if (status := await connection.send(case.path, json.dumps(body).encode())) == 200:
        await anext(connection.events())
    connection.close()
    return "cancelled" if status == 200 else f"cancelled got {status}"


async def malformed(connection: Connection, body: bytes) -> str:
    status = await connection.send(TEXT, body)
    shaped = b'{"error":{"message":' in await connection.read()
    return "refused" if status == 400 and shaped else f"malformed got {status}"


class Soak:
    def __init__(self, port: int, pid: int, cases: list[Case], requests: int) -> None:
        self.outcomes: Counter[str] = Counter()
        self.memory: list[float] = []  # the server's resident MiB after each tenth of the run
        self._port, self._process, self._cases, self._requests = port, psutil.Process(pid), cases, requests

    async def run(self, concurrency: int) -> dict[str, float]:
        """Returns the server's metrics once it is idle."""
        numbers = iter(range(self._requests))
        await asyncio.gather(*(self._client(numbers) for _ in range(concurrency)))
        await asyncio.sleep(1)  # for the last hang-ups to be seen
        connection = Connection(self._port)
        await connection.send("/metrics")
        lines = re.findall(r"^specdec_(\S+) (\S+)$", (await connection.read()).decode(), re.MULTILINE)
        connection.close()
        return {name: float(value) for name, value in lines}

    async def _client(self, numbers: Iterator[int]) -> None:
        connection = Connection(self._port)
        for number in numbers:
            rng = random.Random(number)
            if number % 10 == 3:
                outcome = await malformed(connection, rng.choice(MALFORMED))
            elif number % 10 == 7:
                outcome = await cancelled(connection, rng.choice(self._cases))
            else:
                outcome = await good(connection, rng.choice(self._cases), rng.random() < 0.5)
            self.outcomes[outcome] += 1
            if self.outcomes.total() * 10 >= self._requests * (len(self.memory) + 1):
                self.memory.append(round(self._process.memory_info().rss / 2**20, 1))
        connection.close()


def report(soak: Soak, metrics: dict[str, float], seconds: float, status: int) -> dict[str, Any]:
    growth = round(max(soak.memory[3:]) - max(soak.memory[:3]), 1)  # the first three tenths are warm-up
    counts = ("preemptions", "disconnects", "generated_tokens", "drafted_tokens", "accepted_tokens")
    checks = {
        "all_as_expected": set(soak.outcomes) == {"right", "refused", "cancelled"},
        "no_500": not any(name.startswith('responses_total{status="5') for name in metrics),
        "preempted": metrics["preemptions_total"] > 0,
        "blocks_came_back": not any(metrics[n] for n in ("cache_usage_ratio", "samples_running", "samples_waiting")),
        "memory_flat": growth <= MOST_GROWTH_MIB,
        "clean_exit": status == 0,
    }
    figures = {"seconds": round(seconds, 1), "outcomes": soak.outcomes, "rss_mib": soak.memory, "growth_mib": growth}
    return figures | {name: int(metrics[f"{name}_total"]) for name in counts} | {"checks": checks}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--requests", type=int, default=10_000)
    parser.add_argument("--concurrency", type=int, default=64)
    parser.add_argument("--timeout", type=float, default=900, help="seconds after which the run fails")
    arguments = parser.parse_args()
    if arguments.requests < 10 or arguments.concurrency < 1:
        parser.error("it takes at least 10 requests and one client")
    with tempfile.TemporaryDirectory() as folder:
        make_model(Path(folder), 128)
        with ServerProcess(folder, *FLAGS, DRAFTER) as server:
            cases = make_cases(Path(folder), min(DISTINCT, arguments.requests))
            soak, start = Soak(server.port(), server.pid, cases, arguments.requests), time.perf_counter()
            metrics = asyncio.run(asyncio.wait_for(soak.run(arguments.concurrency), arguments.timeout))
            result = report(soak, metrics, time.perf_counter() - start, server.stop())
    result["accidents"], checks = server_accidents.run(arguments.timeout)
    result["checks"] |= checks | process_accidents.run()
    print(json.dumps(result))
    return 0 if all(result["checks"].values()) else 1


if __name__ == "__main__":
    sys.exit(main())
