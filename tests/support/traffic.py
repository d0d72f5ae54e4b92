"""Every kind of model with a drafter, and traffic that mixes prompts with decoding."""

import random

import torch

import hal
from hal.ops.features import FEATURES
from specdec import SamplingParams
from tests.support import deepseek, eagle, hybrids, models, mtp, vision

K = 2
WINDOWS = {"use_sliding_window": True, "sliding_window": 7, "layer_types": ["full_attention", "sliding_attention"]}


def _with_head(folder, **head):
    return eagle.make_target(folder / "target"), eagle.drafting(eagle.Head(**head).save(folder / "head"), K)


def _with_similar(folder, make, *family, **config):
    target = make(folder / "target", *family, **config)
    return target, eagle.drafting(models.make_similar(target, folder / "draft"), K, method="draft_model")


def _with_mtp(folder):
    hybrids.make_hybrid(folder, "qwen3_5_text")
    return mtp.MtpHead(folder).save_in(folder), mtp.drafting(K)


NGRAM = {"method": "ngram", "num_speculative_tokens": K}
SETUPS = {  # each makes a model and its drafter's config
    "plain": lambda folder: (models.make_model(folder), None),
    "experts-ngram": lambda folder: (hybrids.make_hybrid(folder, "qwen3_moe"), NGRAM),
    "mistral-draft": lambda folder: _with_similar(folder, models.make_model, "mistral", sliding_window=6),
    "windows-draft": lambda folder: _with_similar(folder, models.make_model, "qwen2", **WINDOWS),
    "eagle3": lambda folder: _with_head(folder, windows=(None, 4)),
    "eagle1": lambda folder: _with_head(folder, version=1),
    "deepseek-mtp": lambda folder: (deepseek.make_deepseek(folder), mtp.drafting(K)),
    "qwen3.5-mtp": _with_mtp,
    "jamba-draft": lambda folder: _with_similar(folder, hybrids.make_hybrid, "jamba"),
    "qwen3-vl-ngram": lambda folder: (vision.make_vision(folder, "qwen3_vl"), NGRAM),
}


def ragged_backend(sanitize=True, used=None):
    """The CPU with the reference ops, declaring ragged calls as CUDA does. `used` counts calls by op."""
    features = "ragged", "expanded_attention"

    def claimed(name):
        @hal.supports(*features)
        def op(self, *args, **keywords):
            if used is not None:
                used[name] += 1
            return getattr(hal.Ops, name)(self, *args, **keywords)

        return op

    backend = hal.load_backend("cpu", sanitize=sanitize)
    backend.ops = type("Ragged", (hal.Ops,), {name: claimed(name) for each in features for name in FEATURES[each]})()
    return backend


def requests(images=False, scale=1):
    """Prompts and their options. Three start alike, one has two samples, and they end at different times."""
    rng = random.Random(0)

    def text(count):
        return rng.choices(range(100), k=count * scale)

    shared, prompts = text(13), []
    for start, own in ((shared, 6), ([], 1), (shared, 9), ([], 3), (shared, 2), ([], 23)):
        parts = (start[:4], (3, 2), start[4:], text(own)) if start else (text(own),)
        prompts.append(vision.prompt(*parts) if images else {"prompt_token_ids": start + parts[-1]})
    # At this temperature the shared noise gets even a random head accepted at times.
    options = [{"temperature": 0}, {"temperature": 6}, {"temperature": 6, "n": 2}, {"top_k": 9}, {"temperature": 0}, {}]
    counts = 8, 20, 7, 17, 6, 4
    return prompts, [
        SamplingParams(seed=1, max_tokens=count, ignore_eos=True, logprobs=0, **each)
        for count, each in zip(counts, options, strict=True)
    ]


def one_by_one(llm, prompts, params):
    return [llm.generate(prompt, each)[0] for prompt, each in zip(prompts, params, strict=True)]


def assert_same(actual, expected, tolerance=2e-4):
    assert models.token_ids(actual) == models.token_ids(expected)
    torch.testing.assert_close(_logprobs(actual), _logprobs(expected), rtol=0, atol=tolerance)


def _logprobs(outputs):
    rows = [row for output in outputs for sample in output.outputs for row in sample.logprobs]
    return torch.tensor([entry.logprob for row in rows for entry in row.values()])
