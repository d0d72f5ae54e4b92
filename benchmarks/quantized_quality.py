"""Measure what quantizing costs a model: perplexity, KL divergence from 16 bits, and agreement on the top token.

    python benchmarks/quantized_quality.py MODEL question.jsonl fp8 int8 int4 int8:token model-Q4_K_M.gguf

A case is a value of `quantization`, or a quantized checkpoint of MODEL. Each runs on the engine's CPU kernels, so
their rounding of inputs counts. With `:token`, dense layers that were made for 8-bit inputs round them with one scale
for each token instead, as CUDA does for FP8 and Ascend for int8. That is done here in torch, not by their kernels.

The text is a plain file, or the questions of Spec-Bench (Xia and others, github.com/hemingkx/Spec-Bench), whose
summarization and RAG passages are used. Prints a line of JSON for each case. The 16-bit logits are kept in --cache.
"""

import argparse
import gc
import hashlib
import json
import statistics
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import hal
from hal_cpu.ops import CpuOps
from specdec import LLM, SamplingParams
from specdec.models.checkpoint.files import Checkpoint
from specdec.models.checkpoint.tokenizer import Tokenizer
from specdec.models.matrices.quantizers import MODES

Passages = list[list[int]]


@dataclass(frozen=True)
class _Unpacked(hal.Linear):
    """Left as codes, for `TokenRounding.linear`."""


class TokenRounding(CpuOps):
    @hal.supports("quantized")
    def pack(self, layer: hal.Linear) -> hal.Linear:
        if layer.quantization and layer.quantization.activations:
            return _Unpacked(**vars(layer))
        return super().pack(layer)

    @hal.supports("quantized")
    def linear(self, x: Tensor, layer: hal.Linear, residual: Tensor | None = None) -> Tensor:
        if not isinstance(layer, _Unpacked):
            return super().linear(x, layer, residual)
        normed, integer = (self.rms_norm(x, layer.norm) if layer.norm else x).float(), layer.quantization.kind == "int8"
        scales = normed.abs().amax(-1, keepdim=True).clamp(min=1e-30) / (127 if integer else 448)
        codes = (normed / scales).round() if integer else (normed / scales).to(torch.float8_e4m3fn).float()
        plain = replace(layer, norm=None, bias=None if layer.bias is None else layer.bias.float())
        return hal.Ops().linear(codes * scales, plain, residual).to(x.dtype)


class Tap:
    """Stands in for the model, and keeps the last pass's hidden states. The engine gives only the last logits."""

    def __init__(self, model: Any) -> None:
        self._model = model

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    def __call__(self, *arguments: Any) -> tuple[Tensor, list[Tensor]]:
        self.hidden, features = self._model(*arguments)
        return self.hidden, features


def each_logits(model: str, passages: Passages, by_token: bool = False, **options: Any) -> Iterator[Tensor]:
    """For each passage, the logits that predict its tokens after the first."""
    backend, length = hal.load_backend("cpu"), max(map(len, passages))
    if by_token:
        backend.ops = TokenRounding()
    limits = {"max_model_len": length, "max_num_batched_tokens": length, "max_num_seqs": 1}
    eager = {"enable_prefix_caching": False, "graph_config": {"mode": "none"}}
    with LLM(model, backend=backend, dtype="bfloat16", **limits, **eager, **options) as llm:
        step = llm._frontend.engine.executor.worker.runner.step
        step.model = tap = Tap(step.model)
        for passage in passages:
            llm.generate({"prompt_token_ids": passage[:-1]}, SamplingParams(max_tokens=1))
            assert len(tap.hidden) >= len(passage) - 1, "The passage was read in several chunks."
            with torch.inference_mode():
                logits = tap.logits(tap.hidden[: len(passage) - 1])
            yield logits


def reference_files(model: str, passages: Passages, cache: Path) -> list[Path]:
    """Computed only where these weights have not met this passage before."""
    weights = [(str(file.resolve()), file.stat().st_mtime_ns) for file in Checkpoint(model).weight_files]
    files = [cache / f"{hashlib.sha256(repr((weights, each)).encode()).hexdigest()}.pt" for each in passages]
    if missing := {file: passage for file, passage in zip(files, passages, strict=True) if not file.exists()}:
        cache.mkdir(parents=True, exist_ok=True)
        for file, logits in zip(missing, each_logits(model, list(missing.values())), strict=True):
            torch.save(logits.clone(), part := file.with_suffix(".part"))
            part.rename(file)
    return files


def figures(passages: Passages, references: list[Path], found: Iterator[Tensor]) -> dict[str, float]:
    losses, divergences, agreements = [], [], []
    for passage, file, logits in zip(passages, references, found, strict=True):
        expected, actual = torch.load(file).float().log_softmax(-1), logits.float().log_softmax(-1)
        losses.append(-actual[range(len(actual)), passage[1:]])
        divergences.append((expected.exp() * (expected - actual)).sum(-1))
        agreements.append(expected.argmax(-1) == actual.argmax(-1))
    means = [each.mean().item() for each in divergences]
    return {
        "tokens": sum(map(len, losses)),
        "perplexity": round(torch.cat(losses).mean().exp().item(), 3),
        "kl": round(torch.cat(divergences).mean().item(), 5),  # nats for each token
        "kl_error": round(statistics.stdev(means) / len(means) ** 0.5, 5),  # the standard error, over passages
        "same_top_token": round(torch.cat(agreements).float().mean().item(), 4),
    }


def read_passages(path: Path, tokenizer: Tokenizer, count: int, length: int) -> Passages:
    """Up to `count` of exactly `length` tokens, spread evenly over the file."""
    if path.suffix == ".jsonl":
        questions = map(json.loads, path.read_text().splitlines())
        texts = [each["turns"][0] for each in questions if each["category"] in ("summarization", "rag")]
        passages = [tokenizer.encode(text)[:length] for text in texts]
    else:
        start, tokens = tokenizer.encode(""), tokenizer.encode(path.read_text(), False)  # each starts with any BOS
        step = length - len(start)
        passages = [start + tokens[at : at + step] for at in range(0, len(tokens), step)]
    whole = [passage for passage in passages if len(passage) == length]
    return whole[:: max(1, len(whole) // count)][:count]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("text", type=Path)
    parser.add_argument("cases", nargs="*")
    parser.add_argument("--passages", type=int, default=8)
    parser.add_argument("--length", type=int, default=512, help="tokens in each passage")
    parser.add_argument("--cache", type=Path, default=Path(tempfile.gettempdir()) / "specdec-reference-logits")
    arguments = parser.parse_intermixed_args()
    model = arguments.model
    passages = read_passages(arguments.text, Tokenizer.find(Checkpoint(model)), arguments.passages, arguments.length)
    if len(passages) < 2:
        parser.error(f"At least two passages of {arguments.length} tokens are needed, and there are {len(passages)}.")
    references = reference_files(model, passages, arguments.cache)
    print(json.dumps({"case": "bfloat16", **figures(passages, references, map(torch.load, references))}), flush=True)
    for case in arguments.cases:
        gc.collect()  # the last engine's cycles hold its weights
        name = case.removesuffix(":token")
        options = {"model": model, "quantization": name} if name in MODES else {"model": name}
        found = each_logits(passages=passages, by_token=name != case, **options)
        print(json.dumps({"case": Path(case).name, **figures(passages, references, found)}), flush=True)


if __name__ == "__main__":
    main()
