"""The vision models with routed experts, against transformers' cache-free forward."""

import shutil

import pytest
import torch
from safetensors.torch import load_file

from specdec import SpecdecError
from tests.support import eagle, hybrids, mtp, quantized, vision
from tests.support.engine import greedy
from tests.support.threads import answer, engine_on, on_threads

pytestmark = pytest.mark.slow

EAGER = {"sanitize": False, "graph_config": {"mode": "none"}}
PROMPTS = [vision.prompt([1], 2, (3, 4), 2), vision.prompt([2], (1, 2), 1, seed=1), vision.prompt([3], 3)]


def stacks_of(folder):
    return {name: each for name, each in load_file(folder / "model.safetensors").items() if ".experts." in name}


@pytest.mark.parametrize("family", vision.MIXTURES)
def test_chunks_padded_batches_and_drafts_that_are_partly_right(make_llm, seeing, monkeypatch, family):
    folder, oracle = seeing(family)
    oracle.check(PROMPTS * 2, hybrids.plain_then_drafted(make_llm, monkeypatch, folder, PROMPTS))


def test_a_routed_mtp_head_reads_images(make_llm, seeing, monkeypatch, tmp_path):
    folder, oracle = seeing("qwen3_5_moe")
    head, drafts = mtp.MtpHead(folder), mtp.watch_drafts(monkeypatch)
    folder = head.save_in(shutil.copytree(folder, tmp_path / "model"))
    make_llm(folder, speculative_config=mtp.drafting(2), **EAGER).generate(PROMPTS[0], eagle.hot(6))
    assert eagle.worst_error(drafts, head.of_images(oracle, PROMPTS)) < eagle.TOLERANCE


def test_stacks_transposed_as_they_are_published(make_llm, tmp_path):
    """Each `gate_up_proj` is square, so that only its `down_proj` shows which way round it is."""
    folder = vision.make_vision(tmp_path, "qwen3_vl_moe", {"moe_intermediate_size": 16})
    oracle, stacks = vision.Oracle(folder), stacks_of(folder)
    assert {each.shape for each in stacks.values()} == {(4, 32, 32), (4, 32, 16)}
    _, logits = on_threads(1, lambda group: answer(engine_on(group, folder, language_model_only=True)))[0]
    eagle.edit_tensors(folder, {name: each.mT.contiguous() for name, each in stacks.items()})
    oracle.check(PROMPTS[:1], make_llm(folder, **EAGER).generate(PROMPTS[:1], greedy(3, logprobs=3)))
    for _, own in on_threads(2, lambda group: answer(engine_on(group, folder, language_model_only=True))):
        torch.testing.assert_close(own, logits)


def test_transposed_stacks_in_fp8_blocks(seeing, tmp_path):
    folder, changes, meant = shutil.copytree(seeing("qwen3_vl_moe")[0], tmp_path / "model"), {}, {}
    for name, stack in stacks_of(folder).items():
        parts, values = zip(*(quantized.fp8(each, 8, 8) for each in stack.mT.contiguous()), strict=True)
        changes[name] = torch.stack([each["weight"] for each in parts])
        changes[f"{name}_scale_inv"] = torch.stack([each["weight_scale"] for each in parts])
        meant[name] = torch.stack(values).mT
    expected = load_file(folder / "model.safetensors") | meant
    eagle.edit_config(folder, quantization_config={"quant_method": "fp8", "weight_block_size": [8, 8]})
    assert quantized.assert_holds(eagle.edit_tensors(folder, changes), expected).keys() == meant.keys()


def test_experts_as_modelopt_names_them(make_llm, seeing, tmp_path):
    source, oracle = seeing("qwen3_vl_moe")
    folder, apart = shutil.copytree(source, tmp_path / "model"), {}
    for name, stack in stacks_of(folder).items():
        stem, _, matrix = name.rpartition(".")
        parts = zip(("gate_proj", "up_proj"), stack.chunk(2, 1), strict=True) if "up" in matrix else [(matrix, stack)]
        apart |= {f"{stem}.{part}.{at}.weight": each.clone() for part, own in parts for at, each in enumerate(own)}
    eagle.edit_tensors(folder, dict.fromkeys(stacks_of(folder)) | apart)
    oracle.check(PROMPTS[:1], make_llm(folder, **EAGER).generate(PROMPTS[:1], greedy(3, logprobs=3)))


def test_modelopts_stacks_are_refused_by_name(make_llm, seeing, tmp_path):
    folder = shutil.copytree(seeing("qwen3_vl_moe")[0], tmp_path / "model")
    for name, stack in stacks_of(folder).items():
        eagle.edit_tensors(folder, {name: stack.to(torch.float8_e4m3fn), f"{name}_weight_scale": torch.tensor(1.0)})
    with pytest.raises(SpecdecError, match="ModelOpt's are read only if stored one by one"):
        make_llm(eagle.edit_config(folder, quantization_config={"quant_method": "modelopt", "quant_algo": "FP8"}))
