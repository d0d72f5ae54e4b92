"""Train a small Llama on this machine's Python sources, then a head for it, and time decoding with and without.

    python benchmarks/trained_speedup.py [--toy]

Needs no network and no weights, and is sized for about two minutes on an H100. Prints JSON. A model this briefly
trained repeats itself, which helps any drafter, so each run reports how much, and n-gram drafting is timed as well.
"""

import argparse
import contextlib
import io
import json
import random
import subprocess
import sys
import sysconfig
import tempfile
import time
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
TEMPERATURES = (0, 0.8)
DRAFTS = 3


@dataclass(frozen=True)
class Size:
    layers: int = 24
    hidden: int = 512
    vocabulary: int = 8192
    characters: int = 32_000_000
    context: int = 512
    batch: int = 32
    target_seconds: float = 40
    head_seconds: float = 36
    head_prompts: int = 12_000
    timed_prompts: int = 12
    timed_tokens: int = 192


TOY = Size(4, 128, 512, 300_000, 64, 4, 5, 30, 24, 2, 16)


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


def compile_kernels(size: Size, backend: str, prompts: list[dict], folder: Path) -> subprocess.Popen:
    """Fills the kernels' disk cache from another process while the target trains, to spare the head's short budget."""
    target_config(size).save_pretrained(folder)
    flags = ["--model", folder, "--backend", backend, "--load-format", "dummy", "--max-tokens", "4"]
    flags += ["--input", write_prompts(folder / "prompts.jsonl", prompts), "--json"]
    command = [sys.executable, "-c", "from specdec.cli import main; main()", "generate", *flags]
    return subprocess.Popen(command, stdout=subprocess.DEVNULL)


def train_head(size: Size, backend: str, target: Path, prompts: Path, head: Path) -> dict:
    flags = {"model": target, "backend": backend, "data": prompts, "output": head, "minutes": size.head_seconds / 60}
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        status = cli.main(["train", "--json", "--max-disk=4", *(f"--{flag}={value}" for flag, value in flags.items())])
    if status:
        sys.exit(status)
    return json.loads(printed.getvalue())


def repeated_share(prompt: list[int], answer: list[int]) -> float:
    """The share of the answer's tokens that end a run of four seen earlier in the text."""
    text, first = [*prompt, *answer], {}
    repeats = [first.setdefault(tuple(text[max(0, at - 3) : at + 1]), at) < at for at in range(len(text))]
    return sum(repeats[len(prompt) :]) / len(answer)


def time_decoding(llm: LLM, prompts: list[dict], tokens: int, temperature: float) -> tuple[dict, list[list[int]]]:
    """One request at a time, prompt reading included, after a pass that compiles what these prompts need."""
    params = [
        SamplingParams(temperature=temperature, seed=at, max_tokens=tokens, ignore_eos=True)
        for at in range(len(prompts))
    ]
    llm.generate(prompts, SamplingParams(temperature=temperature, max_tokens=8), use_tqdm=False)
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
        "tokens_per_step": round(1 + sum(accepted) / steps, 3),
        "accepted_share_per_position": [round(count / steps, 3) for count in accepted],
        "repeated_4gram_share": round(sum(repeats) / len(repeats), 3),
        "eager_decode_steps": after["eager_decode_steps"],
    }
    return figures, answers


def compare(size: Size, backend: str, target: Path, head: Path, prompts: list[dict], report: dict) -> None:
    plain, drafts = {}, {"num_speculative_tokens": DRAFTS}
    for name, drafter in (
        ("plain", None),
        ("eagle3", {"model": head} | drafts),
        ("ngram", {"method": "ngram"} | drafts),
    ):
        with LLM(
            target, backend=backend, speculative_config=drafter, max_num_seqs=1, enable_prefix_caching=False
        ) as llm:
            for temperature in TEMPERATURES:
                figures, answers = time_decoding(llm, prompts, size.timed_tokens, temperature)
                speed, expected = plain.setdefault(temperature, (figures["tokens_per_second"], answers))
                figures["speed_up"] = round(figures["tokens_per_second"] / speed, 2)
                # In bfloat16 a near-tie can go either way, and the texts then part.
                figures["answers_equal_to_plain"] = sum(a == b for a, b in zip(answers, expected, strict=True))
                report.setdefault(f"temperature {temperature}", {})[name] = figures
                note(f"{name} at temperature {temperature}: {figures}")


def run(size: Size, backend: hal.Backend, work: Path, report: dict) -> None:
    target, head = work / "target", work / "head"
    target.mkdir()
    files = tokenize(read_sources(size.characters), size.vocabulary, target)
    held_out, files = files[: 1 + len(files) // 20], files[1 + len(files) // 20 :]
    prompts = excerpts(files, size.head_prompts, size.context // 4)
    note(f"{len(files)} files tokenized")
    with compile_kernels(size, backend.name, prompts[:300], work / "dummy"):
        report["target"] = train_target(size, files, held_out, backend.device, target)
        note(f"target: {report['target']}")
    backend.close()
    report["head"] = train_head(size, backend.name, target, write_prompts(work / "prompts.jsonl", prompts), head)
    note(f"head: {report['head']}")
    report["timed"] = {"held_out_prompts": size.timed_prompts, "new_tokens_each": size.timed_tokens, "batch": 1}
    compare(size, backend.name, target, head, excerpts(held_out, size.timed_prompts, size.context // 4), report)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--backend", default="auto")
    parser.add_argument("--toy", action="store_true", help="a size that a CPU can run, to check the script")
    given = parser.parse_args()
    transformers.logging.disable_progress_bar()
    backend = hal.load_backend(given.backend)
    report = {"backend": backend.name, "torch": torch.__version__}
    try:
        with tempfile.TemporaryDirectory() as work:
            run(TOY if given.toy else Size(), backend, Path(work), report)
    finally:  # what was measured before a failure is still worth having
        print(json.dumps(report | {"seconds": round(time.monotonic() - STARTED)}, indent=2))


if __name__ == "__main__":
    main()
