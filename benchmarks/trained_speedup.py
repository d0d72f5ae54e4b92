"""Train a small Llama on this machine's Python sources, then a head of each method for it, and time decoding.

    python benchmarks/trained_speedup.py [--toy]

Needs no network and no weights, and is sized for under four minutes on an H100. Prints JSON. The heads get equal time,
and share one set of answers. Each drafts a chain and then a tree, with sampling. A model this briefly trained repeats
itself, which helps any drafter, so each run reports how much, and n-gram drafting is timed as well.
"""

import argparse
import contextlib
import gc
import io
import json
import random
import subprocess
import sys
import sysconfig
import tempfile
import time
import traceback
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import tokenizers
import torch
import transformers

import hal
from specdec import LLM, SamplingParams, cli

STARTED = time.monotonic()
END_OF_FILE = 0
READING_SECONDS = 8
TEMPERATURE = 0.8
METHODS = ("eagle3", "dspark", "dflash")
DRAFTS = 4  # the length of a chain, and the height of a tree


@dataclass(frozen=True)
class Size:
    layers: int = 24
    hidden: int = 512
    vocabulary: int = 8192
    characters: int = 32_000_000
    context: int = 512
    batch: int = 32
    target_seconds: float = 40
    head_seconds: float = 40  # each, of which the shared answers take over half
    tree_nodes: int = 32
    last_start: float = 225  # no stage begins later than this
    head_prompts: int = 12_000
    timed_prompts: int = 12
    timed_tokens: int = 192


TOY = Size(
    layers=4,
    hidden=64,
    vocabulary=512,
    characters=300_000,
    context=64,
    batch=4,
    target_seconds=3,
    head_seconds=300,  # its few prompts end a run much sooner
    tree_nodes=8,
    last_start=3600,
    head_prompts=24,
    timed_prompts=2,
    timed_tokens=16,
)


def note(text: str) -> None:
    print(f"[{time.monotonic() - STARTED:5.1f} s] {text}", file=sys.stderr, flush=True)


def read_sources(characters: int) -> list[str]:
    """Distinct files of moderate size, in a random order. Very large ones tend to be generated."""
    paths = [*Path(sysconfig.get_path("stdlib")).rglob("*.py"), *Path(torch.__file__).parent.rglob("*.py")]
    random.Random(0).shuffle(paths := sorted(set(paths)))
    texts, deadline = {}, time.monotonic() + READING_SECONDS
    for path in paths:
        with contextlib.suppress(OSError, UnicodeDecodeError):
            if 2000 < path.stat().st_size < 100_000 and (text := path.read_text("utf-8")) not in texts:
                texts[text], characters = None, characters - len(text)
        if characters <= 0 or time.monotonic() > deadline:
            break
    return list(texts)


def tokenize(texts: list[str], vocabulary: int, folder: Path) -> list[list[int]]:
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(texts[::4], vocabulary, show_progress=False, special_tokens=["<eof>"])
    tokenizer.save(str(folder / "bpe.json"))
    transformers.PreTrainedTokenizerFast(tokenizer_file=str(folder / "bpe.json")).save_pretrained(folder)
    return [[*encoded.ids, END_OF_FILE] for encoded in tokenizer.encode_batch(texts)]


def excerpts(files: list[list[int]], count: int, longest: int) -> list[dict]:
    chance, prompts = random.Random(1), []
    for tokens in chance.choices(files, k=count):
        length = chance.randint(longest // 4, longest)
        start = chance.randrange(max(1, len(tokens) - length))
        prompts.append({"prompt_token_ids": tokens[start : start + length]})
    return prompts


def write_prompts(path: Path, prompts: list[dict]) -> Path:
    path.write_text("".join(json.dumps(prompt) + "\n" for prompt in prompts))
    return path


def target_config(size: Size) -> transformers.LlamaConfig:
    return transformers.LlamaConfig(
        vocab_size=size.vocabulary,
        hidden_size=size.hidden,
        intermediate_size=3 * size.hidden,
        num_hidden_layers=size.layers,
        num_attention_heads=size.hidden // 64,
        max_position_embeddings=size.context,
        tie_word_embeddings=True,
        bos_token_id=None,
        eos_token_id=END_OF_FILE,
        dtype="bfloat16",
    )


def train_target(
    size: Size, files: list[list[int]], held_out: list[list[int]], device: torch.device, folder: Path
) -> dict:
    torch.manual_seed(0)
    with device:
        model = transformers.LlamaForCausalLM(target_config(size)).float()
    matrices = [parameter for parameter in model.model.layers.parameters() if parameter.ndim == 2]
    others = [model.model.embed_tokens.weight, *(parameter for parameter in model.parameters() if parameter.ndim == 1)]
    optimizers = [
        torch.optim.Muon(matrices, lr=2e-3, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(others, lr=4e-3, betas=(0.9, 0.95), weight_decay=0),
    ]
    streams = [torch.tensor([token for file in part for token in file], device=device) for part in (files, held_out)]

    def loss_on(stream: torch.Tensor) -> torch.Tensor:
        starts = torch.randint(len(stream) - size.context, (size.batch, 1), device=device)
        tokens = stream[starts + torch.arange(size.context, device=device)]
        with torch.autocast(device.type, torch.bfloat16):
            return model(tokens, labels=tokens, use_cache=False).loss

    steps, began = 0, time.monotonic()
    while (left := 1 - (time.monotonic() - began) / size.target_seconds) > 0:
        steps += 1
        loss_on(streams[0]).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        for optimizer in optimizers:
            optimizer.param_groups[0]["lr"] = optimizer.defaults["lr"] * min(steps / 20, 1, 2 * left)
            optimizer.step()
            optimizer.zero_grad()
    with torch.no_grad():
        loss = float(torch.stack([loss_on(streams[1]) for _ in range(4)]).mean())
    model.to(torch.bfloat16).save_pretrained(folder)
    return {
        "layers": size.layers,
        "hidden": size.hidden,
        "parameters": model.num_parameters(),
        "corpus_tokens": len(streams[0]),
        "trained_tokens": steps * size.batch * size.context,
        "held_out_loss": round(loss, 3),
    }


def compile_kernels(size: Size, backend: str, method: str, work: Path) -> None:
    """Goes through one method's stages with a dummy target, to leave their kernels in the disk cache."""
    target, head, flags = work / "dummy", work / f"dummy-{method}", ["--load-format=dummy", "--max-tokens=8"]
    train_head(backend, method, target, work / "dummy.jsonl", head, 10, flags)
    for drafter in drafters(size, {method: head}).values():
        with engine(target, backend, drafter, load_format="dummy") as llm:
            prompts = [{"prompt_token_ids": [1] * length} for length in (size.context // 16, size.context // 4)]
            time_decoding(llm, prompts, 8)


@contextlib.contextmanager
def compiling(given: argparse.Namespace, size: Size, backend: str, prompts: list[dict], work: Path) -> Iterator[None]:
    """Other processes compile while the block runs. They only save time, so any that fails or lags is let go."""
    target_config(size).save_pretrained(work / "dummy")
    write_prompts(work / "dummy.jsonl", prompts)
    command = [sys.executable, __file__, "--backend", backend, *["--toy"] * given.toy, "--compile", str(work)]
    methods = METHODS[:1] if given.toy else METHODS[:2]  # DFlash has no kernel of its own
    helpers = [subprocess.Popen([*command, "--method", each], stdout=subprocess.DEVNULL) for each in methods]
    try:
        yield
        deadline = time.monotonic() + (120 if given.toy else 12)
        for helper in helpers:
            with contextlib.suppress(subprocess.TimeoutExpired):
                helper.wait(max(0, deadline - time.monotonic()))
    finally:
        for helper in helpers:
            helper.kill()
        note(f"the compiling processes ended with {[helper.wait() for helper in helpers]}")


def train_head(
    backend: str, method: str, target: Path, prompts: Path, head: Path, minutes: float, more: list[str]
) -> dict:
    flags = {"model": target, "backend": backend, "method": method, "data": prompts, "output": head, "minutes": minutes}
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        status = cli.main(["train", "--json", "--max-disk=4", *more, *(f"--{x}={value}" for x, value in flags.items())])
    if status:
        raise RuntimeError(f"specdec train ended with status {status}")
    return json.loads(printed.getvalue())


def repeated_share(prompt: list[int], answer: list[int]) -> float:
    """The share of the answer's tokens that end a run of four seen earlier in the text."""
    text, first = [*prompt, *answer], {}
    repeats = [first.setdefault(tuple(text[max(0, at - 3) : at + 1]), at) < at for at in range(len(text))]
    return sum(repeats[len(prompt) :]) / len(answer)


def drafters(size: Size, heads: dict[str, Path]) -> dict[str, dict]:
    """Chains come first, so that a fault in a tree cannot cost their figures."""
    return {
        f"{method} {form}": {"model": head, "num_speculative_tokens": DRAFTS, "tree_nodes": nodes}
        for form, nodes in (("chain", 0), ("tree", size.tree_nodes))
        for method, head in heads.items()
    }


def engine(target: Path, backend: str, drafter: dict | None, **options: str) -> LLM:
    return LLM(
        target, backend=backend, speculative_config=drafter, max_num_seqs=1, enable_prefix_caching=False, **options
    )


def time_decoding(llm: LLM, prompts: list[dict], tokens: int) -> tuple[dict, list[list[int]]]:
    """One request at a time, prompt reading included, after a pass that compiles what these prompts need."""
    params = [
        SamplingParams(temperature=TEMPERATURE, seed=at, max_tokens=tokens, ignore_eos=True)
        for at in range(len(prompts))
    ]
    llm.generate(prompts, SamplingParams(temperature=TEMPERATURE, max_tokens=8, ignore_eos=True), use_tqdm=False)
    before, began = llm.stats(), time.perf_counter()
    outputs = llm.generate(prompts, params, use_tqdm=False)
    seconds, after = time.perf_counter() - began, llm.stats()
    answers, steps = [each.outputs[0].token_ids for each in outputs], sum(x.outputs[0].decode_steps for x in outputs)
    accepted = [
        new - old for new, old in zip(after["accepted_per_position"], before["accepted_per_position"], strict=True)
    ]
    repeats = [repeated_share(each.prompt_token_ids, each.outputs[0].token_ids) for each in outputs]
    figures = {
        "tokens_per_second": round(sum(map(len, answers)) / seconds, 1),
        "tokens_per_step": round(1 + sum(each.accepted_tokens for each in outputs) / steps, 3),
        "accepted_share_per_position": [round(count / steps, 3) for count in accepted],
        "repeated_4gram_share": round(sum(repeats) / len(repeats), 3),
        "eager_decode_steps": after["eager_decode_steps"],
    }
    return figures, answers


@contextlib.contextmanager
def stage(name: str, report: dict) -> Iterator[None]:
    """A failure is recorded, and the stages after it still run."""
    try:
        yield
    except Exception as error:
        traceback.print_exc()
        report.setdefault("failed", {})[name] = repr(error)
    gc.collect()


def in_time(name: str, size: Size, report: dict) -> bool:
    if late := time.monotonic() - STARTED > size.last_start:
        report.setdefault("skipped_for_time", []).append(name)
    return not late


def compare(size: Size, backend: str, target: Path, heads: dict[str, Path], prompts: list[dict], report: dict) -> None:
    ngram, plain_answers = {"method": "ngram", "num_speculative_tokens": DRAFTS}, []
    found = report["decoding"] = {}
    for name, drafter in ({"plain": None} | drafters(size, heads) | {"ngram": ngram}).items():
        if not in_time(name, size, report):
            continue
        with stage(name, report), engine(target, backend, drafter) as llm:
            figures, answers = time_decoding(llm, prompts, size.timed_tokens)
            found[name] = figures
            if name == "plain":
                plain_answers = answers
            elif plain_answers:
                figures["speed_up"] = round(figures["tokens_per_second"] / found["plain"]["tokens_per_second"], 2)
                # In bfloat16 a near-tie can go either way, and the texts then part.
                figures["answers_equal_to_plain"] = sum(a == b for a, b in zip(answers, plain_answers, strict=True))
            if name.endswith("tree") and (chain := found.get(name.replace("tree", "chain"))):
                figures["tokens_per_step_over_chain"] = round(figures["tokens_per_step"] / chain["tokens_per_step"], 3)
            note(f"{name}: {figures}")


def run(given: argparse.Namespace, size: Size, backend: hal.Backend, work: Path, report: dict) -> None:
    (target := work / "target").mkdir()
    files = tokenize(read_sources(size.characters), size.vocabulary, target)
    held_out, files = files[: 1 + len(files) // 20], files[1 + len(files) // 20 :]
    prompts = excerpts(files, size.head_prompts, size.context // 4)
    note(f"{len(files)} files tokenized")
    with compiling(given, size, backend.name, prompts[:300], work):
        report["target"] = train_target(size, files, held_out, backend.device, target)
        note(f"target: {report['target']}")
    backend.close()

    data, heads, report["heads"] = write_prompts(work / "prompts.jsonl", prompts), {}, {}
    for method in METHODS:
        if not in_time(method, size, report):
            continue
        with stage(method, report):
            shared = [f"--answers-from={first}" for first in list(heads.values())[:1]]
            trained = train_head(backend.name, method, target, data, work / method, size.head_seconds / 60, shared)
            heads[method], report["heads"][method] = work / method, trained
            note(f"{method}: {trained}")
    report["timed"] = {
        "held_out_prompts": size.timed_prompts,
        "new_tokens_each": size.timed_tokens,
        "batch": 1,
        "temperature": TEMPERATURE,
        "drafts": DRAFTS,
        "tree_nodes": size.tree_nodes,
    }
    compare(size, backend.name, target, heads, excerpts(held_out, size.timed_prompts, size.context // 4), report)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--backend", default="auto")
    parser.add_argument("--toy", action="store_true", help="a size that a CPU can run, to check the script")
    parser.add_argument("--compile", type=Path, help=argparse.SUPPRESS)
    parser.add_argument("--method", help=argparse.SUPPRESS)
    given = parser.parse_args()
    size = TOY if given.toy else Size()
    transformers.logging.disable_progress_bar()
    if given.compile:
        compile_kernels(size, given.backend, given.method, given.compile)
        return 0
    backend = hal.load_backend(given.backend)
    report = {"backend": backend.name, "torch": torch.__version__}
    with stage("the run", report), tempfile.TemporaryDirectory() as work:
        run(given, size, backend, Path(work), report)
    print(json.dumps(report | {"seconds": round(time.monotonic() - STARTED)}, indent=2))
    return int("failed" in report)


if __name__ == "__main__":
    sys.exit(main())
