"""transformers' model code under the engine's other features."""

import logging
from functools import partial

import pytest
import torch
import transformers
from transformers.models.granite import modeling_granite

import hal
from specdec import SpecdecError
from specdec.config import EngineConfig
from specdec.frontend.inputs import InputProcessor
from specdec.models.sharding import Group
from specdec.worker.inspection import inspect_model
from tests.support import block, eagle, hybrids, models, quantized, traffic, training, vision, windowed
from tests.support.catalogue import make_general
from tests.support.eagle import drafting, hot, worst_error
from tests.support.engine import greedy, step_of
from tests.support.hybrids import assert_exact
from tests.support.models import random_prompts, token_ids
from tests.support.threads import engine_on, on_threads

pytestmark = pytest.mark.slow

EAGER = {"sanitize": False, "graph_config": {"mode": "none"}}
PROMPTS, PARAMS = random_prompts([5, 21]), greedy(6, logprobs=3)


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    """As deep as the test heads' taps need, with windows and a scaled embedding."""
    kinds = ["sliding_attention", "full_attention"] * eagle.DEPTH
    sizes = {"num_hidden_layers": eagle.DEPTH, "layer_types": kinds[: eagle.DEPTH], "embedding_multiplier": 2.0}
    return make_general(tmp_path_factory.mktemp("deep"), "granite_swa", sliding_window=6, **sizes)


def test_auto_says_that_it_runs_transformers_code_and_native_refuses_to(make_llm, tmp_path, caplog):
    make_llm(make_general(tmp_path, "phi"), **EAGER)
    assert "runs on transformers' code, since there is no native family for the model_type 'phi'" in caplog.text
    with pytest.raises(SpecdecError, match=r"model_impl is native, but .* no native family for the model_type 'phi'"):
        make_llm(tmp_path, model_impl="native")
    with pytest.raises(SpecdecError, match="exact cannot be met"):
        make_llm(tmp_path, exact=True)


@pytest.mark.parametrize(
    "make",
    [
        models.make_model,
        partial(hybrids.make_hybrid, family="mixtral"),
        partial(windowed.make_windowed, name="gpt-oss"),
    ],
    ids=["llama", "mixtral", "gpt-oss"],
)
def test_a_native_family_on_transformers_code_gives_the_same_and_reads_the_same(make_llm, tmp_path, caplog, make):
    ours, theirs = (make_llm(make(tmp_path), model_impl=each, **EAGER) for each in ("native", "transformers"))
    assert_exact(windowed.oracle(tmp_path), theirs.generate(PROMPTS, PARAMS))
    assert [llm.stats()["model_impl"] for llm in (ours, theirs)] == ["native", "transformers"]
    assert theirs.stats()["step_bytes"] == ours.stats()["step_bytes"]
    assert not [each for each in caplog.records if each.levelno > logging.INFO]


def test_a_variant_that_its_family_declines_runs_on_transformers_code(make_llm, tmp_path, caplog):
    llm = make_llm(models.make_model(tmp_path, hidden_act="gelu"), **EAGER)
    assert_exact(models.oracle(tmp_path), llm.generate(PROMPTS, PARAMS))
    assert "its native family declines it" in caplog.text


def test_a_vision_model_runs_as_text_and_its_tower_is_left_unread(make_llm, tmp_path):
    folder = vision.make_vision(tmp_path, "qwen3_vl")
    llm, prompt = make_llm(folder, model_impl="transformers", **EAGER), {"prompt_token_ids": list(range(9))}
    assert_exact(transformers.AutoModelForImageTextToText.from_pretrained(folder), llm.generate(prompt, PARAMS))
    with pytest.raises(SpecdecError, match="takes no images"):
        llm.generate(vision.prompt(2, (2, 3), 3))


def test_prefix_hits_and_mixed_graphs(make_llm, deep):
    llm = make_llm(deep, backend=traffic.ragged_backend(False), block_size=4, graph_config={"mode": "full"})
    model = windowed.oracle(deep)
    assert_exact(model, llm.generate(PROMPTS[1], PARAMS))
    assert_exact(model, llm.generate(PROMPTS, PARAMS))
    assert llm.stats()["prefix_cache_hit_tokens"] == 20
    assert llm.stats()["eager_passes"] == 0


@pytest.mark.parametrize(
    ("drafter", "watch"),
    [(eagle.Head, eagle.watch_drafts), (block.Block, block.watch_drafts)],
    ids=["eagle3", "dflash"],
)
def test_heads_read_the_states_that_transformers_reports(make_llm, monkeypatch, tmp_path, drafter, watch):
    target, drafter, drafts = eagle.make_target(tmp_path / "target"), drafter(), watch(monkeypatch)
    config = drafting(drafter.save(tmp_path / "drafter"))
    make_llm(target, model_impl="transformers", speculative_config=config, **EAGER).generate(PROMPTS, hot(6))
    assert worst_error(drafts, partial(drafter.draft_logits, models.oracle(target))) < eagle.TOLERANCE


@pytest.mark.parametrize("method", ["tree", "draft_model"])
def test_trees_and_draft_models_keep_the_tokens(make_llm, deep, tmp_path, method):
    tree = method == "tree"
    config = drafting(eagle.Head().save(tmp_path), tree_nodes=6) if tree else drafting(deep)
    llm, params = make_llm(deep, sanitize=False, max_num_seqs=2, speculative_config=config), hot(16)
    assert token_ids(llm.generate(PROMPTS, params)) == token_ids(make_llm(deep, **EAGER).generate(PROMPTS, params))
    assert llm.stats()["accepted_tokens"] > 0


def test_a_head_is_refused_where_the_stream_is_not_one_state(make_llm, tmp_path):
    target = make_general(tmp_path / "target", "gemma3n_text")
    with pytest.raises(SpecdecError, match=r"eagle3 method cannot be used with .* not one hidden state"):
        make_llm(target, speculative_config=drafting(eagle.Head(taps=(0, 1, 2)).save(tmp_path / "head")))


def test_a_head_can_be_trained_for_it(make_llm, tmp_path):
    target = models.add_tokenizer(make_general(tmp_path / "target", "gpt2"))
    data = training.write_prompts(tmp_path / "prompts.jsonl", random_prompts(range(3, 23)))
    training.train(target, tmp_path / "head", passes=1, data=data)
    llm = make_llm(target, speculative_config=drafting(tmp_path / "head"), **EAGER)
    assert_exact(models.oracle(target), llm.generate(PROMPTS, PARAMS))


@pytest.mark.parametrize(("kind", "format"), [("phi3", "awq"), ("minimax_m2", "fp8-channel")])
def test_a_quantized_checkpoint_stays_as_codes(make_llm, tmp_path, kind, format):
    source = make_general(tmp_path / "source", kind, **quantized.SIZES)
    small, plain = quantized.quantize(source, tmp_path, format, lambda name: "_proj" in name or ".experts." in name)
    llms = [
        make_llm(each, backend=traffic.quantized_backend(False), graph_config={"mode": "none"})
        for each in (small, plain)
    ]
    assert_exact(models.oracle(plain), llms[0].generate(PROMPTS, PARAMS))
    assert llms[0].stats()["weight_bytes"] < 0.6 * llms[1].stats()["weight_bytes"]


@pytest.mark.parametrize("options", [{"quantization": "int8"}, {"kv_cache_dtype": "fp8"}], ids=str)
def test_quantizing_as_it_loads_gives_what_the_native_family_gives(make_llm, tmp_path, options):
    target = hybrids.make_hybrid(tmp_path, "qwen3_moe", **quantized.SIZES)
    backend = partial(traffic.declaring_backend, ["quantized", "quantized_experts", "fp8_cache"], False)
    outputs = [
        make_llm(target, backend=backend(), model_impl=each, **options).generate(PROMPTS, PARAMS)
        for each in ("native", "transformers")
    ]
    traffic.assert_same(*outputs)


@pytest.mark.parametrize("kind", ["phi3", "qwen2_moe", "starcoder2"])
def test_ranks_split_mlps_and_experts_and_agree(tmp_path, kind):
    def work(group):
        engine = engine_on(group, tmp_path)
        worker = engine.executor.worker
        (request,) = InputProcessor(worker.source, 64).requests(list(range(9)), hot(5))
        engine.add([request])
        while not request.finish_reason:
            engine.step()
        return request.tokens, worker.runner.step.buffers.logits.tensor[0, 0], worker.weight_bytes

    make_general(tmp_path, kind)
    tokens, logits, size = work(Group())
    for own in on_threads(2, work):
        assert own[0] == tokens
        assert own[2] < 0.85 * size
        torch.testing.assert_close(own[1], logits, atol=1e-6, rtol=0)


def test_random_weights_heed_a_skip_list_in_the_checkpoints_own_names(tmp_path):
    def weights(*skipped):
        settings = {"quant_method": "fp8", "weight_block_size": [32, 32], "modules_to_not_convert": list(skipped)}
        eagle.edit_config(tmp_path, quantization_config=settings)
        return inspect_model(EngineConfig(model=str(tmp_path), backend="cpu")).memory.weights

    make_general(tmp_path, "minimax_m2", **quantized.SIZES)
    experts = 4 * 3 * 64 * 128
    assert weights("model.layers.0.block_sparse_moe") - weights() == pytest.approx(experts, rel=0.2)


def test_a_router_stays_as_transformers_holds_it(make_llm, tmp_path):
    folder = make_general(tmp_path, "hunyuan_v1_moe", num_experts=16, moe_topk=2, **quantized.SIZES)
    model = step_of(make_llm(folder, dtype="bfloat16", quantization="int4", **EAGER)).model
    stored = eagle.load_file(folder / "model.safetensors")["model.layers.0.mlp.gate.wg.weight"]
    assert torch.equal(model._layers[0].mlp.gate.wg.weight.cpu(), stored)


def test_a_host_read_in_an_mlp_makes_graphs_piecewise(make_llm, monkeypatch, tmp_path, caplog):
    forward = modeling_granite.GraniteMLP.forward
    monkeypatch.setattr(modeling_granite.GraniteMLP, "forward", lambda self, x: forward(self, x) + _row_tops(x))
    settle, asked = hal.Backend.settle, []
    backend = traffic.declaring_backend([])
    monkeypatch.setattr(type(backend), "settle", lambda self, work: asked.append(work) or settle(self, work))
    llm = make_llm(make_general(tmp_path, "granite"), backend=backend)
    assert asked[0].graphs_per_size == 3  # a device that has few graphs must count the pieces
    assert_exact(models.oracle(tmp_path), llm.generate(PROMPTS, PARAMS))
    assert "No graph can hold .tolist() in GraniteMLP, so graphs are piecewise." in caplog.text
    assert llm.stats()["eager_decode_steps"] == 0


def _row_tops(x):
    return x.new_tensor(x.amax(-1, keepdim=True).tolist())


def test_a_host_read_with_results_of_no_fixed_shape_makes_steps_eager(make_llm, tmp_path, caplog):
    llm = make_llm(make_general(tmp_path, "jetmoe", kv_channels=16, num_local_experts=4, num_attention_heads=None))
    assert_exact(models.oracle(tmp_path), llm.generate(PROMPTS, PARAMS))
    assert "in JetMoeTopKGating, so steps run eagerly." in caplog.text
    assert llm.stats()["graph_replays"] == 0


@pytest.mark.parametrize(
    ("module", "change"),
    [("GraniteMLP", lambda y: y.clamp(-3, 3)), ("GraniteRMSNorm", lambda y: y - y.mean(-1, keepdim=True))],
    ids=["mlp", "norm"],
)
def test_a_module_that_only_looks_like_an_op_keeps_its_own_code(make_llm, monkeypatch, tmp_path, module, change):
    forward = getattr(modeling_granite, module).forward
    monkeypatch.setattr(getattr(modeling_granite, module), "forward", lambda self, x: change(forward(self, x)))
    llm = make_llm(make_general(tmp_path, "granite", initializer_range=0.5), **EAGER)
    assert_exact(models.oracle(tmp_path), llm.generate(PROMPTS, PARAMS))


def test_tensors_that_transformers_splits_as_it_loads(make_llm, tmp_path):
    sizes = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "n_group": 1, "topk_group": 1}
    if "sarvam_moe" not in transformers.CONFIG_MAPPING:
        pytest.skip("this transformers has no model that splits a stored tensor")
    llm = make_llm(make_general(tmp_path, "sarvam_moe", **sizes), **EAGER)
    assert any("query_key_value" in name for name in eagle.load_file(tmp_path / "model.safetensors"))
    assert_exact(models.oracle(tmp_path), llm.generate(PROMPTS, PARAMS))


def test_a_request_may_end_at_the_last_learnt_position(make_llm, tmp_path):
    """Drafts and padding then lie past the table."""
    llm = make_llm(make_general(tmp_path, "gpt2", max_position_embeddings=24), speculative_config=drafting(tmp_path))
    outputs = llm.generate(PROMPTS[1], PARAMS)
    assert len(outputs[0].outputs[0].token_ids) == 3
    assert_exact(models.oracle(tmp_path), outputs)


@pytest.mark.hub
def test_gpt2_as_published_gives_transformers_text(make_llm):
    name, text = "openai-community/gpt2", "The capital of France is Paris. The capital of Italy is"
    llm = make_llm(name, sanitize=False, speculative_config={"method": "ngram"})
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    given = tokenizer(text, return_tensors="pt")
    tokens = models.oracle(name).generate(**given, max_new_tokens=24, do_sample=False)[0, given.input_ids.shape[1] :]
    assert llm.generate(text, greedy(24))[0].outputs[0].text == tokenizer.decode(tokens)
    assert step_of(llm).model.arch.tied
