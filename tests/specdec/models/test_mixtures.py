"""Qwen3.5-MoE, Qwen3-Next, Mixtral and Kimi, against transformers' cache-free forward."""

import json
import shutil
from functools import cache

import pytest
import torch
from safetensors.torch import load_file, save_file

import hal
from specdec import SpecdecError
from specdec.models.checkpoint.files import Checkpoint
from specdec.models.context import BuildContext
from specdec.models.source import ModelSource
from tests.support import deepseek, eagle, hybrids, models, mtp, quantized
from tests.support.engine import greedy
from tests.support.hybrids import assert_exact

pytestmark = pytest.mark.slow

EAGER = {"sanitize": False, "graph_config": {"mode": "none"}}
PROMPTS = [{"prompt_token_ids": list(range(first, first + count))} for first, count in ((1, 19), (40, 2), (70, 7))]
GROUPS = quantized.SIZES | {"moe_intermediate_size": 32, "shared_expert_intermediate_size": 32}
GROUPS |= {"linear_value_head_dim": 16}


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """A family's checkpoint and its oracle."""

    @cache
    def made(family):
        folder = tmp_path_factory.mktemp(family)
        if family == "kimi_k25":
            return folder, deepseek.make_kimi_k25(folder)
        if family == "kimi_k2":
            oracle = models.oracle(deepseek.make_deepseek(folder, n_group=1, topk_group=1))
            return deepseek.as_kimi(folder), oracle
        return folder, models.oracle(hybrids.make_hybrid(folder, family))

    return made


@pytest.fixture
def copied(made, tmp_path):
    return lambda family: shutil.copytree(made(family)[0], tmp_path / family)


def surveyed(folder, dummy=False):
    """The model on the meta device."""
    return ModelSource(Checkpoint(str(folder)), dummy).build(
        BuildContext(hal.Ops(), torch.device("meta"), torch.bfloat16, 0, int)
    )


@pytest.mark.parametrize("family", [*hybrids.MIXTURES, "kimi_k2", "kimi_k25"])
def test_chunks_padded_batches_and_drafts_that_are_partly_right(make_llm, made, monkeypatch, family):
    folder, oracle = made(family)
    assert_exact(oracle, hybrids.plain_then_drafted(make_llm, monkeypatch, folder, PROMPTS))


@pytest.mark.parametrize("family", ["qwen3_5_moe_text", "qwen3_next", "kimi_k2"])
def test_mtp_draft_logits(make_llm, made, copied, monkeypatch, family):
    folder, drafts = copied(family), mtp.watch_drafts(monkeypatch)
    if family == "kimi_k2":
        reference = deepseek.draft_reference(eagle.edit_config(folder, model_type="deepseek_v3"))
        deepseek.as_kimi(folder)
    else:
        (head := mtp.MtpHead(folder)).save_in(folder)
        reference = head.of_text(made(family)[1])
    llm = make_llm(folder, speculative_config=mtp.drafting(2), max_num_batched_tokens=12, max_num_seqs=2, **EAGER)
    llm.generate(PROMPTS[0], eagle.hot(8))
    assert eagle.worst_error(drafts, reference) < eagle.TOLERANCE


def test_kimi_k25_as_it_is_published(make_llm, made, copied):
    folder = copied("kimi_k25")
    config, path = json.loads((folder / "config.json").read_text()), folder / "model.safetensors"
    eagle.edit_config(
        folder,
        architectures=["KimiK25ForConditionalGeneration"],
        auto_map={"AutoModelForCausalLM": "modeling.KimiK25ForConditionalGeneration"},
        text_config=config["text_config"] | {"model_type": "kimi_k2"},
    )
    tensors = {name.replace("model.blocks.", "model.layers."): each.clone() for name, each in load_file(path).items()}
    assert "language_model.model.layers.1.mlp.experts.0.up_proj.weight" in tensors
    save_file(tensors, path)
    assert_exact(made("kimi_k25")[1], make_llm(folder, **EAGER).generate(PROMPTS[2], greedy(3, logprobs=3)))


@pytest.mark.parametrize(
    ("family", "format"),
    [("qwen3_5_moe_text", "modelopt-nvfp4"), ("qwen3_next", "fp8-block"), ("mixtral", "ct-w4a16")],
)
def test_quantized_with_a_tensor_for_each_expert(make_llm, tmp_path, family, format):
    def chosen(name):
        return ("_proj" in name or ".experts." in name) and not name.endswith(("_a.weight", "_b.weight", "_ba.weight"))

    source = hybrids.make_hybrid(tmp_path / "source", family, **GROUPS, initializer_range=0.1)
    small, plain = quantized.quantize(source, tmp_path, format, chosen)
    assert surveyed(small).reads().weights < 0.8 * surveyed(plain).reads().weights
    assert_exact(models.oracle(plain), make_llm(small, **EAGER).generate(PROMPTS[2], greedy(3, logprobs=3)))


def test_reads_are_the_weights_that_one_token_uses(made):
    folder, oracle = made("qwen3_5_moe_text")
    shares = {"embed_tokens": 0, ".experts.": 2 / 4}
    used = sum(
        each.numel() * next((share for part, share in shares.items() if part in name), 1)
        for name, each in oracle.named_parameters()
        if each.ndim > 1 and "conv1d" not in name
    )
    assert surveyed(folder).reads().weights == surveyed(folder, dummy=True).reads().weights == 2 * used


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("qwen3_5_moe_text", {"num_experts_per_tok": 5}, "num_experts_per_tok"),
        ("qwen3_5_moe_text", {"shared_expert_intermediate_size": 0}, "shared_expert_intermediate_size"),
        ("qwen3_5_moe_text", {"moe_intermediate_size": -1}, "experts' intermediate size"),
        ("qwen3_next", {"decoder_sparse_step": 0}, "decoder_sparse_step"),
        ("qwen3_next", {"linear_num_key_heads": 3}, "must divide linear_num_value_heads"),
        ("mixtral", {"num_local_experts": 0}, "number of experts"),
        ("mixtral", {"hidden_act": "gleu"}, "gleu"),
        ("kimi_k2", {"scoring_func": "softmax"}, "only 'sigmoid' is supported"),
        ("kimi_k25", {"text_config": 3}, "text_config"),
        ("kimi_k25", {"text_config": {"model_type": "llama"}}, "text_config.model_type"),
    ],
)
def test_a_bad_config(copied, family, changes, message):
    with pytest.raises(SpecdecError, match=message) as caught:
        surveyed(eagle.edit_config(copied(family), **changes))
    assert "\n" not in str(caught.value)


def test_a_missing_expert_is_named(copied):
    folder = eagle.edit_tensors(copied("mixtral"), {"model.layers.1.block_sparse_moe.experts.3.w2.weight": None})
    with pytest.raises(SpecdecError, match=r"missing the tensor model\.layers\.1\..*experts\.3"):
        surveyed(folder)
