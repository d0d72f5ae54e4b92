"""Stores what this checkout offers, for later releases to be held to: `python -m tests.released.freeze NAME`.

The folder NAME starts with three files written by hand: `hal_frozen.py`, `config.yaml` and `requests.json`.
"""

import contextlib
import json
import sys
from pathlib import Path

from safetensors.torch import load_file

from specdec import LLM
from tests.released import release, surface
from tests.support import deepseek, eagle, hybrids, models, mtp, training, vision
from tests.support.server import serving


def freeze():
    """In the release's folder, so that nothing stored names a path outside it."""
    _make_models(Path("models"))
    training.write_prompts(Path("prompts.jsonl"), models.random_prompts(range(5, 11)))
    training.train("models/llama", Path("head"), data=Path("prompts.jsonl"), **release.TRAINING)
    Path("head/training/lock").unlink(missing_ok=True)
    config = Path("head/config.json")
    config.write_text(config.read_text().replace(f"{Path.cwd()}/", ""))

    outputs = {}
    for model in release.MODELS:
        with LLM(Path("models", model), backend="cpu", **release.ENGINE) as llm:
            outputs[model] = models.token_ids(release.generate(llm, Path(), model))
    with LLM("models/llama", backend="cpu", speculative_config=release.drafting(Path("head")), **release.ENGINE) as llm:
        outputs["accepted"] = [output.accepted_tokens for output in release.generate(llm, Path(), "llama")]
    lines = (f"  {json.dumps(name)}: {json.dumps(tokens)}" for name, tokens in outputs.items())
    Path("tokens.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")

    Path("surface").mkdir(exist_ok=True)
    with LLM.from_config("config.yaml") as llm, serving(llm) as server:
        facts = {"exports": surface.exports(), "flags": surface.flags(), "config-keys": surface.config_keys()}
        for name, lines in (facts | {"server": surface.server(server)}).items():
            _write_lines(Path("surface", name), lines)
        _write_lines(Path("surface/counters"), surface.counters(llm))


def _make_models(folder):
    models.add_tokenizer(models.make_model(folder / "llama", num_hidden_layers=4))
    hybrids.make_hybrid(folder / "jamba", "jamba")
    hybrids.make_hybrid(folder / "qwen3_5", "qwen3_5_text")
    mtp.MtpHead(folder / "qwen3_5").save_in(folder / "qwen3_5")
    deepseek.make_deepseek(folder / "deepseek")
    vision.make_vision(folder / "qwen2_5_vl", "qwen2_5_vl")
    for model in release.MODELS:  # half the size
        tensors = load_file(folder / model / "model.safetensors")
        eagle.edit_tensors(folder / model, {name: tensor.bfloat16() for name, tensor in tensors.items()})


def _write_lines(path, lines):
    path.with_suffix(".txt").write_text("".join(f"{line}\n" for line in sorted(set(lines))))


if __name__ == "__main__":
    with contextlib.chdir(Path(__file__).parent / sys.argv[1]):
        freeze()
