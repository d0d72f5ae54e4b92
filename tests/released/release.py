"""Running the requests that a release's tokens were stored for. Only exported names are used here."""

import json
from pathlib import Path

import numpy as np

from specdec import SamplingParams

FOLDERS = sorted(path.parent for path in Path(__file__).parent.glob("*/tokens.json"))
MODELS = ("llama", "jamba", "qwen3_5", "deepseek", "qwen2_5_vl")
ENGINE = {"dtype": "float64", "max_model_len": 48, "max_num_seqs": 4, "memory_utilization": 0.5}
TRAINING = {"minutes": 0.3, "max_tokens": 10, "engine": {"max_model_len": 32}, "passes": 40}


def drafting(head):
    return {"model": head, "num_speculative_tokens": 3}


def generate(llm, folder, model):
    requests = json.loads((folder / "requests.json").read_text())
    prompts = [{"prompt_token_ids": request.pop("prompt")} for request in requests]
    if model.endswith("_vl"):
        picture = (np.arange(16 * 24 * 3).reshape(16, 24, 3) * 37 % 256).astype(np.uint8)
        placeholder = json.loads((folder / "models" / model / "config.json").read_text())["image_token_id"]
        prompts[0]["prompt_token_ids"].insert(2, placeholder)
        prompts[0]["multi_modal_data"] = {"image": picture}
    return llm.generate(prompts, [SamplingParams(**request) for request in requests])


def stored_tokens(folder):
    return json.loads((folder / "tokens.json").read_text())
