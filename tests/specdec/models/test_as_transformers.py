"""What transformers loads, we load, with the same answer. A tensor that would change the answer is refused."""

import json
import re
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import hal
from specdec import SpecdecError
from specdec.models.checkpoint.files import Checkpoint
from specdec.models.context import BuildContext
from specdec.models.source import ModelSource
from specdec.train import run
from specdec.train.student import TargetTables
from tests.support import deepseek, models, vision
from tests.support.eagle import edit_config, edit_tensors
from tests.support.engine import greedy
from tests.support.hybrids import assert_exact, make_hybrid

EAGER = {"sanitize": False, "graph_config": {"mode": "none"}}
PROMPT = models.random_prompts([3, 14], vocabulary=120)[1]
WHOLE, INDEX = "model.safetensors", "model.safetensors.index.json"
EMBEDDING, HEAD, LAYER = "model.embed_tokens.weight", "lm_head.weight", "model.layers.0."


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "model")


@pytest.fixture
def same(make_llm):
    """As a target, and as its own draft model, whose every draft is then right."""

    def check(folder):
        drafter = {"model": shutil.copytree(folder, f"{folder}-draft"), "num_speculative_tokens": 2}
        llm = make_llm(folder, speculative_config=drafter, **EAGER)
        assert_exact(models.oracle(folder), llm.generate(PROMPT, greedy(4, logprobs=3)))
        assert llm.stats()["accepted_tokens"] == llm.stats()["drafted_tokens"] == 2
        return llm

    return check


def tensors_of(folder):
    return {name: tensor.clone() for name, tensor in load_file(folder / WHOLE).items()}


def rename(folder, pattern, to):
    save_file({re.sub(pattern, to, name): tensor for name, tensor in tensors_of(folder).items()}, folder / WHOLE)
    return folder


def shard(folder, tensors, index, names, save=save_file):
    where = {name: names[at % len(names)] for at, name in enumerate(tensors)}
    for file in names:
        (folder / file).parent.mkdir(exist_ok=True)
        save({name: tensors[name] for name in where if where[name] == file}, folder / file)
    (folder / index).write_text(json.dumps({"metadata": {}, "weight_map": where}))


def halved(tensors):
    return {name: tensor / 2 for name, tensor in tensors.items()}


@pytest.mark.parametrize("dropped", [EMBEDDING, HEAD, None], ids=["head", "embedding", "both"])
def test_a_tied_config_with_either_table_or_with_two_that_differ(same, folder, dropped):
    same(edit_config(edit_tensors(folder, {dropped: None} if dropped else {}), tie_word_embeddings=True))
    context, model = BuildContext(hal.Ops(), torch.device("cpu"), torch.float32, 0, int), models.oracle(folder)
    tables = TargetTables.read(ModelSource(Checkpoint(str(folder))), context)
    assert torch.equal(tables.embedding, model.model.embed_tokens.weight)
    assert torch.equal(tables.head, model.lm_head.weight)


@pytest.mark.parametrize("family", ["jamba", "qwen3_moe", "qwen3_5_text"])
def test_a_bare_trunk_with_a_tied_head(same, tmp_path, family):
    whole = make_hybrid(tmp_path / "whole", family, tie_word_embeddings=True)
    models.oracle(whole).model.save_pretrained(tmp_path / "trunk")
    assert "embed_tokens.weight" in tensors_of(tmp_path / "trunk")
    same(tmp_path / "trunk")


@pytest.mark.parametrize(("pattern", "to"), [(r"^model\.", ""), ("^", "model.")], ids=["fewer", "more"])
def test_the_base_models_prefix(same, folder, pattern, to):
    same(rename(folder, pattern, to))


@pytest.mark.parametrize(("pattern", "to"), [(r"^model\.", ""), ("language_model", "language_model.model")])
def test_a_vision_models_prefixes_with_only_its_head_stored(make_llm, tmp_path, pattern, to):
    folder = vision.make_vision(tmp_path, "qwen3_vl", tie_word_embeddings=True)
    oracle, given = vision.Oracle(folder), vision.prompt(2, (2, 3), 3)
    rename(rename(folder, ".*embed_tokens", "lm_head"), pattern, to)
    oracle.check([given], make_llm(folder, **EAGER).generate(given, greedy(3, logprobs=3)))


def test_a_vision_model_saved_without_its_tower_takes_text_alone(same, tmp_path):
    folder = vision.make_vision(tmp_path / "model", "qwen3_5")
    llm = same(edit_tensors(folder, {name: None for name in tensors_of(folder) if "visual" in name}))
    with pytest.raises(SpecdecError, match="takes no images"):
        llm.generate(vision.prompt(2, (2, 3), 3))


def test_tensors_that_change_no_answer(same, folder):
    buffers = "inv_freq", "original_inv_freq", "cos_cached", "sin_cached"
    names = [f"{owner}rotary_emb.{name}" for owner in ("model.", f"{LAYER}self_attn.") for name in buffers]
    names += [f"{LAYER}self_attn.{name}" for name in ("bias", "masked_bias", "k_scale", "q_proj._extra_state")]
    names += ["model.position_ids", "model.causal_mask", "v_head.summary.weight", "score.weight", "mtp.fc.weight"]
    extra = {name: torch.ones(8) for name in names} | {f"{LAYER}self_attn.q_proj.bias": torch.zeros(64)}
    same(edit_tensors(folder, extra | {"norm.weight": tensors_of(folder)["model.norm.weight"]}))


@pytest.mark.parametrize(
    "name",
    [
        f"{LAYER}self_attn.q_proj.bias",
        f"{LAYER}self_attn.q_norm.weight",
        f"{LAYER}self_attn.sinks",
        f"{LAYER}self_attn.q_proj.lora_A.weight",
        f"{LAYER}mlp.up_proj.weight_scale",
        "layers.2.input_layernorm.weight",
        "model.embed_positions.weight",
        "lm_head.bias",
        "norm.weight",
    ],
)
def test_a_tensor_that_would_change_the_answer_is_refused_by_its_own_name(make_llm, tiny, folder, name):
    edit_tensors(folder, {name: torch.ones(32)})
    for target, drafter in ((folder, None), (tiny, {"model": folder})):
        with pytest.raises(SpecdecError, match=rf"holds .* {re.escape(name)}\."):
            make_llm(target, speculative_config=drafter)


def test_an_untied_config_needs_both_tables(make_llm, folder):
    with pytest.raises(SpecdecError, match=f"missing the tensor {EMBEDDING}"):
        make_llm(edit_tensors(folder, {EMBEDDING: None}))


def test_an_mtp_layer_that_the_config_no_longer_mentions(same, tmp_path):
    same(edit_config(deepseek.make_deepseek(tmp_path / "model", "glm4_moe"), num_nextn_predict_layers=0))


def test_attention_biases_with_none_on_the_output(same, tmp_path):
    folder = models.make_model(tmp_path / "model", attention_bias=True)
    same(edit_tensors(folder, {name: None for name in tensors_of(folder) if name.endswith("o_proj.bias")}))


def stale_shards(folder, tensors):
    shard(folder, halved(tensors), INDEX, ["model-1.safetensors", "model-2.safetensors"])


def stale_others(folder, tensors):
    (folder / INDEX).write_text("{")
    save_file(halved(tensors), folder / "consolidated.safetensors")
    torch.save(halved(tensors), folder / "pytorch_model.bin")


def shards_in_a_subfolder(folder, tensors):
    (folder / WHOLE).unlink()
    shard(folder, tensors, INDEX, ["weights/a.safetensors", "b.safetensors"])
    save_file(halved(tensors), folder / "c.safetensors")


def named_by_the_config(folder, tensors):
    save_file(halved(tensors), edit_config(folder, transformers_weights="own.safetensors") / "own.safetensors")


def old_pickle(folder, tensors):
    (folder / WHOLE).unlink()
    torch.save(tensors, folder / "pytorch_model.bin", _use_new_zipfile_serialization=False)


def pickled_shards(folder, tensors):
    (folder / WHOLE).unlink()
    shard(folder, tensors, "pytorch_model.bin.index.json", ["a.bin", "b.bin"], torch.save)


@pytest.mark.parametrize(
    "lay_out", [stale_shards, stale_others, shards_in_a_subfolder, named_by_the_config, old_pickle, pickled_shards]
)
def test_the_files_that_transformers_reads(same, tiny, folder, lay_out):
    lay_out(folder, tensors_of(folder))
    same(folder)
    original, laid_out = (run._fingerprint(ModelSource(Checkpoint(str(each)))) for each in (tiny, folder))
    assert (laid_out == original) == (lay_out is not named_by_the_config)


def test_an_index_that_lists_an_mtp_head_beside_the_whole_file(make_llm, tmp_path):
    tensors = tensors_of(deepseek.make_deepseek(tmp_path))
    head = {name: tensor for name, tensor in tensors.items() if name.startswith(deepseek.HEAD)}
    save_file(head, edit_tensors(tmp_path, dict.fromkeys(head)) / "mtp.safetensors")
    where = {name: "mtp.safetensors" if name in head else WHOLE for name in tensors}
    (tmp_path / INDEX).write_text(json.dumps({"weight_map": where}))
    assert make_llm(tmp_path, speculative_config={}, **EAGER).stats()["drafter"] == "mtp"


@pytest.mark.parametrize("file", ["../model.safetensors", "/model.safetensors", 3])
def test_an_index_may_not_leave_the_folder(make_llm, folder, file):
    (folder / WHOLE).rename(folder.parent / WHOLE)
    (folder / INDEX).write_text(json.dumps({"weight_map": {HEAD: file}}))
    with pytest.raises(SpecdecError, match="a file in the model's folder"):
        make_llm(folder)


def test_an_adapter_is_never_dropped_in_silence(make_llm, folder, caplog):
    (folder / "adapter_config.json").write_text("{}")
    make_llm(folder, **EAGER)
    assert "is not applied" in caplog.text
    (folder / "config.json").unlink()
    with pytest.raises(SpecdecError, match="is a PEFT adapter"):
        make_llm(folder)


def rope(kind, **parameters):
    return {"rope_parameters": None, "rope_theta": 100, "rope_scaling": {"type": kind, **parameters}}


WINDOWS = {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}
LONG = {"short_factor": [1.5] * 8, "long_factor": [4.0] * 8, "original_max_position_embeddings": 32}
SPELLINGS = {
    "the first Llama's": {
        **dict.fromkeys(["rope_parameters", "max_position_embeddings", "dtype", "attention_bias", "mlp_bias"]),
        "architectures": ["LLaMAForCausalLM"],
        "max_sequence_length": 2048,
        "torch_dtype": "float16",
    },
    "another family's class": {"architectures": ["MistralForCausalLM"]},
    "code that adds nothing": {"auto_map": {"AutoModelForCausalLM": "modeling_llama.LlamaForCausalLM"}},
    "swish": {"hidden_act": "swish"},
    "linear": rope("linear", factor=2.0),
    "dynamic": rope("dynamic", factor=2.0),
    "longrope": rope("longrope", **LONG),
    "proportional": rope("proportional", partial_rotary_factor=0.5),
    "a rotary share that Llama never reads": {"partial_rotary_factor": 0.5},
    "windows that Llama never reads": WINDOWS,
    "Mistral's windows by layer": WINDOWS | {"model_type": "mistral"},
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_config_spellings(same, folder, spelling):
    llm = same(edit_config(folder, **SPELLINGS[spelling]))
    assert llm.stats()["max_model_len"] == {"longrope": 32, "the first Llama's": 2048}.get(spelling, 128)
