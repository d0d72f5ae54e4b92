"""Nemotron-H: transformers' logits with any drafts, its MTP head, its shards, and the ways that it is stored."""

import json
import shutil
from functools import partial

import pytest
import torch
from safetensors.torch import save_file

import hal
from specdec import LLM, SpecdecError
from specdec.models.families import read_family
from tests.support import eagle, models, mtp, parallel, quantized
from tests.support.engine import greedy, step_of, use_script
from tests.support.hybrids import assert_exact
from tests.support.models import oracle, random_prompts, token_ids
from tests.support.nemotron import LATENT, NEMOTRON, MtpHead, make_nemotron

slow = pytest.mark.slow
K = 3
EAGER = {"sanitize": False, "graph_config": {"mode": "none"}}
RAW = models.BASE | NEMOTRON | {"model_type": "nemotron_h"}


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return make_nemotron(tmp_path_factory.mktemp("nemotron"), mtp=True)


@pytest.fixture(scope="module")
def latent(tmp_path_factory):
    return make_nemotron(tmp_path_factory.mktemp("latent"), mtp=True, **LATENT)


@pytest.fixture(scope="module")
def model(target):
    return oracle(target)


@slow
def test_padded_batches_with_drafts_accepted_in_full_in_part_and_not_at_all(make_llm, monkeypatch, target, model):
    prompts = [{"prompt_token_ids": list(range(at, at + length))} for at, length in enumerate([9, 1, 37, 2, 5])]
    # Request i has i % 4 drafts accepted each step, and ends after 2 + i steps.
    params = [greedy(1 + (2 + at) * (1 + at % 4), logprobs=5) for at in range(5)]
    assert_exact(model, expected := make_llm(target, **EAGER).generate(prompts, params))

    use_script(monkeypatch, expected, K, lambda request, _: (K, request % 4))
    llm = make_llm(target, max_num_batched_tokens=32, graph_config={"capture_sizes": [2 * (K + 1), 8 * (K + 1)]})
    assert_exact(model, llm.generate(prompts, params))
    assert llm.stats()["accepted_tokens"] == sum((2 + at) * (at % 4) for at in range(5))
    assert llm.stats()["eager_decode_steps"] == 0


@slow
def test_the_next_turn_starts_from_a_snapshot(make_llm, target, model):
    llm = make_llm(target, sanitize=False, speculative_config=eagle.drafting(None, method="ngram"), block_size=4)
    (first,) = llm.generate(random_prompts([14]), greedy(6))
    turn = {"prompt_token_ids": [*first.prompt_token_ids, *first.outputs[0].token_ids, 1, 2]}
    assert_exact(model, llm.generate(turn, greedy(4, logprobs=5)))
    assert llm.stats()["prefix_cache_hit_tokens"] == 12


@slow
def test_latent_experts_and_the_mtp_heads_logits_after_rejections_and_chunks(make_llm, monkeypatch, latent):
    drafts, reference = mtp.watch_drafts(monkeypatch), oracle(latent)
    options = {"max_num_seqs": 2, "max_num_batched_tokens": 14, "graph_config": {"capture_sizes": [2 + 2 * K]}}
    llm = make_llm(latent, speculative_config=mtp.drafting(K), **options)
    prompts = random_prompts([4, 19])
    assert_exact(reference, llm.generate(prompts, greedy(3, logprobs=5)))
    llm.generate(prompts, [eagle.hot(8, seed) for seed in range(2)])
    assert eagle.worst_error(drafts, MtpHead(latent).of_text(reference)) < eagle.TOLERANCE
    assert 0 < llm.stats()["accepted_tokens"] < llm.stats()["drafted_tokens"]


@slow
def test_an_eagle3_head_taps_layers_of_each_kind(make_llm, monkeypatch, tmp_path, target, model):
    drafts, head = eagle.watch_drafts(monkeypatch), eagle.Head(version=3, taps=(1, 2, 4))
    llm = make_llm(target, speculative_config=eagle.drafting(head.save(tmp_path), 2), **EAGER)
    assert_exact(model, llm.generate(random_prompts([7]), greedy(4, logprobs=3)))
    monkeypatch.setattr(model.model, "embed_tokens", model.model.embeddings, raising=False)
    assert eagle.worst_error(drafts, partial(head.draft_logits, model)) < eagle.TOLERANCE


@slow
@pytest.mark.parametrize("pattern", ["M-", "*E"])
def test_a_model_with_no_attention_or_no_recurrence(make_llm, tmp_path, pattern):
    folder = make_nemotron(tmp_path, hybrid_override_pattern=pattern, num_hidden_layers=2, mlp_hidden_act="silu")
    assert_exact(oracle(folder), make_llm(folder, **EAGER).generate(random_prompts([6]), greedy(4, logprobs=3)))


@slow
@pytest.mark.parametrize("stacked", [False, True])
def test_the_names_that_transformers_saves(make_llm, tmp_path, model, stacked):
    model.save_pretrained(tmp_path)
    if stacked:
        save_file(model.state_dict(), tmp_path / "model.safetensors")
    assert_exact(model, make_llm(tmp_path, **EAGER).generate(random_prompts([6]), greedy(4, logprobs=3)))


@slow
def test_a_backend_with_no_kernel_gets_the_reference(make_llm, tmp_path, target, model):
    """The limit is written as in Nemotron 3 Ultra, and is too large for the reference's float32."""
    folder = eagle.edit_config(shutil.copytree(target, tmp_path / "model"), time_step_limit=[0.05, 1e308])

    class Older(hal.Backend):
        class Kernels(hal.Ops):
            mamba2_scan = "a name that the plugin had for something else"

        ops = Kernels()

    llm = make_llm(folder, backend=Older(), graph_config={"mode": "none"})
    assert_exact(model, llm.generate(random_prompts([6]), greedy(4, logprobs=3)))


@slow
@pytest.mark.parametrize("format", ["modelopt-fp8", "modelopt-nvfp4"])
def test_modelopt_checkpoints_equal_their_values(make_llm, backend_name, tmp_path, latent, format):
    stored, plain = quantized.quantize(latent, tmp_path, format)
    engines = [make_llm(each, speculative_config=mtp.drafting(2), **EAGER) for each in (stored, plain)]
    actual, expected = (llm.generate(random_prompts([9]), eagle.hot(8, logprobs=3)) for llm in engines)
    assert parallel.summary(actual) == parallel.summary(expected)
    assert_exact(oracle(plain), engines[0].generate(random_prompts([6]), greedy(4, logprobs=3)))
    if backend_name == "cpu":  # others expand the codes in a float32 model
        assert step_of(engines[0]).model.reads().weights < step_of(engines[1]).model.reads().weights


@slow
def test_two_ranks_equal_one(monkeypatch, latent):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    drafts, runs = mtp.watch_drafts(monkeypatch), []
    options = parallel.TIGHT | {"speculative_config": mtp.drafting(2), "graph_config": {"mode": "none"}}
    for ranks in (1, 2):
        with LLM(str(latent), tensor_parallel_size=ranks, **options) as llm:
            outputs = llm.generate(random_prompts([30, 5]), eagle.hot(6))
        runs.append((parallel.summary(outputs), torch.stack([draft.logits for draft in drafts])))
        drafts.clear()
    assert runs[1][0] == runs[0][0]
    torch.testing.assert_close(runs[1][1], runs[0][1])


def test_ranks_must_divide_the_groups(target):
    with pytest.raises(SpecdecError, match="does not divide 2 Mamba groups"):
        LLM(str(target), tensor_parallel_size=4, **parallel.OPTIONS)


def test_a_head_of_other_layers_is_refused_only_as_a_drafter(make_llm, tmp_path, target):
    folder = eagle.edit_config(shutil.copytree(target, tmp_path / "model"), mtp_layers_block_type=["mamba", "moe"])
    with pytest.raises(SpecdecError, match=r"MTP head of .* is not supported: its layers are 'ME'"):
        make_llm(folder, speculative_config=mtp.drafting())
    assert token_ids(make_llm(folder, **EAGER).generate(random_prompts([3]), greedy(1)))


def test_published_spellings():
    older = {key: value for key, value in RAW.items() if key != "head_dim"}
    older |= {"attention_head_dim": 24, "rope_theta": 10000, "time_step_limit": json.loads("[0.0, Infinity]")}
    arch = read_family("older", older).arch
    assert (arch.head_size, arch.num_layers, len(arch.frequencies)) == (24, 5, 0)
    listed = {key: value for key, value in RAW.items() if key != "hybrid_override_pattern"}
    listed |= {"layers_block_type": ["mamba", "moe", "attention"], "mtp_layers_block_type": ["attention", "moe"]}
    family = read_family("cut", listed | {"num_hidden_layers": 2, "num_nextn_predict_layers": 2})
    assert family.arch.num_layers == 2
    assert [family.mtp.holds(f"mtp.layers.{at}.norm.weight") for at in range(4)] == [True, True, False, False]
    assert family.listed_as("model.layers.2.self_attn.q_proj") == "backbone.layers.2.mixer.q_proj"


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"hybrid_override_pattern": "MX"}, "hybrid_override_pattern must be a string of the letters"),
        ({"mtp_hybrid_override_pattern": 3}, "mtp_hybrid_override_pattern must be"),
        ({"hybrid_override_pattern": ""}, "The number of layers"),
        ({"n_groups": 3}, "n_groups 3 must divide mamba_num_heads 4"),
        ({"ssm_state_size": 0}, "ssm_state_size"),
        ({"conv_kernel": 1}, "conv_kernel"),
        ({"mamba_hidden_act": "gelu"}, "mamba_hidden_act"),
        ({"time_step_limit": [0.5, 0.1]}, "time_step_limit must be the shortest step and then the longest"),
        ({"time_step_limit": [0.5]}, "time_step_limit must be"),
        ({"layer_norm_epsilon": -1.0}, "layer_norm_epsilon"),
        ({"moe_latent_size": 0}, "moe_latent_size"),
        ({"num_experts_per_tok": 5}, "num_experts_per_tok"),
        ({"moe_shared_expert_intermediate_size": 0}, "moe_shared_expert_intermediate_size"),
        ({"num_nextn_predict_layers": -1}, "num_nextn_predict_layers"),
    ],
)
def test_bad_configs(changes, complaint):
    with pytest.raises(SpecdecError, match=complaint):
        read_family("bad", RAW | changes)
