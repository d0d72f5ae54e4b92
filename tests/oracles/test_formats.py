"""Checkpoints that the formats' own libraries write: our weights equal theirs, and our logits transformers'."""

import copy
import importlib.util
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.support import models, quantized
from tests.support.eagle import edit_config
from tests.support.engine import greedy
from tests.support.hybrids import assert_exact

pytestmark = pytest.mark.skipif(
    not all(map(importlib.util.find_spec, ("compressed_tensors", "auto_round", "modelopt"))),
    reason="needs the pinned compressed-tensors, auto-round and nvidia-modelopt: run ci/oracles",
)

SIZES = {"hidden_size": 128, "intermediate_size": 256, "head_dim": 64, "initializer_range": 0.06}
FAMILIES = {"qwen2": {}, "qwen3_moe": {"moe_intermediate_size": 128, "num_experts": 3, "num_experts_per_tok": 3}}
DENSE, EXPERTS = FAMILIES


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    """Every token takes every expert, so that rounding cannot change its route."""
    return {
        family: models.add_tokenizer(models.make_model(tmp_path_factory.mktemp(family), family, **SIZES, **own))
        for family, own in FAMILIES.items()
    }


@pytest.fixture
def check(make_llm, sources, tmp_path):
    def check(family, folder, theirs, rtol=1e-6, engine=True):
        """`theirs` are the library's own dequantized tensors. `rtol` allows for the type in which it gives them."""
        schemes = quantized.assert_holds(folder, theirs, rtol)
        assert schemes.keys() >= {name for name in theirs if name.endswith("down_proj.weight")} != set()
        if not engine:
            return schemes
        if rtol > 1e-6:  # the same values, less that rounding
            theirs = {name: stored.read() for name, stored in quantized.read(folder).tensors().items()}
        plain = shutil.copytree(sources[family], tmp_path / "plain", dirs_exist_ok=True)
        save_file({name: x.float().contiguous() for name, x in theirs.items()}, plain / "model.safetensors")
        model, prompts = models.oracle(plain), models.random_prompts([5, 21])
        options = {"sanitize": False, "graph_config": {"mode": "none"}}
        assert_exact(model, make_llm(folder, **options).generate(prompts, greedy(4, logprobs=5)))
        for output in make_llm(folder, dtype="auto", **options).generate(prompts, greedy(4, logprobs=20)):
            assert _error(model, output) < 0.04
        return schemes

    return check


@torch.no_grad()
def _error(model, output):
    """The root mean square of the logprobs' errors, over the spread of the logits."""
    prompt, sample = output.prompt_token_ids, output.outputs[0]
    expected = model(torch.tensor([prompt + sample.token_ids])).logits[0, len(prompt) - 1 : -1].log_softmax(-1)
    pairs = zip(expected, sample.logprobs, strict=True)
    errors = torch.tensor([entry.logprob - row[token] for row, entries in pairs for token, entry in entries.items()])
    return errors.square().mean().sqrt() / expected.std()


def _modules(tensors):
    """A tree with a Linear for each projection, experts too, as llm-compressor makes of a model."""
    root = torch.nn.Module()
    for name, tensor in sorted(tensors.items(), reverse=True):  # a weight before its bias
        *path, leaf = name.split(".")
        module = root
        for part in path:
            if not hasattr(module, part):
                linear = part.endswith("_proj") or part == "lm_head"
                module.add_module(part, torch.nn.Linear(*tensor.T.shape, bias=False) if linear else torch.nn.Module())
            module = getattr(module, part)
        setattr(module, leaf, torch.nn.Parameter(tensor, requires_grad=False))
    return root


def _calibrate(module):
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    args, weight, factor = module.quantization_scheme.weights, module.weight, None
    rows, columns = (*module.weight_scale.shape, 1)[:2]
    blocks = weight.view(rows, len(weight) // rows, columns, -1)
    if hasattr(module, "weight_global_scale"):
        factor = module.weight_global_scale.data = generate_gparam(weight.min(), weight.max())
    scales, zeros = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), args, factor)
    module.weight_scale.data.copy_(scales.view_as(module.weight_scale))
    module.weight_zero_point.data.copy_(zeros.view_as(module.weight_zero_point))


ASYMMETRIC_8 = {"weights": {"num_bits": 8, "symmetric": False, "group_size": 32}}
MIXED = {"FP8_DYNAMIC": ["re:.*self_attn.*"], "W4A16": ["re:.*(gate|up)_proj"], "NVFP4": ["re:.*down_proj"]}
PRESETS = ("FP8", "FP8_DYNAMIC", "FP8_BLOCK", "W8A8", "W8A16", "W4A16", "W4A16_ASYM", "W4A8", "NVFP4", "MXFP4", "MXFP8")


@pytest.mark.parametrize(
    ("family", "groups"),
    [
        *(pytest.param(DENSE, {name: ["Linear"]}, id=name) for name in PRESETS),
        pytest.param(DENSE, {"own": ASYMMETRIC_8 | {"targets": ["Linear"]}}, id="W8A16 with zeros"),
        *(pytest.param(EXPERTS, {name: ["Linear"]}, id=f"{name}, experts") for name in ("W8A8", "W4A16_ASYM")),
        pytest.param(EXPERTS, MIXED, id="mixed, experts"),
    ],
)
def test_compressed_tensors(check, sources, tmp_path, family, groups):
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config

    folder = shutil.copytree(sources[family], tmp_path / "model")
    tensors = load_file(folder / "model.safetensors")
    model = _modules(tensors)
    apply_quantization_config(model, QuantizationConfig(config_groups=copy.deepcopy(groups), ignore=["lm_head"]))
    for module in model.modules():
        if hasattr(module, "quantization_scheme"):
            _calibrate(module)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    save_file(model.state_dict(), folder / "model.safetensors")
    compressor.update_config(folder)
    compressor.decompress_model(model)
    theirs = {name: model.state_dict()[name] for name in tensors}
    narrow = any(x.dtype == torch.bfloat16 for x in theirs.values())  # as it expands FP4
    schemes = check(family, folder, theirs, rtol=2**-7 if narrow else 1e-6)
    reader = quantized.read(folder)
    assert all(reader.dummy_scheme(name.removesuffix(".weight")) == scheme for name, scheme in schemes.items())


# The family, its exports, and the options. The pinned version fails to write auto_round:auto_awq.
ROUNDINGS = {
    "experts": (EXPERTS, ["auto_gptq", "auto_awq", "auto_round"], {"group_size": 32}),
    "zeros": (DENSE, ["auto_awq", "auto_gptq", "auto_round:gptqmodel"], {"sym": False}),
    "mixed": (DENSE, ["auto_gptq", "auto_round"], {"layer_config": {"down_proj": {"bits": 8, "group_size": -1}}}),
}


@pytest.fixture(scope="module")
def rounded(sources, tmp_path_factory):
    """auto-round patches transformers' classes for good, so it gets a process of its own."""
    folder = tmp_path_factory.mktemp("rounded")
    jobs = {name: (str(sources[family]), *rest) for name, (family, *rest) in ROUNDINGS.items()}
    subprocess.run([sys.executable, Path(__file__).with_name("rounding.py"), json.dumps(jobs)], cwd=folder, check=True)
    return folder


@pytest.mark.parametrize("name", ROUNDINGS)
def test_auto_round(check, rounded, name):
    family, formats, _ = ROUNDINGS[name]
    folders = sorted(path.parent for path in (rounded / name).rglob("config.json"))
    (fake,) = [each for each in folders if "fake" in str(each.relative_to(rounded))]
    assert len(folders) == len(formats) + 1
    for folder in folders:
        if folder != fake:  # scales and biases are stored in float16
            check(family, folder, load_file(fake / "model.safetensors"), rtol=2**-10)


@pytest.mark.parametrize(
    ("family", "recipe"),
    [
        (DENSE, "FP8_DEFAULT"),
        (DENSE, "FP8_PER_CHANNEL_PER_TOKEN"),
        (DENSE, "NVFP4_DEFAULT"),
        (EXPERTS, "NVFP4_DEFAULT"),
    ],
)
def test_modelopt(check, sources, tmp_path, family, recipe):
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.quantization.qtensor import FP8QTensor, NVFP4QTensor

    model, folder = models.oracle(sources[family], torch.bfloat16), tmp_path / "model"
    mtq.quantize(model, getattr(mtq, f"{recipe}_CFG"), lambda model: model(torch.arange(models.VOCABULARY)[None]))
    export_hf_checkpoint(model, export_dir=folder)
    stored, originals = load_file(folder / "model.safetensors"), load_file(sources[family] / "model.safetensors")

    def dequantized(name, shape):
        if (scale := stored.get(f"{name}_scale")) is None:
            return stored[name]
        if (factor := stored.get(f"{name}_scale_2")) is None:
            return FP8QTensor(shape, torch.float32, stored[name]).dequantize(scale=scale.view(-1, 1))
        fp4 = NVFP4QTensor(shape, torch.float32, stored[name])
        return fp4.dequantize(scale=scale, double_scale=factor, block_sizes={-1: 16})

    theirs = {name: dequantized(name, x.shape) for name, x in originals.items()}
    assert all((theirs[name] - x).norm() < 0.15 * x.norm() for name, x in originals.items())
    check(family, folder, theirs)
    check(family, edit_config(folder, quantization_config=None), theirs, engine=False)  # by hf_quant_config.json


@pytest.mark.parametrize(
    ("family", "options"),
    [
        (DENSE, {"weight_block_size": None}),
        (DENSE, {"weight_block_size": (64, 32), "scale_fmt": "ue8m0"}),
        (EXPERTS, {}),
    ],
    ids=["tensor", "powers of two", "blocks, experts"],
)
def test_transformers_fp8(check, sources, tmp_path, family, options):
    """Its quantizer wants a GPU, so the step that converts each tensor is called alone."""
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize
    from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

    config, folder = transformers.FineGrainedFP8Config(**options), shutil.copytree(sources[family], tmp_path / "model")
    quantizer, theirs = FineGrainedFP8HfQuantizer(config), load_file(folder / "model.safetensors")
    matrices = {name: x for name, x in theirs.items() if name.endswith("_proj.weight")}
    stored = theirs | Fp8Quantize(quantizer).convert(matrices)
    save_file(stored, edit_config(folder, quantization_config=config.to_dict()) / "model.safetensors")
    for name in matrices:
        theirs[name] = Fp8Dequantize(quantizer)._dequantize_one(
            stored[name], stored[f"{name}_scale_inv"], torch.float32
        )
    check(family, folder, theirs)
