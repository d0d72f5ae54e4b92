"""Each format, against the values that its writer meant."""

import json
import shutil
from functools import partial

import pytest
import torch
from safetensors.torch import load_file, save_file

from specdec.models.checkpoint.codes import Scheme
from specdec.models.checkpoint.files import Checkpoint
from specdec.models.checkpoint.formats import read_format
from tests.support import hub, quantized
from tests.support.eagle import edit_config, edit_tensors
from tests.support.engine import greedy
from tests.support.hybrids import assert_exact
from tests.support.models import oracle, random_prompts
from tests.support.quantized import FORMATS, GROUP, Writer, assert_holds, read

ATTENTION, DOWN = "model.layers.0.self_attn", "model.layers.0.mlp.down_proj"
FP8, W8A8 = Scheme("e4m3", activations=True), Scheme("int8", activations=True)
INT4, ZEROS = Scheme("int4", GROUP), Scheme("int4", GROUP, offsets=True)
EXPECTED = {
    "fp8-tensor": ("fp8", FP8),
    "fp8-channel": ("fp8", FP8),
    "fp8-block": ("fp8", Scheme("e4m3", GROUP, activations=True)),
    "ct-fp8": ("compressed-tensors", FP8),
    "ct-fp8-block": ("compressed-tensors", Scheme("e4m3", GROUP, activations=True)),
    "ct-w8a8": ("compressed-tensors", W8A8),
    "ct-w8a16": ("compressed-tensors", Scheme("int8")),
    "ct-w4a16": ("compressed-tensors", INT4),
    "ct-w4a16-zeros": ("compressed-tensors", ZEROS),
    "ct-nvfp4": ("compressed-tensors", Scheme("e2m1", 16)),
    "ct-mxfp4": ("compressed-tensors", Scheme("e2m1", 32)),
    "awq": ("awq_marlin", ZEROS),
    "gptq": ("gptq_marlin", INT4),
    "gptq-zeros": ("gptq", ZEROS),
    "gptq-v2": ("gptq", ZEROS),
    "gptq-8bit": ("gptq", Scheme("int8", offsets=True)),
    "modelopt-fp8": ("modelopt", FP8),
    "modelopt-nvfp4": ("modelopt_fp4", Scheme("e2m1", 16)),
    "modelslim-static": ("ascend", W8A8),
    "modelslim-static-float16": ("ascend", W8A8),
    "modelslim-dynamic": ("ascend", W8A8),
    "modelslim-w8a16": ("ascend", Scheme("int8", offsets=True)),
}


@pytest.mark.parametrize("format", FORMATS)
def test_weights_are_those_that_the_writer_meant(written, format):
    (small, plain), (name, scheme) = written(format), EXPECTED[format]
    assert list(assert_holds(small, plain).values()) == [scheme] * 7
    reader = read(small)
    assert name in reader.names and "quantization_config" not in reader.config
    assert reader.dummy_scheme(DOWN).kind == scheme.kind and reader.dummy_scheme("lm_head") is None
    assert format == "modelslim-w8a16" or reader.dummy_scheme(DOWN) == scheme  # only its tensors show its offsets


@pytest.mark.parametrize(
    "format", [each if each == "modelslim-static" else pytest.param(each, marks=pytest.mark.slow) for each in FORMATS]
)
def test_logits_are_those_of_transformers_on_the_same_values(make_llm, written, format):
    small, plain = written(format)
    llm = make_llm(small, sanitize=False, graph_config={"mode": "none"})
    assert_exact(oracle(plain), llm.generate(random_prompts([9]), greedy(3, logprobs=5)))


@pytest.mark.parametrize(
    ("format", "stated", "dtype"),
    [
        ("awq", "float32", "float16"),
        ("gptq", None, "float16"),
        ("gptq", "bfloat16", "bfloat16"),
        ("ct-w8a8", "float16", "float16"),
        ("modelopt-fp8", "float8_e4m3fn", "bfloat16"),
        ("fp8-block", "float16", "bfloat16"),
    ],
)
def test_the_dtype_has_16_bits(copy_of, format, stated, dtype):
    assert read(edit_config(copy_of(format), dtype=None, torch_dtype=stated)).config["dtype"] == dtype


@pytest.mark.parametrize(
    ("format", "file", "settings"),
    [
        ("gptq", "quantize_config.json", {"bits": 4, "group_size": GROUP, "desc_act": False}),
        ("awq", "quant_config.json", {"w_bit": 4, "q_group_size": GROUP, "zero_point": True, "version": "GEMM"}),
        ("modelopt-nvfp4", "hf_quant_config.json", {"quantization": {"quant_algo": "NVFP4", "group_size": 16}}),
    ],
)
def test_settings_may_be_in_a_file_of_their_own(written, copy_of, format, file, settings):
    folder = edit_config(copy_of(format), quantization_config=None)
    (folder / file).write_text(json.dumps(settings))
    assert_holds(folder, written(format)[1])


def test_settings_may_be_in_the_text_config(written, copy_of):
    folder = copy_of("awq")
    edit_config(folder, quantization_config=None, text_config={"quantization_config": FORMATS["awq"].config})
    assert_holds(folder, written("awq")[1])
    assert read(folder).config["text_config"] == {"dtype": "float16"}


@pytest.mark.parametrize(("format", "packing"), [("awq", "auto_round:auto_awq"), ("gptq-v2", "auto_round")])
def test_auto_round_names_its_packing(written, copy_of, format, packing):
    config = {"quant_method": "auto-round", "bits": 4, "group_size": GROUP, "sym": False, "packing_format": packing}
    assert_holds(edit_config(copy_of(format), quantization_config=config), written(format)[1])


@pytest.mark.parametrize("format", ["awq", "gptq-8bit", "ct-w4a16-zeros"])
def test_a_matrix_is_unpacked_in_runs_of_rows(written, monkeypatch, format):
    monkeypatch.setattr("specdec.models.checkpoint.formats.unpacking._BYTES_AT_ONCE", 17 * 128)
    assert_holds(*written(format))


@pytest.mark.parametrize("index", [(slice(2, 5),), (slice(3, 9), slice(40, 100))])
def test_a_part_is_expanded_alone(written, index):
    weight = read(written("awq")[0]).tensors()[f"{DOWN}.weight"]
    assert torch.equal(weight.part(index), weight.read()[index])


def test_autogptq_names_its_own_file(written, copy_of):
    folder = copy_of("gptq")
    (folder / "model.safetensors").rename(folder / f"gptq_model-4bit-{GROUP}g.safetensors")
    assert_holds(folder, written("gptq")[1])


@pytest.mark.parametrize("stem", ["quant_model_weight_w8a8", "quant_model_weights-00001-of-00001"])
def test_modelslim_comes_from_the_hub_under_its_own_names(written, copy_of, tmp_path, monkeypatch, stem):
    folder = copy_of("modelslim-static")
    path = (folder / "quant_model_weights.safetensors").rename(folder / f"{stem}.safetensors")
    if "-of-" in stem:
        index = {"weight_map": dict.fromkeys(load_file(path), path.name)}
        (folder / "quant_model_weights.safetensors.index.json").write_text(json.dumps(index))
    edit_config(folder, quantization_config=FORMATS["fp8-block"].config)  # left by the model that it was made from
    with hub.serving(tmp_path, monkeypatch) as served:
        served.push("some/model", folder, "main")
        assert_holds("some/model", written("modelslim-static")[1])


def _mixed(source, folder, usual, down, config):
    """`down` writes the one matrix that has more inputs than the rest."""
    write = lambda matrix: (down if matrix.shape[1] == 128 else usual)(matrix)  # noqa: E731
    small, plain = quantized.quantize(source, folder, Writer(write, config), lambda x: "_proj" in x and "o_p" not in x)
    schemes, reader = assert_holds(small, plain), read(small)
    for module in (DOWN, f"{ATTENTION}.q_proj", f"{ATTENTION}.o_proj"):
        assert reader.dummy_scheme(module) == schemes.get(f"{module}.weight")
    return schemes[f"{DOWN}.weight"]


@pytest.mark.parametrize(
    "overrides",
    [
        {
            "dynamic": {
                r"+:.*\.(down|other)_proj": {"bits": 8, "group_size": 64},
                r"-:model\.layers\.\d+\..*o_proj$": {},
            }
        },
        {
            "quant_method": "auto-round",
            "extra_config": {DOWN: {"bits": 8, "group_size": 64}, f"{ATTENTION}.o_proj": {"bits": 16}},
        },
    ],
)
def test_gptq_modules_may_differ(source, tmp_path, overrides):
    down, config = partial(quantized.gptq, bits=8, group=64), FORMATS["gptq"].config | overrides
    assert _mixed(source, tmp_path, quantized.gptq, down, config) == Scheme("int8", 64)


@pytest.mark.parametrize("other", ["ct-fp8", "ct-w8a16", "ct-nvfp4"])
def test_compressed_tensors_groups_may_differ(source, tmp_path, other):
    usual, down = FORMATS["ct-w4a16"], FORMATS[other]
    groups = {
        "usual": usual.config["config_groups"]["group_0"] | {"format": usual.config["format"]},
        "down": down.config["config_groups"]["group_0"] | {"targets": ["re:.*down_proj$"]},
    }
    config = usual.config | {"format": "mixed-precision", "config_groups": groups, "ignore": ["re:.*[o]_proj"]}
    assert _mixed(source, tmp_path, usual.write, down.write, config) == EXPECTED[other][1]


def test_modelopt_layers_may_differ(source, tmp_path):
    layers = {DOWN: {"quant_algo": "NVFP4", "group_size": 16}, f"{ATTENTION}.q_proj": {"quant_algo": "FP8"}}
    config = {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers, "ignore": ["lm_head*"]}
    assert _mixed(source, tmp_path, quantized.fp8, FORMATS["modelopt-nvfp4"].write, config) == Scheme("e2m1", 16)


@pytest.mark.parametrize("format", ["gptq", "ct-w4a16"])
def test_stored_zeros_count_though_the_config_says_symmetric(written, copy_of, format):
    folder = edit_config(copy_of(f"{format}-zeros"), quantization_config=FORMATS[format].config)
    assert set(assert_holds(folder, written(f"{format}-zeros")[1]).values()) == {ZEROS}


@pytest.mark.parametrize(
    ("write", "config"),
    [
        (partial(quantized.gptq, group=48, symmetric=False), FORMATS["gptq"].config | {"group_size": 48}),
        (partial(quantized.awq, group=48), FORMATS["awq"].config | {"group_size": 48}),
        (partial(quantized.packed, group=48), quantized.compressed("pack-quantized", num_bits=4, group_size=48)),
    ],
)
def test_the_last_group_may_be_short(source, tmp_path, write, config):
    schemes = assert_holds(*quantized.quantize(source, tmp_path, Writer(write, config)))
    assert {scheme.group for scheme in schemes.values()} == {48}


@pytest.mark.parametrize("format", ["fp8-tensor", "fp8-channel", "fp8-block", "ct-w8a8", "modelopt-nvfp4"])
def test_experts_may_be_stacked(copy_of, format):
    experts = torch.randn(3, 40, 64, generator=torch.Generator().manual_seed(0))
    parts, meant = zip(*map(FORMATS[format].write, experts), strict=True)
    name, folder = "model.layers.0.mlp.experts.gate_up_proj", copy_of(format)
    ends = {end: end.removeprefix("weight") if end.startswith("weight") else f"_{end}" for end in parts[0]}
    stacks = {name + ends[end]: torch.stack([each[end] for each in parts]) for end in ends}
    save_file(stacks, folder / "model.safetensors")
    assert name in assert_holds(folder, {name: torch.stack(meant)})


@pytest.mark.parametrize(
    ("format", "stored", "scales"),
    [
        ("ct-fp8", {"k_scale": 2, "v_scale": 3, "q_scale": 4, "k_zero_point": 0}, [2, 3]),
        ("modelopt-fp8", {"k_proj.k_scale": 2, "v_proj.v_scale": 3, "k_proj.k_bias": 1}, [2, 3]),
        ("fp8-tensor", {"kv_scale": 2, "prob_output_scale": 1, "q_proj.activation_scale": 1}, [2, 2]),
        ("fp8-tensor", {"k_proj.output_scale": 2, "v_proj.output_scale": 3, "q_proj.output_scale": 4}, [2, 3]),
    ],
)
def test_a_cache_keeps_its_scales_and_others_are_left_out(written, copy_of, format, stored, scales):
    def tensors(values):
        return {f"{ATTENTION}.{name}": torch.tensor([float(value)]) for name, value in values}

    plain = load_file(written(format)[1] / "model.safetensors")
    folder = edit_tensors(copy_of(format), tensors(stored.items()))
    assert_holds(folder, plain | tensors(zip(("k_scale", "v_scale"), scales, strict=True)))


def test_scales_of_an_integer_cache_are_left_out(written, copy_of):
    config = FORMATS["ct-fp8"].config | {"kv_cache_scheme": {"type": "int", "num_bits": 8}}
    folder = edit_tensors(copy_of("ct-fp8"), {f"{ATTENTION}.k_scale": torch.ones(1)})
    assert_holds(edit_config(folder, quantization_config=config), written("ct-fp8")[1])


def test_older_modelslim_files_repeat_their_norms_and_may_scale_an_integer_cache(written, copy_of):
    path, norm = copy_of("modelslim-static") / "quant_model_weights.safetensors", "model.layers.0.input_layernorm"
    stored = {name: tensor.clone() for name, tensor in load_file(path).items()}
    ends = ("k_proj.kv_cache_scale", "v_proj.kv_cache_offset", "fa_q.scale", "q_proj.weight_scale")
    stored |= {f"{ATTENTION}.{end}": torch.ones(64, 1) for end in ends}
    save_file(stored | {f"{norm}.module.weight": stored[f"{norm}.weight"].clone()}, path)
    assert_holds(path.parent, written("modelslim-static")[1])


def test_a_weight_that_is_not_wanted_needs_no_scales(copy_of):
    folder = edit_tensors(copy_of("fp8-block"), {f"{DOWN}.weight_scale_inv": None})
    tensors = read_format(Checkpoint(str(folder), wanted=lambda name: name.startswith(ATTENTION))).tensors()
    assert tensors[f"{ATTENTION}.q_proj.weight"].codes


def test_a_tensor_need_not_be_aligned_in_its_file(copy_of):
    path = copy_of("fp8-tensor") / "model.safetensors"
    header = json.dumps({"x": {"dtype": "F32", "shape": [2], "data_offsets": [0, 8]}}).encode().ljust(81)
    path.write_bytes(len(header).to_bytes(8, "little") + header + torch.tensor([1.5, -2]).numpy().tobytes())
    assert read(path.parent).tensors()["x"].read().tolist() == [1.5, -2]


def test_an_old_compression_config_counts_only_if_it_quantizes(written, copy_of, tmp_path):
    (_, plain), old = written("ct-w8a8"), FORMATS["ct-w8a8"].config | {"quant_method": "sparseml"}
    assert_holds(edit_config(copy_of("ct-w8a8"), quantization_config=None, compression_config=old), plain)
    pruning = {"sparsity_config": {"format": "dense", "sparsity_structure": "2:4"}}
    assert not read(edit_config(shutil.copytree(plain, tmp_path / "pruned"), compression_config=pruning)).names


def test_a_side_file_left_beside_plain_weights_is_ignored(written, tmp_path):
    folder = shutil.copytree(written("gptq")[1], tmp_path / "merged")
    (folder / "quantize_config.json").write_text(json.dumps({"bits": 3, "group_size": 128}))
    assert not read(folder).names
