"""Accidents of a process's surroundings: a fork, a damaged kernel cache and a full disk.

    python benchmarks/process_accidents.py

Each must leave the tokens as they were, or give one message. Prints JSON, and exits 1 if a check fails. The soak runs
all of this too.
"""

import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import IO

from server_kit import make_model

from specdec import LLM, SamplingParams

PROMPT, TOKENS, PATIENCE_SECONDS = "a few words", 8, 600


def generate(model: str, kernels: Path, stdout: int | IO[str] = subprocess.PIPE) -> subprocess.CompletedProcess[str]:
    flags = [f"--model={model}", "--backend=cpu", f"--prompt={PROMPT}", f"--max-tokens={TOKENS}", "--temperature=0"]
    return subprocess.run(
        [sys.executable, "-m", "specdec", "generate", *flags],
        env=os.environ | {"NUMBA_CACHE_DIR": str(kernels)},
        stdout=stdout,
        stderr=subprocess.PIPE,
        text=True,
        timeout=PATIENCE_SECONDS,
    )


def damaged_kernel_cache(model: str, kernels: Path) -> bool:
    before, files = generate(model, kernels), list(kernels.rglob("*.nb[ci]"))
    for path in files:
        os.truncate(path, path.stat().st_size // 2)
    after = generate(model, kernels)
    return bool(files and before.stdout) and (after.returncode, after.stdout) == (0, before.stdout)


def full_disk(model: str, kernels: Path) -> bool:
    with open("/dev/full", "w") as full:
        done = generate(model, kernels, full)
    return done.returncode == 2 and done.stderr.count("No space left") == 1 and "Traceback" not in done.stderr


def fork(model: str) -> bool:
    """The child uses the parent's `LLM`, and then one of its own."""

    def tokens(llm: LLM) -> list[int]:
        return llm.generate(PROMPT, SamplingParams(temperature=0, max_tokens=TOKENS))[0].outputs[0].token_ids

    with LLM(model, backend="cpu") as llm:
        expected = tokens(llm)
        child = multiprocessing.get_context("fork").Process(
            target=lambda: sys.exit(not tokens(llm) == tokens(LLM(model, backend="cpu")) == expected), daemon=True
        )
        child.start()
        child.join(PATIENCE_SECONDS)
        return child.exitcode == 0 and tokens(llm) == expected


def run() -> dict[str, bool]:
    with tempfile.TemporaryDirectory() as model, tempfile.TemporaryDirectory() as kernels:
        make_model(Path(model), 128)
        return {
            "damaged_kernel_cache": damaged_kernel_cache(model, Path(kernels)),
            "full_disk": full_disk(model, Path(kernels)),
            "fork": fork(model),
        }


if __name__ == "__main__":
    print(json.dumps(checks := run()))
    sys.exit(not all(checks.values()))
