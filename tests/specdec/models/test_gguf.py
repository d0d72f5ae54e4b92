"""GGUF models: the weights are the gguf package's, and the answers are transformers' on those weights."""

import json

import gguf
import numpy as np
import pytest
import torch

import hal
from specdec.models.checkpoint.files import Checkpoint
from specdec.models.checkpoint.formats import read_format
from specdec.models.checkpoint.gguf import blocks
from tests.support import gguf_files, models, training
from tests.support import hub as stand_in
from tests.support.engine import greedy
from tests.support.gguf_files import WIDE, Model
from tests.support.hybrids import assert_exact

EAGER = {"sanitize": False, "graph_config": {"mode": "none"}}
PROMPT = models.random_prompts([3, 20])[1]
SMALL_BLOCKS = ("Q4_0", "Q8_0", "Q5_1", "F16", "Q4_1", "Q5_0", "BF16")
K_TYPES = ("Q6_K", "Q4_K", "Q2_K", "Q5_K", "Q3_K")
MOE = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "norm_topk_prob": True}
YARN = {"rope_type": "yarn", "rope_theta": 100.0, "factor": 4.0, "original_max_position_embeddings": 32}
YARN_KEYS = {"rope.scaling.type": "yarn", "rope.scaling.factor": 4.0, "rope.scaling.original_context_length": 32}

# family, types, transformers' config, and the keys that say the same in a file
CASES = {
    "llama-k-types": ("llama", K_TYPES, WIDE | {"tie_word_embeddings": True}, {}),
    "llama-biases": ("llama", SMALL_BLOCKS, {"attention_bias": True, "mlp_bias": True}, {"attention.key_length": None}),
    "mistral-window": ("mistral", ["Q4_0"], {"sliding_window": 8, "head_dim": 32}, {"attention.sliding_window": 8}),
    "linear": (
        "llama",
        ["F16"],
        {"rope_parameters": {"rope_type": "linear", "rope_theta": 500.0, "factor": 2.0}},
        {"rope.scaling.type": "linear", "rope.scaling.factor": 2.0},
    ),
    "qwen2-yarn": ("qwen2", SMALL_BLOCKS, {"rope_parameters": YARN}, YARN_KEYS),
    "qwen3": ("qwen3", SMALL_BLOCKS, {"head_dim": 32, "tie_word_embeddings": True}, {}),
    "qwen3moe": ("qwen3_moe", SMALL_BLOCKS, MOE, {}),
}


@pytest.fixture(scope="module")
def model():
    return Model(types=SMALL_BLOCKS)


@pytest.fixture
def same(make_llm):
    def check(name, model, **options):
        llm = make_llm(name, **EAGER | options)
        assert_exact(model.oracle, llm.generate(PROMPT, greedy(4, logprobs=3)))
        return llm

    return check


@pytest.mark.parametrize("kind", [*blocks.FLOATS, *blocks.QUANTIZED])
def test_each_type_has_the_packages_values(tmp_path, monkeypatch, model, kind):
    monkeypatch.setattr(blocks, "_CHUNK_BYTES", 1000)
    rng = np.random.default_rng(0)
    data = gguf_files.blocks(rng.normal(0, 1, (7, 512)).astype(np.float32), kind, rng)
    monkeypatch.setitem(model.tensors, "output.weight", (data, kind))
    stored = read_format(Checkpoint(str(model.write(tmp_path / "m.gguf")))).tensors()["lm_head.weight"]
    expected = torch.from_numpy(gguf.quants.dequantize(data, gguf.GGMLQuantizationType[kind]))
    assert stored.shape == (7, 512) and bool(stored.codes) == (kind in blocks.QUANTIZED)
    rounding = 2**-22 * expected.abs().max() if stored.codes and stored.codes.scheme.offsets else 0
    torch.testing.assert_close(stored.read().float(), expected, rtol=0, atol=rounding)
    assert torch.equal(stored.part((slice(2, 5), slice(32, 64))), stored.read()[2:5, 32:64])
    if stored.codes:
        codes, top = stored.codes.read().codes.int(), 2 ** (hal.Quantization.BITS[stored.codes.scheme.kind] - 1)
        assert -top <= codes.min() < codes.max() < top


@pytest.mark.parametrize("case", CASES)
def test_answers_are_transformers(same, tmp_path, case):
    family, types, config, keys = CASES[case]
    model = Model(family, types, **config)
    same(model.write(tmp_path / "m.gguf", keys), model)


def test_llama_3s_scaling_is_a_tensor_of_divisors(same, tmp_path):
    factors = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    rope = {"rope_type": "llama3", "rope_theta": 100.0, "original_max_position_embeddings": 32, **factors}
    model = Model(rope_parameters=rope)
    divisors = 100 ** -(torch.arange(8) / 8) / model.oracle.model.rotary_emb.inv_freq
    model.tensors["rope_freqs.weight"] = divisors.numpy(), "F32"
    assert same(model.write(tmp_path / "m.gguf"), model).stats()["max_model_len"] == 128


def test_splits_in_a_folder_and_a_draft_model(same, tmp_path, model):
    (folder := tmp_path / "splits").mkdir()
    model.write(folder / "m.gguf", split_max_tensors=8, small_first_shard=True)
    (folder / "mmproj-F16.gguf").touch()
    drafter = {"model": model.write(tmp_path / "sha256-0123"), "num_speculative_tokens": 2}
    stats = same(folder, model, speculative_config=drafter, quantization="gguf").stats()
    assert stats["accepted_tokens"] == stats["drafted_tokens"] == 2
    assert len(Checkpoint(str(folder / "m-00003-of-00004.gguf")).weight_files) == 4


def test_defaults_come_from_the_file_and_not_from_its_neighbours(make_llm, tmp_path, model):
    (tmp_path / "generation_config.json").write_text(json.dumps({"temperature": 2}))
    (tmp_path / "tokenizer.json").write_text("{")
    metadata = {"general.sampling.temp": 0.7, "general.sampling.top_k": 1, "tokenizer.ggml.eot_token_id": 5}
    checkpoint = Checkpoint(str(path := model.write(tmp_path / "m.gguf", metadata=metadata)))
    assert (checkpoint.generation_config, checkpoint.eos_token_ids) == ({"temperature": 0.7, "top_k": 1}, {5})
    llm = make_llm(path, dtype="auto", **EAGER)
    (output,) = llm.chat([{"role": "user", "content": "Hi 5"}], greedy(2))
    assert bytes(output.prompt_token_ids) == b"user: Hi 5\nassistant:"
    assert llm.stats()["dtype"] == "bfloat16"


def test_a_file_on_the_hub_by_name_and_by_type(same, tmp_path, monkeypatch, model):
    (repository := tmp_path / "repository" / "Q4_0").mkdir(parents=True)
    model.write(repository / "m-Q4_0.gguf", split_max_tensors=11)
    model.write(repository.parent / "m.q8_0.gguf")
    model.write(repository.parent / "mmproj-Q8_0.gguf")
    with stand_in.serving(tmp_path, monkeypatch) as hub:
        commit = hub.push("org/m", repository.parent, "main")
        same("org/m:Q4_0", model)
        assert {file for *_, file in hub.served} == {f"Q4_0/m-Q4_0-0000{at}-of-00002.gguf" for at in (1, 2)}
        names = ["org/m/m.q8_0.gguf", "org/m:Q8_0", "org/m/Q4_0/m-Q4_0-00001-of-00002.gguf", "org/m:Q4_0"]
        online = [Checkpoint(name).weight_files for name in names]
        assert online[0] == online[1] != online[2] == online[3]
        hub.refuse = lambda *_: (503, "", "Down")
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
        assert [Checkpoint(name).weight_files for name in names] == online
        assert Checkpoint(names[3], commit).commit == commit


@pytest.mark.slow
def test_a_head_is_trained_for_a_file_and_drafts_for_it(same, tmp_path, model):
    path = model.write(tmp_path / "m.gguf")
    data = training.write_prompts(tmp_path / "prompts.jsonl", models.random_prompts(range(4, 44)))
    training.train(str(path), tmp_path / "head", data=data)
    config = json.loads((tmp_path / "head/config.json").read_text())
    assert config["speculators_config"]["verifier"]["name_or_path"] == str(path)
    drafter = {"model": tmp_path / "head", "num_speculative_tokens": 2}
    assert same(path, model, speculative_config=drafter).stats()["drafted_tokens"]


@pytest.mark.slow
def test_two_ranks_share_a_file(same, tmp_path):
    model = Model("qwen3_moe", SMALL_BLOCKS, **MOE | {"moe_intermediate_size": 64})
    same(model.write(tmp_path / "m.gguf"), model, backend="cpu", tensor_parallel_size=2, finite=False)
