"""ModelSlim's smoothing, which leaves biases on RMS norms."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from specdec.errors import SpecdecError
from tests.support import models, quantized
from tests.support.eagle import edit_tensors
from tests.support.engine import greedy
from tests.support.hybrids import assert_exact

LAYER = "model.layers.0"
READERS = {
    "input_layernorm": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    "post_attention_layernorm": ("mlp.gate_proj", "mlp.up_proj"),
}


def smoothed(folder, family, format, readers=READERS):
    """The checkpoint, and transformers' model with the same values and biases."""
    source, biases = models.make_model(folder / "source", family, **quantized.SIZES, num_hidden_layers=1), {}
    saved = load_file(source / "model.safetensors")
    for norm in READERS:
        biases[f"{LAYER}.{norm}.bias"] = torch.randn(64)
        for module in readers.get(norm, ()):
            biases[f"{LAYER}.{module}.bias"] = torch.randn(len(saved[f"{LAYER}.{module}.weight"]))
    small, plain = quantized.quantize(edit_tensors(source, biases), folder, format)
    oracle, meant = models.oracle(plain), load_file(plain / "model.safetensors")
    for name in biases:
        module = oracle.get_submodule(name.removesuffix(".bias"))
        module.bias = torch.nn.Parameter(meant[name])
        if "layernorm" in name:
            module.register_forward_hook(lambda norm, inputs, output: output + norm.bias)
    return small, oracle


@pytest.mark.parametrize(("family", "format"), [("qwen3", "modelslim-static"), ("qwen2", "modelslim-dynamic")])
def test_a_norms_bias_is_folded_into_the_projections_that_read_it(make_llm, tmp_path, family, format):
    small, oracle = smoothed(tmp_path, family, format)
    llm, params = make_llm(small, sanitize=False, graph_config={"mode": "none"}), greedy(4, logprobs=2)
    assert_exact(oracle, llm.generate(models.random_prompts([7]), params))


def test_a_norms_bias_that_no_projection_takes_back_out_is_refused(make_llm, tmp_path):
    small, _ = smoothed(tmp_path, "qwen3", "modelslim-dynamic", {"input_layernorm": READERS["input_layernorm"]})
    with pytest.raises(SpecdecError, match=f"does not call for: {LAYER}.post_attention_layernorm.bias"):
        make_llm(small)


def test_a_static_modules_bias_is_the_one_in_its_quant_bias(written, copy_of):
    path = copy_of("modelslim-static") / "quant_model_weights.safetensors"
    stored = {name: tensor.clone() for name, tensor in load_file(path).items()}
    save_file(stored | {f"{LAYER}.self_attn.q_proj.bias": torch.ones(64)}, path)
    quantized.assert_holds(path.parent, written("modelslim-static")[1])


def with_both_norms(source, folder, floats):
    """As older versions write it. The smoothed gain is twice the original, and `floats` are not quantized."""
    small, _ = quantized.quantize(
        source, folder, "modelslim-static", lambda name: "_proj" in name and name.split(".")[-2] not in floats
    )
    path, norm = small / "quant_model_weights.safetensors", f"{LAYER}.input_layernorm"
    stored = {name: tensor.clone() for name, tensor in load_file(path).items()}
    smoothed = {f"{norm}.module.weight": 2 * stored[f"{norm}.weight"], f"{norm}.module.bias": torch.zeros(64)}
    save_file(stored | smoothed, path)
    return quantized.read(small), stored[f"{norm}.weight"]


@pytest.mark.parametrize(("floats", "factor"), [((), 2), (("q_proj", "k_proj", "v_proj"), 1)])
def test_quantized_projections_read_the_smoothed_norm_and_float_ones_the_original(source, tmp_path, floats, factor):
    reader, original = with_both_norms(source, tmp_path, floats)
    assert torch.equal(reader.tensors()[f"{LAYER}.input_layernorm.weight"].read(), factor * original)


def test_projections_that_need_different_norms_are_refused(source, tmp_path):
    with pytest.raises(SpecdecError, match="input_layernorm' both smoothed and not"):
        with_both_norms(source, tmp_path, ["v_proj"])[0].tensors()
