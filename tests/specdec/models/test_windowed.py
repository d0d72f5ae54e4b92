"""gpt-oss, Gemma 3 and Gemma 4 against transformers' cache-free forward."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import hal
from specdec import SamplingParams, SpecdecError
from specdec.frontend.chat import Chat
from specdec.frontend.inputs import InputProcessor
from specdec.models.architecture import Declined
from specdec.models.checkpoint.codes import Scheme
from specdec.models.checkpoint.files import Checkpoint
from specdec.models.context import BuildContext
from specdec.models.families import read_family
from specdec.models.sharding import Group
from specdec.models.source import ModelSource
from tests.support import eagle, families, quantized, traffic
from tests.support.engine import greedy, step_of, use_script
from tests.support.hybrids import assert_exact
from tests.support.models import random_prompts
from tests.support.threads import answer, engine_on, on_threads
from tests.support.windowed import CONFIGS, FULL, SLIDING, WINDOW, config_of, make_mxfp4, make_windowed, oracle

EAGER = {"sanitize": False, "graph_config": {"mode": "none"}}
PROMPTS, PARAMS = random_prompts([3, 3 * WINDOW]), greedy(4, logprobs=5)
slow = pytest.mark.slow


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {name: make_windowed(tmp_path_factory.mktemp(name), name) for name in CONFIGS}


@pytest.fixture(scope="module")
def mxfp4(folders, tmp_path_factory):
    return make_mxfp4(folders["gpt-oss"], tmp_path_factory.mktemp("mxfp4"))


def on_reference(**options):
    """Weights stay as codes, and inputs are not rounded."""
    features = *traffic.QUANTIZED, "fp8_cache", "sinks", "activation", "expert_activation", "expert_bias"
    return {"backend": traffic.declaring_backend(features, sanitize=False), "graph_config": {"mode": "none"}, **options}


def on_meta(folder, config, dtype=torch.bfloat16):
    (folder / "config.json").write_text(json.dumps(config))
    source = ModelSource(Checkpoint(str(folder)), dummy=True)
    return source.build(BuildContext(hal.Ops(), torch.device("meta"), dtype, 0, int))


@slow
@pytest.mark.parametrize("name", CONFIGS)
def test_drafts_padding_chunks_and_prefix_hits_past_the_window(make_llm, monkeypatch, folders, name):
    # The scripted drafter tells requests apart by their first token.
    tails = (prompt["prompt_token_ids"] for prompt in random_prompts([1, 25, 8]))
    prompts = [{"prompt_token_ids": [at, *tail]} for at, tail in enumerate(tails)]
    params, model = greedy(8, logprobs=5), oracle(folders[name])
    assert_exact(model, plain := make_llm(folders[name], **EAGER).generate(prompts, params))

    use_script(monkeypatch, plain, 3, lambda request, length: (3, (request + length) % 4))
    graphs = {"mode": "full_decode_only", "capture_sizes": [16]}
    llm = make_llm(folders[name], max_num_seqs=4, max_num_batched_tokens=16, block_size=4, graph_config=graphs)
    assert_exact(model, llm.generate(prompts, params))
    assert_exact(model, llm.generate(prompts[1], params))
    stats = llm.stats()
    assert stats["eager_decode_steps"] == 0 < stats["accepted_tokens"] < stats["drafted_tokens"]
    assert stats["prefix_cache_hit_tokens"] == 24


@slow
@pytest.mark.parametrize("name", ["gpt-oss", "gemma3", "gemma4-moe"])
def test_on_a_backend_that_fuses_adds_and_reads_ragged_prompts(make_llm, folders, name):
    backend = traffic.declaring_backend(("add_rms_norm", "prepared_rope", "ragged"), sanitize=False)
    llm = make_llm(folders[name], backend=backend, graph_config={"mode": "none"}, max_num_batched_tokens=12)
    assert_exact(oracle(folders[name]), llm.generate(PROMPTS, PARAMS))
    assert all(layer.mixer.defers_add and layer.mlp.defers_add for layer in step_of(llm).model.layers)


@slow
@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("gemma3", {"tower": True}),
        ("gemma3", {"final_logit_softcapping": 2.0, "attention_bias": True, "tie_word_embeddings": False}),
        ("gemma4-moe", {"tower": True}),
        ("gemma4", {"tower": True, "model_type": "gemma4_unified_text", "attention_k_eq_v": True}),
        ("gpt-oss", {"attention_bias": False, "intermediate_size": 32}),  # square, so a shape tells no layout
    ],
)
def test_towers_and_other_variants(make_llm, tmp_path, name, changes):
    llm = make_llm(make_windowed(tmp_path, name, **changes), model_impl="native", **EAGER)
    assert_exact(oracle(tmp_path), llm.generate(PROMPTS, PARAMS))


@slow
def test_mxfp4_stays_codes_and_equals_transformers_expansion(make_llm, mxfp4):
    packed, expanded = mxfp4
    tensors = {name: each.mT if name.endswith("_proj") else each for name, each in load_file(weights(expanded)).items()}
    assert set(quantized.assert_holds(packed, tensors, rtol=0).values()) == {Scheme("e2m1", 32)}
    llm = make_llm(packed, quantization="mxfp4", **on_reference())
    assert_exact(oracle(expanded), llm.generate(PROMPTS, PARAMS))
    assert kinds(llm) == {"e2m1"}
    assert kinds(make_llm(packed, load_format="dummy", **on_reference())) == {"e2m1"}


def weights(folder):
    return folder / "model.safetensors"


def kinds(llm):
    """Of the codes in its experts and its attention."""
    layers = step_of(llm).model.layers
    held = [each.mixer._qkv.layers[0].quantization for each in layers]
    held += [each.mlp._routed.gate_up_quantization for each in layers if hasattr(each.mlp, "_routed")]
    return {each.kind for each in held if each}


@slow
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"down_proj_scales": None}, "missing the tensor model.layers.0.mlp.experts.down_proj_scales"),
        ({"down_proj_blocks": None}, "missing the tensor model.layers.0.mlp.experts.down_proj_blocks"),
        ({"down_proj_scales": torch.ones(4, 32, 3)}, "is F32 of shape"),
        ({"down_proj_scales": torch.ones(4, 32, 2, dtype=torch.uint8)}, r"of shape \(4, 32, 2, 16\)"),
    ],
)
def test_damaged_mxfp4_is_refused(make_llm, mxfp4, tmp_path, changes, message):
    folder = shutil.copytree(mxfp4[0], tmp_path / "damaged")
    eagle.edit_tensors(folder, {f"model.layers.0.mlp.experts.{name}": each for name, each in changes.items()})
    with pytest.raises(SpecdecError, match=message):
        make_llm(folder)


@slow
def test_nvfp4_experts_that_are_stored_one_by_one(make_llm, folders, tmp_path):
    source, plain = shutil.copytree(folders["gemma4-moe"], tmp_path / "source"), {}
    tensors = load_file(weights(source))
    for name in [name for name in tensors if name.endswith("_proj")]:
        parts = ("gate", "up") if "gate_up" in name else ("down",)
        stem = name.rpartition(".experts.")[0]
        plain[name] = [f"{stem}.moe.experts.{at}.{part}_proj.weight" for at in range(4) for part in parts]
        tensors |= zip(plain[name], tensors.pop(name).flatten(0, 1).chunk(4 * len(parts)), strict=True)
    save_file({name: each.clone() for name, each in tensors.items()}, weights(source))
    small, meant = quantized.quantize(source, tmp_path, "modelopt-nvfp4", lambda name: ".experts." in name)
    tensors = load_file(weights(meant))
    tensors |= {name: torch.cat([tensors.pop(each) for each in own]).view(4, -1, 32) for name, own in plain.items()}
    save_file(tensors, weights(meant))
    llm = make_llm(small, **on_reference())
    assert_exact(oracle(meant), llm.generate(PROMPTS, PARAMS))
    assert kinds(llm) == {"e2m1"}


@slow
@pytest.mark.parametrize("name", ["gpt-oss", "gemma3", "gemma4-moe"])
def test_quantizing_on_load_and_an_fp8_cache_only_round(make_llm, folders, name):
    prompt, model = PROMPTS[1], oracle(folders[name])
    expected = model(torch.tensor([prompt["prompt_token_ids"]])).logits[0, -1].detach().log_softmax(-1)

    def error(llm):
        (entries,) = llm.generate(prompt, greedy(1, logprobs=20))[0].outputs[0].logprobs
        return float((torch.tensor([each.logprob for each in entries.values()]) - expected[list(entries)]).abs().mean())

    rounded = make_llm(folders[name], quantization="int8", **on_reference())
    small = make_llm(folders[name], kv_cache_dtype="fp8", **on_reference())
    assert kinds(rounded) == {"int8"} and 1e-4 < error(rounded) < 0.1
    assert step_of(small).model.layers[2].mixer.cache.keys.dtype == torch.float8_e4m3fn and 1e-4 < error(small) < 0.3


@slow
@pytest.mark.parametrize("name", ["gpt-oss", "mxfp4", "gemma3", "gemma4-moe"])
def test_each_of_two_ranks_gets_one_ranks_logits(folders, mxfp4, name):
    def run(group):
        engine = engine_on(group, folders.get(name, mxfp4[0]), dtype="float32" if name == "mxfp4" else "float64")
        return *answer(engine), engine.executor.worker.runner.step.model.reads().weights

    tokens, logits, reads = run(Group())
    for own_tokens, own_logits, own_reads in on_threads(2, run):
        assert own_tokens == tokens and own_reads < 0.65 * reads
        torch.testing.assert_close(own_logits, logits, atol=1e-4 if name == "mxfp4" else 1e-10, rtol=0)


@slow
@pytest.mark.parametrize(
    ("name", "parsers", "stop"),
    [("gpt-oss", ("openai", "openai_gptoss"), "<|call|>"), ("gemma4", ("gemma4", "gemma4"), "<|tool_response>")],
)
def test_chat_formats_and_stop_tokens_are_found(tmp_path, name, parsers, stop):
    """Gemma names its end of turn beside `text_config`, and its end of text within."""
    tokenizer = families.build_tokenizer(families.template(families.FAMILIES[name].signs))
    tokenizer.add_tokens(["<|tool_response>"], special_tokens=True)
    tokenizer.save_pretrained(tmp_path)
    config = config_of(name, vocab_size=families.VOCABULARY, eos_token_id=[1, 106])
    if name == "gemma4":
        config = {"model_type": name, "text_config": config | {"eos_token_id": 1}, "eos_token_id": 106}
    (tmp_path / "config.json").write_text(json.dumps(config))
    source = ModelSource(Checkpoint(str(tmp_path)), dummy=True)
    chat = Chat(InputProcessor(source, 2048))
    assert (chat.tool_call_parser, chat.reasoning_parser) == parsers
    assert source.eos_token_ids == {1, 106, families.END}
    params = chat.turn(families.USER, tools=families.TOOLS).params(SamplingParams())
    assert list(params.stop_token_ids) == [tokenizer.convert_tokens_to_ids(stop)]


def test_reads_count_the_chosen_experts_and_each_layers_own_heads(tmp_path):
    head, router = 128 * 32, 4 * 32
    reads = on_meta(tmp_path, config_of("gpt-oss")).reads()
    assert reads.weights == 2 * (head + 3 * (12 * 16 * 32 + router + 2 * 3 * 96 * 32))
    assert reads.cache == {WINDOW: 2 * 128, None: 128}
    reads = on_meta(tmp_path, config_of("gemma4-moe", global_head_dim=64)).reads()
    attention = (2 * 12 * 16 + 9 * 64) * 32  # the full layer has one KV head, and no v_proj
    assert reads.weights == 2 * (head + attention + 3 * (3 * 48 * 32 + router + 2 * 3 * 32 * 32))
    assert reads.cache == {WINDOW: 2 * 128, None: 256}


def test_gemma_3_is_kept_out_of_float16(tmp_path):
    config = config_of("gemma3", dtype="float16")
    assert read_family("m", config).arch.dtype == torch.bfloat16
    with pytest.raises(SpecdecError, match="overflows float16"):
        on_meta(tmp_path, config, torch.float16)


@pytest.mark.parametrize("key", ["rope_scaling", "rope_parameters"])
def test_gemma_3s_scaling_is_for_its_full_layers(key):
    """`hf_overrides` gives the second spelling."""
    config = config_of("gemma3", rope_parameters=None) | {key: {"rope_type": "linear", "factor": 8.0}}
    archs = read_family("m", {"model_type": "gemma3", "text_config": config})._archs
    assert [float(each.frequencies[0]) for each in archs] == [1, 1, 1 / 8]


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("gpt-oss", {"num_experts_per_tok": 5}, "num_experts_per_tok must be"),
        ("gpt-oss", {"swiglu_limit": 0.0}, "swiglu_limit must be"),
        ("gpt-oss", {"sliding_window": None}, "sliding_window must be"),
        ("gpt-oss", {"layer_types": [SLIDING, "linear_attention", FULL]}, "layer type 'linear_attention'"),
        ("gemma3", {"query_pre_attn_scalar": 0}, "query_pre_attn_scalar must be"),
        ("gemma3", {"use_bidirectional_attention": True}, "encoder"),
        ("gemma4", {"use_bidirectional_attention": "all"}, "encoder"),
        ("gemma4", {"final_logit_softcapping": -1.0}, "final_logit_softcapping must be"),
        ("gemma4", {"rope_parameters": {FULL: {"rope_type": "default", "rope_theta": 10.0}}}, SLIDING),
        ("gemma4-moe", {"top_k_experts": None}, "top_k_experts must be"),
        ("gemma4-moe", {"num_global_key_value_heads": 3}, "over 3 KV heads"),
    ],
)
def test_bad_configs(name, changes, message):
    with pytest.raises(SpecdecError, match=message):
        read_family("m", config_of(name, **changes))


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("gemma3", "hidden_activation", "gelu"),
        ("gemma3", "attn_logit_softcapping", 50.0),
        ("gemma4", "hidden_size_per_layer_input", 8),
        ("gemma4", "num_kv_shared_layers", 1),
    ],
)
def test_variants_that_are_not_built_are_declined(name, key, value):
    with pytest.raises(SpecdecError, match=key) as refusal:
        read_family("m", config_of(name, **{key: value}), "native")
    assert isinstance(refusal.value.__cause__, Declined)
