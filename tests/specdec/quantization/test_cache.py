"""An FP8 KV cache, on the reference ops."""

import shutil

import pytest
import torch

from examples.acme.hal_acme import Acme
from specdec import SpecdecError
from tests.support import deepseek, eagle, models, traffic
from tests.support.engine import cache_of, greedy, mixers_of, step_of, worker_of

SCALES = "model.layers.{}.self_attn.{}_scale"
PROMPTS = models.random_prompts([9])


@pytest.fixture
def make_fp8(make_llm):
    def make(model, sanitize=False, **options):
        return make_llm(model, backend=traffic.quantized_backend(sanitize), kv_cache_dtype="fp8", **options)

    return make


def scaled(source, folder, scales):
    tensors = {SCALES.format(*key): torch.tensor(value) for key, value in scales.items()}
    return eagle.edit_tensors(shutil.copytree(source, folder / "scaled"), tensors)


def test_pages_hold_the_values_over_the_checkpoints_scales(make_llm, make_fp8, tiny, tmp_path):
    folder = scaled(tiny, tmp_path, {(0, "k"): [0.01, 0.03], (0, "v"): 0.25, (1, "v"): [2.0]})
    plain, small = make_llm(folder, backend=traffic.quantized_backend(False)), make_fp8(folder)
    for llm in (plain, small):
        llm.generate(PROMPTS, greedy(1))
    scales = [scale for each in mixers_of(step_of(small).model) for scale in each.cache.scales]
    assert scales == pytest.approx([0.03, 0.25, 1, 2])
    expected = cache_of(plain)[:2, 16:] / torch.tensor(scales[:2])[:, None, None]  # the first layer's, past scratch
    assert expected.any()
    torch.testing.assert_close(cache_of(small).float()[:2, 16:], expected, rtol=2**-4, atol=2**-10)
    assert worker_of(plain).settings.cache_layout.token_bytes == 4 * worker_of(small).settings.cache_layout.token_bytes
    assert small.stats()["step_bytes"]["kv"] == [{"window": None, "per_token": 2 * 2 * 2 * 16}]


@pytest.mark.parametrize(
    "name", ["mistral-draft", *(pytest.param(name, marks=pytest.mark.slow) for name in ("eagle3", "qwen3.5-mtp"))]
)
def test_drafts_shared_prefixes_and_preemption_change_no_token(make_fp8, tmp_path, name):
    (model, drafter), (prompts, params) = traffic.SETUPS[name](tmp_path), traffic.requests("vl" in name)
    alone = make_fp8(model, max_num_seqs=1, enable_prefix_caching=False, graph_config={"mode": "none"})
    crowded = {"block_size": 4, "max_model_len": 40, "max_num_seqs": 4, "max_num_batched_tokens": 16, "num_blocks": 11}
    llm = make_fp8(model, True, speculative_config=drafter, graph_config={"capture_sizes": [12]}, **crowded)
    assert models.token_ids(llm.generate(prompts, params)) == models.token_ids(
        traffic.one_by_one(alone, prompts, params)
    )
    assert llm.stats()["prefix_cache_hit_tokens"]
    assert cache_dtypes(llm) == {torch.float8_e4m3fn}


def cache_dtypes(llm):
    return {pages.dtype for caches in step_of(llm).caches for layer in caches.paged for pages in layer.pages}


def test_layers_that_share_pages_keep_their_own_scales(make_fp8, tmp_path):
    model = models.make_model(tmp_path / "model", "qwen2", **traffic.WINDOWS)
    first, second = mixers_of(step_of(make_fp8(scaled(model, tmp_path, {(0, "k"): 2.0, (1, "v"): 4.0}))).model)
    assert first.cache.keys is second.cache.keys
    assert (first.cache.scales, second.cache.scales) == ((2, 1), (1, 4))


def test_a_nan_is_reported_and_wiped(make_fp8, tiny, tmp_path):
    llm = make_fp8(tiny, finite=False)
    expected = models.token_ids(llm.generate(PROMPTS, greedy(4, logit_bias={0: -100})))
    step_of(llm).model.embedding.weight[0] = torch.nan
    assert llm.generate({"prompt_token_ids": [4, 0, 5]}, greedy(2))[0].outputs[0].finish_reason == "error"
    assert models.token_ids(llm.generate(PROMPTS, greedy(4, logit_bias={0: -100}))) == expected
    assert cache_of(llm).float()[:, 16:].isfinite().all()


@pytest.mark.parametrize("scale", [0.0, -1.0, [1.0, torch.nan], torch.inf, []])
def test_a_bad_scale_is_refused_only_where_it_is_needed(make_llm, make_fp8, tiny, tmp_path, scale):
    folder = scaled(tiny, tmp_path, {(1, "v"): scale})
    with pytest.raises(SpecdecError, match=f"{SCALES.format(1, 'v')} .* finite and positive"):
        make_fp8(folder)
    make_llm(folder)


def test_what_has_no_fp8_cache_is_refused(make_llm, make_fp8, tiny, tmp_path):
    with pytest.raises(SpecdecError, match=r"Backend .* has no FP8 cache"):
        make_llm(tiny, backend=Acme(), kv_cache_dtype="FP8_E4M3")
    with pytest.raises(SpecdecError, match="fp8 cannot be used with latent attention"):
        make_fp8(deepseek.make_deepseek(tmp_path))
    with pytest.raises(SpecdecError, match="exact cannot be met with kv_cache_dtype fp8"):
        make_fp8(tiny, exact=True)
    with pytest.raises(SpecdecError, match=r"kv_cache_dtype 'fp8_e5m2'"):
        make_llm(tiny, kv_cache_dtype="fp8_e5m2")
