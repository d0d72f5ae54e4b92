"""Every kind of model with a drafter, and traffic that mixes prompts with decoding."""

import random
from dataclasses import replace

import pytest
import torch

import hal
from hal.ops.features import FEATURES
from specdec import SamplingParams
from tests.support import deepseek, eagle, hybrids, models, mtp, vision
from tests.support.engine import worker_of

K = 2
QUANTIZED = "quantized", "quantized_experts", "quantized_rows"
WINDOWS = {"use_sliding_window": True, "sliding_window": 7, "layer_types": ["full_attention", "sliding_attention"]}


def _alone(make, *family, drafter=None):
    return lambda folder, **config: (make(folder, *family, **config), drafter)


def _with_head(**head):
    return lambda folder, **config: (
        eagle.make_target(folder / "target", num_hidden_layers=3, **config),
        eagle.drafting(eagle.Head(taps=(0, 1, 2), **head).save(folder / "head"), K),
    )


def _with_similar(make, *family, **own):
    def setup(folder, **config):
        target = make(folder / "target", *family, **own | config)
        return target, eagle.drafting(models.make_similar(target, folder / "draft"), K, method="draft_model")

    return setup


def _with_mtp(folder, **config):
    hybrids.make_hybrid(folder, "qwen3_5_text", **config)
    return mtp.MtpHead(folder).save_in(folder), mtp.drafting(K)


NGRAM = {"method": "ngram", "num_speculative_tokens": K}
SETUPS = {  # each takes a folder and changes to the config, and makes a model and its drafter's config
    "plain": _alone(models.make_model),
    "experts-ngram": _alone(hybrids.make_hybrid, "qwen3_moe", drafter=NGRAM),
    "mistral-draft": _with_similar(models.make_model, "mistral", sliding_window=6),
    "windows-draft": _with_similar(models.make_model, "qwen2", **WINDOWS),
    "eagle3": _with_head(windows=(None, 4)),
    "eagle1": _with_head(version=1),
    "deepseek-mtp": _alone(deepseek.make_deepseek, drafter=mtp.drafting(K)),
    "qwen3.5-mtp": _with_mtp,
    "jamba-draft": _with_similar(hybrids.make_hybrid, "jamba"),
    "qwen3-vl-ngram": _alone(vision.make_vision, "qwen3_vl", drafter=NGRAM),
}


def marked(quick):
    """The setups' names as parameters. All but `quick` are slow."""
    return [pytest.param(name, marks=() if name in quick else pytest.mark.slow) for name in SETUPS]


def count_plans(llm):
    runner, plans = worker_of(llm).runner, []
    submit = runner.submit
    runner.submit = lambda plan: plans.append(plan) or submit(plan)
    return plans


def declaring_backend(features, sanitize=True):
    """The CPU with the reference ops, declaring these features."""

    def claimed(name):
        @hal.supports(*features)
        def op(self, *args, **keywords):
            return getattr(hal.Ops, name)(self, *args, **keywords)

        return op

    backend = hal.load_backend("cpu", sanitize=sanitize)
    backend.ops = type("Declaring", (hal.Ops,), {name: claimed(name) for each in features for name in FEATURES[each]})()
    return backend


def ragged_backend(sanitize=True):
    """It declares ragged calls and overlap, as CUDA does."""
    backend = declaring_backend(("ragged", "expanded_attention"), sanitize)
    backend.capabilities = replace(backend.capabilities, overlap=True)
    return backend


def quantized_backend(sanitize=True):
    return declaring_backend((*QUANTIZED, "fp8_cache"), sanitize)


def requests(images=False):
    """Prompts and their options. Three start alike, one has two samples, and they end at different times."""
    rng = random.Random(0)

    def text(count):
        return rng.choices(range(100), k=count)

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


def assert_same(actual, expected):
    assert models.token_ids(actual) == models.token_ids(expected)
    torch.testing.assert_close(_logprobs(actual), _logprobs(expected), rtol=0, atol=2e-4)


def _logprobs(outputs):
    rows = [row for output in outputs for sample in output.outputs for row in sample.logprobs]
    return torch.tensor([entry.logprob for row in rows for entry in row.values()])
