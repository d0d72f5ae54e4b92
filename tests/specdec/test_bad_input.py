"""Each mistake gets one SpecdecError that names it, before any weight is read."""

import json
import re
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from specdec import LLM, SamplingParams, SpecdecError
from specdec.config import read_config
from tests.support.engine import greedy
from tests.support.models import add_tokenizer, assert_greedy, make_model, oracle, random_prompts, token_ids


@pytest.fixture
def refused(make_llm, monkeypatch):
    def check(message, model, **options):
        with monkeypatch.context() as patch, pytest.raises(SpecdecError, match=re.escape(message)):
            patch.setattr("specdec.models.checkpoint.tensors._read", lambda *_: pytest.fail("a weight was read"))
            make_llm(model, **options)

    return check


@pytest.fixture
def copy(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "copy")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_modle_len": 5}, "Did you mean 'max_model_len'"),
        ({"speculative_config": {"methd": "ngram"}}, "Did you mean 'method'"),
        ({"speculative_config": {"method": "n-gram"}}, "Did you mean 'ngram'"),
        ({"speculative_config": "ngram"}, "must be a mapping"),
        ({"speculative_config": {"method": "draft_model"}}, "needs a drafter's `model`"),
        ({"speculative_config": {"method": "ngram", "num_speculative_tokens": -1}}, "from 0 to 64, not -1"),
        ({"speculative_config": {"method": "ngram", "num_speculative_tokens": "4"}}, "auto or an unquoted integer"),
        ({"revision": 1.1}, "in quotes if it looks like a number"),
        ({"speculative_config": {"method": "mtp", "revision": "v1"}}, "revision goes with a drafter's `model`"),
        ({"enforce_eagre": True}, "Did you mean 'enforce_eager'"),
        ({"graph_config": {"mode": "ful"}}, "Did you mean 'full'"),
        ({"graph_config": {"capture_sizes": [0]}}, "capture size"),
        ({"backend": "tpu"}, "Unknown backend 'tpu'"),
        ({"backend": "cpu", "backend_options": {"sanitise": True}}, "Did you mean 'sanitize'"),
        ({"backend": "cpu", "exact": True}, "backend 'cpu' has no batch-invariant kernels"),
        ({"dtype": "int8"}, "Unknown dtype"),
        ({"memory_utilization": float("nan")}, "memory_utilization must be"),
        ({"max_num_seqs": True}, "max_num_seqs must be an integer"),
        ({"max_model_len": 129}, "over the 128 positions"),
        ({"max_model_len": 64, "num_blocks": 3}, "needs 4 blocks"),
        (
            {"max_num_batched_tokens": 4, "speculative_config": {"method": "ngram", "num_speculative_tokens": 4}},
            "under the 5 tokens",
        ),
    ],
)
def test_options(refused, tiny, options, message):
    refused(message, tiny, **options)


def test_a_folder_that_is_no_model(refused, tmp_path, copy):
    refused("No model was given", None)
    refused("does not exist", tmp_path / "absent")
    refused("no folder with a config.json", tmp_path)
    (copy / "model.safetensors").unlink()
    refused("has no weights", copy)
    (copy / "tokenizer.json").write_text("{")
    refused("tokenizer", copy)
    (copy / "config.json").write_text("{")
    refused("not valid JSON", copy)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "gpt9", "architectures": ["GPT9"]}, "does not know its model_type, 'gpt9'"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "unsupported architecture"),
        ({"quantization_config": {"quant_method": "hqq"}}, "unsupported quantization ('hqq')"),
        ({"quantization_config": {"quant_algo": "W4A8_AWQ"}}, "(modelopt): quant_algo must be"),
        ({"quantization_config": {"bits": 4}}, "unsupported quantization ({'bits': 4})"),
        (
            {"model_type": "kimi_k0", "architectures": ["DeepseekV3ForCausalLM"]},
            "model_type, 'kimi_k0'. DeepseekV3ForCausalLM is supported only with the model_type 'deepseek_v3'.",
        ),
        ({"model_type": None}, "has no model_type"),
        ({"architectures": ["Eagle3LlamaForCausalLM"]}, "unsupported architecture"),
        ({"architectures": ["OwnForCausalLM"], "auto_map": {"AutoModel": "own.OwnForCausalLM"}}, "is never run"),
        ({"is_causal": False}, "only causal attention"),
        ({"transformers_weights": "../model.safetensors"}, "must be a file in the model's folder"),
        ({"rope_parameters": {"rope_type": "su", "factor": 2.0, "rope_theta": 1e4}}, "RoPE type 'su'"),
        ({"rope_parameters": {"rope_type": "default", "rope_theta": 0}}, "rope_theta must be"),
        ({"rope_parameters": {"rope_type": "default", "rope_theta": "1e4"}}, "rope_theta must be"),
        ({"rope_parameters": {"rope_type": "linear", "factor": 0, "rope_theta": 1e4}}, "factors must be positive"),
        ({"rms_norm_eps": -1.0}, "rms_norm_eps must be"),
        ({"max_position_embeddings": 0}, "max_position_embeddings must be"),
        ({"hidden_act": "gleu"}, "'gleu' is unknown"),
        ({"hidden_size": "wide"}, "hidden_size"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers"),
        ({"num_hidden_layers": 3}, "missing the tensor model.layers.2."),
        ({"num_hidden_layers": 1}, "does not call for: model.layers.1."),
        ({"intermediate_size": 40}, "has shape (48, 32), but its config calls for (40, 32)"),
    ],
)
def test_configs(refused, copy, change, message):
    (copy / "config.json").write_text(json.dumps(json.loads((copy / "config.json").read_text()) | change))
    refused(message, copy)


@pytest.mark.parametrize(("text", "message"), [("{", "not valid JSON"), ('{"eos_token_id": ["2"]}', "eos_token_id")])
def test_a_broken_generation_config(refused, copy, text, message):
    (copy / "generation_config.json").write_text(text)
    refused(message, copy)


def test_a_bad_generation_default_names_its_file_and_can_be_overridden(make_llm, copy):
    (copy / "generation_config.json").write_text('{"temperature": "0.7", "top_k": 5}')
    llm = make_llm(copy)
    with pytest.raises(SpecdecError, match=r"generation_config\.json .* temperature must be"):
        llm.generate("a")
    assert llm.get_default_sampling_params(temperature=0) == SamplingParams(temperature=0, top_k=5)


def test_damaged_weights(refused, copy, tiny, tmp_path):
    path = copy / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    save_file(tensors | {"lm_head.weight": tensors["lm_head.weight"].to(torch.int8)}, path)
    refused("lm_head.weight in", copy)
    path.write_bytes(path.read_bytes()[:-100])
    refused("truncated", copy)
    refused("truncated", tiny, speculative_config={"model": copy})
    sharded = make_model(tmp_path / "sharded", shard_size="20KB")
    (shard := sorted(sharded.glob("*.safetensors"))[1]).unlink()
    refused(f"lacks the weight file {shard.name}", sharded)


def test_a_drafter_with_another_vocabulary(refused, tiny, tmp_path):
    refused("another vocabulary", tiny, speculative_config={"model": make_model(tmp_path / "a", vocab_size=64)})
    reversed_ids = add_tokenizer(make_model(tmp_path / "b"), range(127, -1, -1))
    refused("token 0 is '\\x7f' there and '\\x00' in the target", tiny, speculative_config={"model": reversed_ids})


@pytest.mark.parametrize(("target", "draft"), [(128, 160), (160, 128)])
def test_a_vocabulary_that_differs_only_in_padding_is_fine(make_llm, tmp_path, target, draft):
    target, draft = (add_tokenizer(make_model(tmp_path / str(size), vocab_size=size)) for size in (target, draft))
    (output,) = make_llm(target, speculative_config={"model": draft, "num_speculative_tokens": 3}).generate(
        "padded", greedy(20)
    )
    assert_greedy(oracle(target), output.prompt_token_ids, output.outputs[0].token_ids)


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": -1},
        {"temperature": float("inf")},
        {"top_p": -0.1},
        {"top_k": 1.5},
        {"min_p": 2},
        {"n": 0},
        {"seed": "7"},
        {"max_tokens": 0},
        {"min_tokens": -1},
        {"stop": [""]},
        {"stop_token_ids": 3},
        {"repetition_penalty": 0},
        {"frequency_penalty": 3},
        {"logit_bias": {1: 101}},
        {"logprobs": 21},
        {"temprature": 0},
    ],
    ids=str,
)
def test_sampling_params(options):
    with pytest.raises(SpecdecError, match=next(iter(options))):
        SamplingParams(**options)


def test_min_tokens_over_the_default_limit_names_that_limit():
    with pytest.raises(SpecdecError, match=r"over max_tokens \(16\)"):
        SamplingParams(min_tokens=17)


def test_bad_prompts_run_nothing_and_leave_the_llm_working(make_llm, tiny):
    llm, changed = make_llm(tiny), SamplingParams()
    changed.top_p = 7
    for prompts, params, message in [
        ("", None, "empty"),
        ({"prompt_token_ids": []}, None, "empty"),
        (["fine", {"prompt_token_ids": [128]}], None, r"prompts\[1\].*vocabulary.*0 to 127, not 128"),
        ({"prompt_token_ids": {3, 1}}, None, "must be a list"),
        ({"prompt_token_ids": [-1]}, None, "not -1"),
        ({"prompt_token_ids": [1.0]}, None, "not 1.0"),
        ({"prompt_tokens_ids": [1]}, None, "Did you mean 'prompt_token_ids'"),
        ("x" * 128, None, "too long: it has 128 tokens"),
        ("x" * 10**6, None, "too long: it has 1000000 characters"),
        ("\ud800", None, "not valid Unicode"),
        (None, None, "must be a string"),
        ({"messages": [{"role": "user"}]}, None, "content"),
        (["a", "b"], [greedy()], "2 prompts but 1"),
        ("a", {"temperature": 0}, "must be a SamplingParams"),
        ("a", changed, "top_p"),
        ("a", greedy(logit_bias={500: 1}), "logit_bias token id"),
        ("a", greedy(stop_token_ids=[500]), "stop token id"),
    ]:
        with pytest.raises(SpecdecError, match=message):
            llm.generate(prompts, params)
    assert llm.stats()["prompt_tokens"] == 0
    assert llm.generate([]) == []
    assert (
        llm.chat([{"role": "user", "content": "{{ 7 * 7 }}"}], greedy(1))[0].prompt == "user: {{ 7 * 7 }}\nassistant:"
    )


def test_a_folder_with_no_tokenizer_or_weights_runs_token_ids_on_dummy_weights(make_llm, tiny, tmp_path):
    shutil.copy(tiny / "config.json", tmp_path)
    first, second = (make_llm(tmp_path, load_format="dummy") for _ in range(2))
    outputs = first.generate(random_prompts([5]), greedy())
    assert token_ids(outputs) == token_ids(second.generate(random_prompts([5]), greedy()))
    assert outputs[0].outputs[0].text == ""
    assert json.loads(json.dumps(first.stats()))["generated_tokens"] == 12
    with pytest.raises(SpecdecError, match="no tokenizer"):
        first.generate("text")


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("utf-16-be", "\n\n")])
def test_a_config_file_in_any_encoding_under_overrides(tiny, tmp_path, encoding, newline):
    lines = [f"model: {tiny}", "backend: cpu", "memory_utilization: 5e-1", "speculative_config:", "  method: ngram"]
    (path := tmp_path / "config.yaml").write_bytes(newline.join(lines).encode(encoding))
    with LLM.from_config(path, speculative_config={"num_speculative_tokens": 2}) as llm:
        assert (llm.stats()["drafter"], llm.stats()["num_speculative_tokens"]) == ("ngram", 2)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("model: a\nmodel: b", "line 2.*'model' is repeated"),
        ("model: [", "invalid YAML"),
        ("- model", "must be a mapping"),
        ("modle: a", "Did you mean 'model'"),
        ("enable-lora: true", "enable_lora is not supported"),
        ("model: " + "[" * 5000, "nested over 16 deep"),
        ("model: !!python/name:os.system", "invalid YAML"),
    ],
    ids=range(7),
)
def test_config_files(tmp_path, text, message):
    (path := tmp_path / "config.yaml").write_text(text)
    with pytest.raises(SpecdecError, match=message):
        LLM.from_config(path)


def test_a_config_file_must_be_a_path():
    with pytest.raises(SpecdecError, match="The config file must be"):
        LLM.from_config(None)


@pytest.mark.parametrize(
    ("stored", "override", "merges"),
    [
        ({"model": "a"}, {"method": "eagle3"}, True),
        ({"method": "eagle3", "model": "a"}, {"method": "EAGLE3"}, True),
        ({"method": "eagle3", "model": "a", "rope_theta": 9}, {"model": "b"}, True),
        ({"num_speculative_tokens": 2}, {"method": "ngram"}, True),
        ({"method": "eagle3", "model": "a"}, {"method": "mtp"}, False),
        ({"model": "a"}, {"method": "ngram"}, False),
        ({"method": "ngram", "prompt_lookup_max": 3}, {"model": "b"}, False),
    ],
)
def test_an_override_replaces_the_files_drafter_only_if_it_is_of_another_kind(tmp_path, stored, override, merges):
    (path := tmp_path / "config.yaml").write_text(json.dumps({"speculative_config": stored}))
    merged = read_config(path, {"speculative_config": override})["speculative_config"]
    assert merged == (stored | override if merges else override)


def test_the_ngram_drafter_may_be_named_as_a_model(make_llm, tiny):
    assert make_llm(tiny, speculative_config={"model": "ngram"}).stats()["drafter"] == "ngram"
