"""Tokens a second over HTTP, as a share of `LLM.generate`'s on the same work and the same loaded model.

    python benchmarks/server_throughput.py --model HuggingFaceTB/SmolLM2-135M-Instruct --tokens 64
    python benchmarks/server_throughput.py --shapes benchmarks/shapes/llama-3.1-8b

The clients stream, from another process. Runs alternate, and each side's figure is the median of its runs.
"""

import argparse
import asyncio
import gc
import json
import multiprocessing
import random
import shutil
import statistics
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from server_kit import Connection, add_tokenizer

WORDS = ("the", "old", "river", "carried", "small", "boats", "past", "quiet", "towns", "and", "green", "hills")


class Run(NamedTuple):
    seconds: float
    tokens: int
    texts: list[str]
    chunks: int = 0


async def stream(port: int, body: dict[str, Any]) -> tuple[str, int, int]:
    connection = Connection(port)
    content = json.dumps(body | {"stream": True, "stream_options": {"include_usage": True}}).encode()
    if await connection.send("/v1/completions", content) != 200:
        raise RuntimeError(await connection.read())
    *chunks, last = [event async for event in connection.events()]
    connection.close()
    return "".join(chunk["choices"][0]["text"] for chunk in chunks), last["usage"]["completion_tokens"], len(chunks)


def over_http(port: int, prompts: list[str], sampling: dict[str, Any]) -> Run:
    async def run() -> Run:
        start = time.perf_counter()
        answers = await asyncio.gather(*(stream(port, sampling | {"prompt": prompt}) for prompt in prompts))
        texts, tokens, chunks = zip(*answers, strict=True)
        return Run(time.perf_counter() - start, sum(tokens), list(texts), sum(chunks))

    return asyncio.run(run())


def in_process(llm: Any, prompts: list[str], sampling: dict[str, Any]) -> Run:
    start = time.perf_counter()
    outputs = llm.generate(prompts, llm.get_default_sampling_params(**sampling), use_tqdm=False)
    seconds, samples = time.perf_counter() - start, [output.outputs[0] for output in outputs]
    return Run(seconds, sum(len(sample.token_ids) for sample in samples), [sample.text for sample in samples])


def compare(sides: dict[str, Callable[[dict[str, Any]], Run]], tokens: int, repeats: int) -> dict[str, Any]:
    sampling, runs = {"temperature": 0, "ignore_eos": True}, {name: [] for name in sides}
    for side in sides.values():
        side(sampling | {"max_tokens": 8})
    gc.freeze()  # as `specdec serve` does
    for _ in range(repeats):
        for name, side in sides.items():
            runs[name].append(side(sampling | {"max_tokens": tokens}))
    rates = {name: [round(run.tokens / run.seconds, 1) for run in each] for name, each in runs.items()}
    direct, http = runs["generate"][-1], runs["http"][-1]
    return {
        "ratio": round(statistics.median(rates["http"]) / statistics.median(rates["generate"]), 3),
        "tokens_per_s": rates,
        "tokens": {"generate": direct.tokens, "http": http.tokens},
        "tokens_per_chunk": round(http.tokens / http.chunks, 2),
        # 16-bit types round by batch, and requests that arrive one by one are batched differently.
        "equal_texts": sum(ours == theirs for ours, theirs in zip(direct.texts, http.texts, strict=True)),
    }


def measure(model: str, engine: dict[str, Any], arguments: argparse.Namespace) -> dict[str, Any]:
    # Imported here, so that the clients' process does not load torch.
    from specdec import LLM
    from specdec.server.options import ServerOptions
    from specdec.server.runner import Server, listen

    prompts = [" ".join(random.Random(at).choices(WORDS, k=12)) for at in range(arguments.streams)]
    limits = {"max_num_seqs": arguments.streams, "max_model_len": arguments.tokens + 128}
    with (
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as clients,
        listen("127.0.0.1", 0) as listener,
        LLM(model, **limits | {"enable_prefix_caching": False} | engine) as llm,
    ):
        server, port = Server(llm._frontend, ServerOptions(model_name=model)), listener.getsockname()[1]
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            sides = {
                "generate": lambda sampling: in_process(llm, prompts, sampling),
                "http": lambda sampling: clients.submit(over_http, port, prompts, sampling).result(),
            }
            result = compare(sides, arguments.tokens, arguments.repeats)
        finally:
            server.stop()
            thread.join()
        return result | {key: llm.stats()[key] for key in ("backend", "dtype", "drafter", "eager_decode_steps")}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--model", help="a folder or a hub name")
    source.add_argument("--shapes", type=Path, help="a folder with a config.json, to run with random weights")
    parser.add_argument("--engine", type=json.loads, default={}, help="more options for LLM, as JSON")
    parser.add_argument("--streams", type=int, default=32)
    parser.add_argument("--tokens", type=int, default=384, help="generated for each stream")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if arguments.shapes:
            config = Path(shutil.copy(arguments.shapes / "config.json", folder))
            add_tokenizer(config.parent, json.loads(config.read_text())["vocab_size"])
            result = measure(folder, {"load_format": "dummy"} | arguments.engine, arguments)
        else:
            result = measure(arguments.model, arguments.engine, arguments)
    print(json.dumps({"model": str(arguments.model or arguments.shapes), "streams": arguments.streams} | result))


if __name__ == "__main__":
    main()
