"""Measure a trained head's greedy acceptance in the engine, and the trainer's own figure on the same text.

    python benchmarks/head_acceptance.py MODEL HEAD prompts.jsonl

Prints JSON. Tokens per step is 1 + accepted drafts / decode steps, each summed over the requests.
"""

import argparse
import json
from collections import defaultdict
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file

from specdec import LLM, SamplingParams
from specdec.frontend.promptfiles import read_prompts
from specdec.outputs import RequestOutput
from specdec.train.acceptance import measure
from specdec.train.head import HeadShape
from specdec.train.samples import Sample


def engines_figures(outputs: list[RequestOutput]) -> dict:
    answers = [output.outputs[0] for output in outputs]
    steps, accepted = sum(x.decode_steps for x in answers), sum(x.accepted_tokens for x in answers)
    return {"prompts": len(answers), "steps": steps, "tokens_per_step": round(1 + accepted / max(steps, 1), 4)}


@torch.no_grad()
def trainers_figures(model: str, head: Path, outputs: list[RequestOutput], drafts: int) -> dict:
    """The target's states come from transformers, so nothing here goes through the engine."""
    target = transformers.AutoModel.from_pretrained(model, dtype=torch.float32)
    shape, weights = read_head(head)

    def sample(output: RequestOutput) -> Sample:
        tokens = torch.tensor([*output.prompt_token_ids, *output.outputs[0].token_ids])
        states = target(tokens[None], output_hidden_states=True).hidden_states
        return Sample(
            tokens, torch.stack([states[at][0] for at in (*shape.taps, -1)], 1), len(output.prompt_token_ids), 0
        )

    samples = (sample(output) for output in outputs if output.outputs[0].decode_steps)
    found = measure(shape, weights, target.get_input_embeddings().weight, samples, drafts)
    return {"prompts": len(outputs), "steps": found.steps, "tokens_per_step": round(found.tokens_per_step, 4)}


def read_head(head: Path) -> tuple[HeadShape, dict[str, torch.Tensor]]:
    config, stored = json.loads((head / "config.json").read_text()), load_file(head / "model.safetensors")
    layer, size = config["transformer_layer_config"], config["draft_vocab_size"]
    shape = HeadShape(
        hidden=layer["hidden_size"],
        taps=tuple(config["eagle_aux_hidden_state_layer_ids"]),
        heads=layer["num_attention_heads"],
        intermediate=layer["intermediate_size"],
        draft_vocabulary=size,
        eps=layer["rms_norm_eps"],
        head_size=layer["head_dim"],
        rope_theta=layer["rope_theta"],
    )
    weights = {name.split(".")[-2]: tensor.float() for name, tensor in stored.items() if name.endswith(".weight")}
    return shape, weights | {"ids": torch.arange(size) + stored.get("d2t", 0)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("head", type=Path)
    parser.add_argument("prompts")
    parser.add_argument("--backend", default="auto")
    parser.add_argument("--max-tokens", type=int, default=128)
    parser.add_argument("--drafts", type=int, default=3)
    parser.add_argument("--compare-every", type=int, default=8, help="the trainer's figure is for every Nth prompt")
    given = parser.parse_args()

    lines = list(read_prompts(given.prompts))
    if bad := next((line for line in lines if line.error), None):
        parser.error(f"{given.prompts}, line {bad.line}: {bad.error}")
    drafter = {"model": given.head, "num_speculative_tokens": given.drafts}
    with LLM(given.model, backend=given.backend, speculative_config=drafter) as llm:
        outputs = llm.generate([x.prompt for x in lines], SamplingParams(temperature=0, max_tokens=given.max_tokens))
        stats = llm.stats()
    categories = defaultdict(list)
    for line, output in zip(lines, outputs, strict=True):
        categories[line.category or "none"].append(output)
    whole, compared = engines_figures(outputs), outputs[:: given.compare_every]
    report = {
        **{key: stats[key] for key in ("backend", "dtype", "num_speculative_tokens", "generated_tokens")},
        "max_tokens": given.max_tokens,
        **whole,
        "accepted_share_per_position": [round(count / whole["steps"], 4) for count in stats["accepted_per_position"]],
        "categories": {name: engines_figures(each) for name, each in categories.items()},
        "same_text": {
            "engine": engines_figures(compared),
            "trainer": trainers_figures(given.model, given.head, compared, given.drafts),
        },
    }
    print(json.dumps(report, indent=2))


if __name__ == "__main__":
    main()
