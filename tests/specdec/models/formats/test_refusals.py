"""Whatever is wrong with a quantized checkpoint is refused by name, from its configs and headers."""

import copy
import json
from contextlib import suppress

import pytest
import torch

from specdec import SpecdecError
from specdec.models.checkpoint import tensors
from tests.support.eagle import edit_config, edit_tensors
from tests.support.quantized import FORMATS, GROUP, compressed, read

DOWN = "model.layers.0.mlp.down_proj"  # 64 outputs of 128 inputs
SCATTERED = torch.arange(128, dtype=torch.int32) % 4
WRONG_VALUES = (None, True, 0, -7, 2**70, 4.0, float("nan"), "", "4", "re:(", [], [[]], [None, 1], {}, {"a": {"b": []}})


@pytest.fixture(autouse=True)
def no_codes_are_read(monkeypatch):
    read = tensors._read

    def guarded(path, place, index=None):
        assert index or not place.name.endswith(("weight", "weight_packed"))
        return read(path, place, index)

    monkeypatch.setattr(tensors, "_read", guarded)


def ints(*shape, dtype=torch.int32):
    return torch.zeros(shape, dtype=dtype)


@pytest.mark.parametrize(
    ("format", "change", "complaint"),
    [
        ("awq", {"quant_method": "bitsandbytes"}, r"unsupported quantization \('bitsandbytes'\). Supported: fp8"),
        ("awq", {"version": "gemv"}, "version must be gemm, not 'gemv'"),
        ("awq", {"bits": 8}, "bits must be 4, not 8"),
        ("gptq", {"bits": 3}, r"\(gptq\): bits must be 4 or 8, not 3"),
        ("gptq", {"dynamic": {".*down_proj": {"bits": 2}}}, "bits must be 4 or 8, not 2"),
        ("gptq", {"checkpoint_format": "bitblas"}, "checkpoint_format must be .*'bitblas'"),
        ("gptq", {"is_marlin_format": True}, "'marlin'"),
        ("gptq", {"group_size": 0}, "group_size must be"),
        ("gptq", {"group_size": 16}, r"scales .* shape \(4, 64\), but .* \(8, 64\)"),
        ("gptq", {"dynamic": {"x": {"group_size": GROUP + 1}}}, "fits several of the config's group sizes"),
        ("gptq", {"dynamic": {f"x{n}": {"group_size": n} for n in range(1, 99)}}, "98 different schemes"),
        ("gptq", {"quant_method": "auto-round", "data_type": "mx_fp"}, "data_type must be"),
        ("gptq", {"quant_method": "auto-round", "packing_format": "auto_round:fp8"}, "packing_format must be"),
        ("fp8-block", {"fmt": "e5m2"}, "fmt must be"),
        ("fp8-block", {"weight_block_size": [128]}, "weight_block_size must be two sizes"),
        ("ct-fp8", {"transform_config": {"config_groups": {"u": {}}}}, "transform_config"),
        ("ct-fp8", {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse storage .'sparse-24-bitmask'"),
        ("ct-fp8", {"format": "dense"}, "format must be .*, not 'dense'"),
        ("ct-fp8", compressed("float-quantized", type="float", symmetric=False), "must be symmetric"),
        ("ct-fp8", FORMATS["ct-w8a8"].config, "is F8_E4M3, which none of the config_groups calls for"),
        ("ct-w4a16", compressed("pack-quantized", num_bits=3), "num_bits must be 4 or 8, not 3"),
        ("ct-w4a16", compressed("pack-quantized", num_bits=8), r"weight_shape .* do not pack into \(64, 16\)"),
        ("ct-w4a16", compressed("pack-quantized", strategy="token"), "strategy must be"),
        ("ct-w4a16", compressed("pack-quantized", num_bits=4, group_size=GROUP, actorder="group"), "missing .*g_idx"),
        ("modelopt-fp8", {"quant_algo": "W4A8_AWQ"}, "quant_algo must be .*, not 'W4A8_AWQ'"),
        ("modelopt-fp8", {"quant_algo": "NVFP4"}, "is F8_E4M3, which the config's quant_algo does not call for"),
    ],
)
def test_configs(copy_of, format, change, complaint):
    with pytest.raises(SpecdecError, match=complaint):
        read(edit_config(copy_of(format), quantization_config=FORMATS[format].config | change)).tensors()


@pytest.mark.parametrize("format", FORMATS)
def test_each_part_must_be_there_and_of_its_shape_and_type(copy_of, format):
    folder = _with_usual_name(copy_of(format))
    parts, _ = FORMATS[format].write(torch.ones(64, 128))
    codes = {"weight", "qweight", "weight_packed"}
    unused = {"input_global_scale"} if format.startswith("modelslim") else {"input_scale", "input_global_scale"}
    optional = {"g_idx", "weight_offset", *["weight_zero_point"] * (format == "ct-w8a8")}
    for end in parts.keys() - codes - unused:
        name, right = f"{DOWN}.{end}", parts[end]
        for wrong in (
            torch.ones(5, 3).to(right.dtype),
            right.to(torch.int16).contiguous(),
            *[None] * (end not in optional),
        ):
            with pytest.raises(SpecdecError, match="missing the tensor " * (wrong is None) + name):
                read(edit_tensors(folder, {name: wrong})).tensors()
        assert read(edit_tensors(folder, {name: right.contiguous()})).tensors()[f"{DOWN}.weight"].codes


def _with_usual_name(folder):
    next(folder.glob("*.safetensors")).rename(folder / "model.safetensors")
    return folder


@pytest.mark.parametrize(
    ("format", "end", "tensor", "complaint"),
    [
        ("gptq", "g_idx", SCATTERED, "g_idx .* Act-order"),
        ("ct-w4a16", "weight_g_idx", SCATTERED, "g_idx .* Act-order"),
        ("gptq", "qweight", ints(16, 64, dtype=torch.int16), "qweight .* is I16 .* call for I32"),
        ("gptq", "qweight", ints(0, 64), "qweight .* in a matrix"),
        ("awq", "qweight", ints(2, 128, 8), "must be one matrix"),
        ("awq", "weight", torch.ones(64, 128), "only weight"),
        ("ct-w4a16", "weight", torch.ones(64, 128), "only weight"),
        ("ct-w4a16", "weight_shape", torch.tensor([64, -128]), "do not pack"),
        ("fp8-tensor", "weight", ints(64, 128, dtype=torch.float8_e5m2), "is F8_E5M2 .* call for F8_E4M3"),
        ("modelslim-dynamic", "weight", torch.ones(64, 128), "is F32 .* call for I8"),
    ],
)
def test_tensors(copy_of, format, end, tensor, complaint):
    with pytest.raises(SpecdecError, match=complaint):
        read(edit_tensors(_with_usual_name(copy_of(format)), {f"{DOWN}.{end}": tensor})).tensors()


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({f"{DOWN}.weight": "W4A8_DYNAMIC"}, f"the scheme of '{DOWN}.weight' must be .*, not 'W4A8_DYNAMIC'"),
        ({f"{DOWN}.weight": "FLOAT"}, "is I8, but quant_model_description.json gives it no such scheme"),
        ({"metadata": {"quarot": {"max_tp_size": 4}}}, "rotates activations"),
    ],
)
def test_modelslim_descriptions(copy_of, change, complaint):
    path = copy_of("modelslim-dynamic") / "quant_model_description.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(SpecdecError, match=complaint):
        read(path.parent).tensors()


def test_a_bias_inside_quant_bias_is_not_dropped(make_llm, copy_of):
    folder = edit_tensors(_with_usual_name(copy_of("modelslim-static")), {f"{DOWN}.quant_bias": ints(64) + 99_999})
    with pytest.raises(SpecdecError, match=f"does not call for: {DOWN}.bias"):
        make_llm(folder)


@pytest.mark.parametrize(
    ("format", "complaint"),
    [("gptq", "has no quantization_config"), ("ct-w4a16", "has no quantization_config"), ("ct-w8a8", "is I8")],
)
def test_codes_with_no_config(make_llm, copy_of, format, complaint):
    with pytest.raises(SpecdecError, match=complaint):
        make_llm(edit_config(copy_of(format), quantization_config=None))


def _changed(value, wrong):
    """Copies of `value` with `wrong` in each place."""
    yield wrong
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        for inner in _changed(value[key], wrong):
            changed = copy.copy(value)
            changed[key] = inner
            yield changed


_WORDS = ("lm_head", "version", "format", "data_type", "packing_format", "model_file_base_name", "is_marlin_format")
_GROUP = FORMATS["ct-fp8-block"].config["config_groups"]["group_0"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("format", "more"),
    [
        ("fp8-block", {"fmt": "e4m3", "ignored_layers": ["x"]}),
        ("gptq", dict.fromkeys(_WORDS) | {"dynamic": {"x": {"bits": 8, "group_size": 64, "sym": False}}}),
        ("gptq", {"quant_method": "auto-round", "packing_format": None, "extra_config": {"x": {"bits": 16}}}),
        ("awq", {"modules_to_not_convert": ["x"]}),
        ("ct-fp8-block", {"sparsity_config": {"format": "dense"}, "kv_cache_scheme": {"type": "float", "num_bits": 8}}),
        ("ct-fp8-block", {"config_groups": {"x": _GROUP | {"weights": _GROUP["weights"] | {"actorder": None}}}}),
        ("ct-w4a16-zeros", {}),
        ("modelopt-nvfp4", {"quantization": {"quant_algo": "NVFP4", "group_size": 16, "kv_cache_quant_algo": "FP8"}}),
        ("modelopt-fp8", {"quant_algo": "MIXED_PRECISION", "quantized_layers": {"x": {"quant_algo": "FP8"}}}),
        ("modelslim-dynamic", {f"{DOWN}.weight": "W8A16", "group_size": 0, "metadata": {"quarot": None}}),
    ],
)
def test_a_value_of_any_type_is_read_or_refused(copy_of, format, more):
    folder, refused = copy_of(format), 0
    (folder / "quant_model_description.json").unlink(missing_ok=True)
    for config in (each for wrong in WRONG_VALUES for each in _changed(FORMATS[format].config | more, wrong)):
        refused += 1
        with suppress(SpecdecError):
            reader = read(edit_config(folder, quantization_config=config))
            reader.dummy_scheme(DOWN), reader.config, reader.tensors()
            refused -= 1
    assert refused > len(WRONG_VALUES)
