"""Tokens a step and wall-clock speed-up over plain decoding, by category, for any speculative configs.

    python benchmarks/drafter_speedup.py MODEL prompts.jsonl 'head={"model": "head"}' 'ngram={"method": "ngram"}'

A machine's speed drifts, so all engines stay loaded and take turns at each prompt, one request at a time. Decoding is
timed from a request's first token to its last. "with prompts" adds the time to that first token. Prints Markdown.
"""

import argparse
import json
import sys
import time
from collections import defaultdict
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from pathlib import Path

from specdec import LLM, SamplingParams
from specdec.frontend.promptfiles import PromptLine, read_prompts

PLAIN, ALL = "plain", "all"
# Spec-Bench reports the eight kinds of MT-Bench as one.
MT_BENCH = ("writing", "roleplay", "reasoning", "math", "coding", "extraction", "stem", "humanities")
WARM_UP = [Path(__file__).parent / "prompts" / name for name in ("chat.jsonl", "copy.jsonl")]


@dataclass
class Totals:
    prompts: int = 0
    tokens: int = 0  # that decode steps gave
    steps: int = 0
    seconds: float = 0  # of those steps
    prompt_seconds: float = 0
    same_text: int = 0  # as plain decoding's. In 16 bits a near-tie can go either way, and the texts then part

    def add(self, other: "Totals") -> None:
        for name, value in vars(other).items():
            setattr(self, name, getattr(self, name) + value)

    @property
    def tokens_per_step(self) -> float:
        return self.tokens / max(self.steps, 1)

    def rate(self, with_prompts: bool = False) -> float:
        seconds = self.seconds + self.prompt_seconds * with_prompts
        return (self.tokens + self.prompts * with_prompts) / seconds if seconds and self.tokens else float("nan")


def timed(llm: LLM, line: PromptLine, params: SamplingParams) -> tuple[Totals, list[int]]:
    began = time.perf_counter()
    arrivals = [(time.perf_counter(), delta) for delta in llm.stream([line.prompt], params)]
    (first, opening), (last, closing) = arrivals[0], arrivals[-1]
    answer = closing.output.outputs[0]
    tokens = len(answer.token_ids) - len(opening.token_ids)
    return Totals(1, tokens, answer.decode_steps, last - first, first - began), answer.token_ids


def category_of(line: PromptLine) -> str:
    return "mt_bench" if line.category in MT_BENCH else line.category or "none"


def interleaved(lines: list[PromptLine]) -> list[PromptLine]:
    """In an order of which every beginning has each category in its proportion."""
    groups = defaultdict(list)
    for line in lines:
        groups[line.category].append(line)
    places = {line.line: (at + 0.5) / len(group) for group in groups.values() for at, line in enumerate(group)}
    return sorted(lines, key=lambda line: places[line.line])


def compare(engines: dict[str, LLM], lines: list[PromptLine], given: argparse.Namespace) -> dict[str, dict]:
    """For each engine, its totals by category."""
    totals, names = {name: defaultdict(Totals) for name in engines}, list(engines)
    deadline = time.monotonic() + 60 * given.minutes
    for at, line in enumerate(lines):
        params = SamplingParams(temperature=given.temperature, seed=line.line, max_tokens=given.max_tokens)
        turn = at % len(names)
        results = {name: timed(engines[name], line, params) for name in names[turn:] + names[:turn]}
        for name, (result, tokens) in results.items():
            result.same_text = int(tokens == results[PLAIN][1])
            for category in (ALL, category_of(line)):
                totals[name][category].add(result)
        if at % 10 == 9:
            print(f"{at + 1} of {len(lines)} prompts", file=sys.stderr, flush=True)
        if time.monotonic() > deadline:
            break
    return totals


def show(totals: dict[str, dict]) -> None:
    plain = totals[PLAIN]
    categories, whole = sorted(plain), plain[ALL]
    print(f"{whole.prompts} prompts. Plain decoding: {whole.rate():.1f} tokens/s.")
    print("Speed-up of decoding, and in brackets tokens a step.\n")
    headings = ["Drafter", *categories, "with prompts", "step, x plain", "same text"]
    print(f"| {' | '.join(headings)} |\n|{'---|' * len(headings)}")
    for name, own in totals.items():
        if name != PLAIN:
            cells = [f"{own[x].rate() / plain[x].rate():.2f}x ({own[x].tokens_per_step:.2f})" for x in categories]
            cells.append(f"{own[ALL].rate(True) / whole.rate(True):.2f}x")
            cells += [f"{own[ALL].tokens_per_step * whole.rate() / own[ALL].rate():.2f}", str(own[ALL].same_text)]
            print(f"| {name} | {' | '.join(cells)} |")


def named_config(text: str) -> tuple[str, dict]:
    name, _, config = text.partition("=")
    return name, json.loads(config)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("prompts")
    parser.add_argument("configs", nargs="+", type=named_config, metavar="NAME=JSON")
    parser.add_argument("--backend", default="auto")
    parser.add_argument("--max-model-len", type=int, default=4096)
    parser.add_argument("--max-tokens", type=int, default=64)
    parser.add_argument("--temperature", type=float, default=0)
    parser.add_argument("--every", type=int, default=1, metavar="N", help="take every Nth prompt")
    parser.add_argument("--minutes", type=float, default=float("inf"), help="start no prompt after this long")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the totals here")
    given = parser.parse_args()
    configs, lines = {PLAIN: None} | dict(given.configs), list(read_prompts(given.prompts))
    if len(configs) <= len(given.configs) or given.every < 1:
        parser.error(f"each config needs its own name, other than {PLAIN}, and --every must be at least 1")
    if bad := next((line for line in lines if line.error), None):
        parser.error(f"{given.prompts}, line {bad.line}: {bad.error}")

    options = {"backend": given.backend, "max_model_len": given.max_model_len, "max_num_seqs": 1}
    with ExitStack() as stack:
        engines = {
            name: stack.enter_context(LLM(given.model, speculative_config=config, **options))
            for name, config in configs.items()
        }
        for llm in engines.values():  # graphs are recorded, and `auto` learns what each depth costs
            for line in (line for path in WARM_UP for line in list(read_prompts(path))[:2]):
                timed(llm, line, SamplingParams(temperature=given.temperature, seed=0, max_tokens=given.max_tokens))
        totals = compare(engines, interleaved(lines[:: given.every]), given)
    show(totals)
    if given.json:
        given.json.write_text(json.dumps({"configs": configs, "totals": totals}, default=asdict, indent=2) + "\n")


if __name__ == "__main__":
    main()
