"""Block-FP8 checkpoints, against the same values stored as plain floats."""

import shutil
from itertools import product

import pytest
import torch
from safetensors.torch import load_file

import hal
from specdec import SpecdecError
from specdec.models import weights
from specdec.models.checkpoint.files import Checkpoint
from specdec.models.sharding import Group
from specdec.models.source import ModelSource
from tests.support import eagle
from tests.support.deepseek import draft_reference, make_deepseek
from tests.support.engine import greedy
from tests.support.hybrids import assert_exact
from tests.support.models import oracle, random_prompts
from tests.support.mtp import drafting, watch_drafts

ROWS, COLUMNS = 7, 9  # they divide no side of most matrices, so the edge blocks are ragged
FP8 = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [ROWS, COLUMNS]}
MATRIX = "model.layers.0.self_attn.kv_b_proj.weight"


def quantized(matrix):
    """Its FP8 values, their scales, and what the two stand for."""
    scales = torch.empty(-(-len(matrix) // ROWS), -(-matrix.shape[1] // COLUMNS))
    small, meant = torch.empty_like(matrix, dtype=torch.float8_e4m3fn), torch.empty_like(matrix)
    for row, column in product(*map(range, scales.shape)):
        block = slice(row * ROWS, (row + 1) * ROWS), slice(column * COLUMNS, (column + 1) * COLUMNS)
        scale = scales[row, column] = matrix[block].abs().max() / 448
        small[block] = (matrix[block] / scale).to(small.dtype)
        meant[block] = small[block].float() * scale
    return small, scales, meant


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """An FP8 checkpoint, and its plain twin. As in published ones, the router and the tables are not quantized."""
    plain = make_deepseek(tmp_path_factory.mktemp("plain"))
    small, stored, meant = shutil.copytree(plain, tmp_path_factory.mktemp("fp8") / "model"), {}, {}
    for name, tensor in load_file(plain / "model.safetensors").items():
        if "_proj" in name:
            stored[name], stored[f"{name}_scale_inv"], meant[name] = quantized(tensor)
    eagle.edit_config(small, quantization_config=FP8)
    return eagle.edit_tensors(small, stored), eagle.edit_tensors(plain, meant)


def test_target_and_drafts_equal_those_of_the_expanded_weights(make_llm, folders, monkeypatch):
    (small, plain), seen = folders, watch_drafts(monkeypatch)
    llm = make_llm(small, sanitize=False, speculative_config=drafting(2))
    assert_exact(oracle(plain), llm.generate(random_prompts([9]), greedy(4, logprobs=5)))
    assert eagle.worst_error(seen, draft_reference(plain)) < 5e-4


def test_bfloat16_is_the_default(folders):
    assert ModelSource(Checkpoint(str(folders[0]))).arch.dtype == torch.bfloat16


@pytest.mark.parametrize("rank", range(3))
def test_a_rank_expands_only_its_share_though_that_cuts_blocks(folders, monkeypatch, rank):
    group, expand, sizes = Group(rank, 3), hal.Quantization.expand, []
    context = weights.BuildContext(hal.Ops(), torch.device("cpu"), torch.bfloat16, 0, lambda _: None, group)
    monkeypatch.setattr(hal.Quantization, "expand", lambda self, x: sizes.append(x.numel()) or expand(self, x))
    small, plain = (ModelSource(Checkpoint(str(folder))).weights(context) for folder in folders)
    for shape in ((group.channels(88), 24), (88, group.channels(24)), (group.channels(44) + group.channels(44), 24)):
        sizes.clear()
        share = small.take(MATRIX, *shape)
        assert share.numel() <= sum(sizes) <= 2 * share.numel() < 88 * 24 * 0.7  # from the start of its first block
        assert torch.equal(share, plain.take(MATRIX, *shape))


@pytest.mark.parametrize(
    ("config", "tensors", "complaint"),
    [
        (FP8, {f"{MATRIX}_scale_inv": None}, f"missing the tensor {MATRIX}_scale_inv"),
        (FP8, {f"{MATRIX}_scale_inv": torch.ones(12, 3)}, r"shape \(12, 3\), but .* shape \(13, 3\)"),
        (FP8, {f"{MATRIX}_scale_inv": torch.ones(13, 3, dtype=torch.uint8)}, "is U8 .* call for floats"),
        (FP8, {MATRIX: torch.ones(88, 24)}, f"does not call for: {MATRIX}_scale_inv"),
        (FP8 | {"weight_block_size": None}, {}, r"_scale_inv .* shape \(1, 1\) or"),
        (FP8 | {"weight_block_size": [0, 128]}, {}, "weight_block_size must be"),
        (None, {}, "F8_E4M3: quantized weights are not supported"),
    ],
)
def test_a_broken_checkpoint_is_refused(make_llm, folders, tmp_path, config, tensors, complaint):
    folder = eagle.edit_tensors(shutil.copytree(folders[0], tmp_path / "model"), tensors)
    with pytest.raises(SpecdecError, match=complaint):
        make_llm(eagle.edit_config(folder, quantization_config=config))
