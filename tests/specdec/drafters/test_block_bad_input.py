"""A block drafter that cannot work is refused by name, before any weight is read."""

import pytest
import torch

from specdec import SpecdecError
from specdec.worker import loading
from tests.support import block
from tests.support.block import Block
from tests.support.eagle import Head, edit_config, edit_tensors


@pytest.fixture
def refused(make_llm, tiny, monkeypatch):
    def refused(message, folder, **keys):
        with monkeypatch.context() as patch, pytest.raises(SpecdecError, match=message):
            patch.setattr(loading, "progress", lambda *_: pytest.fail("Weights began to load."))
            make_llm(tiny, speculative_config={"model": folder, **keys})

    return refused


@pytest.mark.parametrize(
    ("kind", "change", "message"),
    [
        ("dflash", {"hidden_size": 64}, "another hidden size: it needs hidden_size 64, and the target has 32"),
        ("dflash", {"target_hidden_size": 48}, "another hidden size: it needs hidden_size 48"),
        ("dflash", {"vocab_size": 130}, "another vocabulary: it needs vocab_size 130, and the target has 128"),
        ("dflash", {"num_target_layers": 36}, "another depth: it needs num_target_layers 36, and the target has 2"),
        ("dflash", {"target_layer_ids": [0, 2]}, "target_layer_ids .* layer 3, beyond the target's 2 layers"),
        ("dflash", {"target_layer_ids": [-2, 0]}, "target_layer_ids .* not -2"),
        ("dflash", {"target_layer_ids": "0,1"}, "target_layer_ids .* a list"),
        ("dflash", {"target_layer_ids": [0]}, r"fc.weight .* \(32, 64\), but its config calls for \(32, 32\)"),
        ("dflash", {"target_layer_ids": None}, "has no target_layer_ids. Set speculative_config.feature_layers"),
        ("dflash", {"mask_token_id": 128}, "mask_token_id .* is 128, outside the target's vocabulary of 128"),
        ("dflash", {"mask_token_id": -1}, "mask_token_id .* not -1"),
        ("dflash", {"mask_token_id": None}, "mask_token_id .* not None"),
        ("dflash", {"block_size": 1}, "block_size .* 2 to 128, not 1"),
        ("dflash", {"block_size": 10**6}, "block_size .* 2 to 128"),
        ("dflash", {"sample_from_anchor": "next"}, "sample_from_anchor .* true or false"),
        ("dflash", {"is_causal": 1}, "is_causal .* true or false"),
        ("dflash", {"output_multiplier": "2"}, "output_multiplier .* a number"),
        ("dflash", {"layer_types": ["full_attention"]}, "layer_types .* one for each of its 2 layers"),
        ("dflash", {"layer_types": ["linear_attention"] * 2}, "linear_attention"),
        ("dflash", {"use_swa": True}, "sliding_window .* not None"),
        ("dflash", {"num_hidden_layers": None}, "num_hidden_layers .* not None"),
        ("dflash", {"model_type": "gemma4_text"}, "gemma4_text"),
        ("dflash", {"projector_type": "domino"}, "projector_type 'domino', which is not supported"),
        ("dflash", {"is_neox_style": False}, "is_neox_style False"),
        ("dflash", {"no_rope_layers": [1, 0]}, "no_rope_layers"),
        ("dflash", {"attention_sink_bias": True}, "attention_sink_bias True"),
        ("dflash", {"architectures": ["Qwen3XPressModel"]}, "unknown dialect: architecture 'Qwen3XPressModel'"),
        ("dflash", {"architectures": ["DFlash2DraftModel"]}, "missing the tensor layers.0.attention_conv.base_kernel"),
        ("dflash2", {"architectures": ["DFlashDraftModel"]}, "does not call for: candidate_selector"),
        ("dflash2", {"conv_group_size": 5}, "conv_group_size .* a divisor of its hidden_size, 32"),
        ("dflash2", {"selector_top_k": 200}, "selector_top_k .* 1 to 128"),
        (
            "dflash2",
            {"selector_rank": 8},
            r"hidden_projection.weight .* \(12, 32\), but its config calls for \(8, 32\)",
        ),
        ("dspark", {"model_type": "deepseek_v4"}, "deepseek_v4"),
        ("dspark", {"kv_lora_rank": 512}, "kv_lora_rank 512"),
        ("dspark", {"markov_head_type": "lstm"}, "markov_head_type .*lstm"),
        ("dspark", {"markov_head_type": "gated"}, "missing the tensor markov_head.gate_proj.weight"),
        ("dspark", {"markov_head_type": "rnn", "sample_from_anchor": False}, "rnn without sample_from_anchor"),
        ("dspark", {"markov_rank": 0}, "confidence_head_with_markov, but its markov_rank is 0"),
        ("dspark", {"enable_confidence_head": False}, "does not call for: confidence_head.proj"),
    ],
    ids=str,
)
def test_configs(refused, tmp_path, kind, change, message):
    """A key is changed where the config has it."""
    drafter = Block(kind)
    nested = drafter.config("zlab")["dflash_config"]
    top = {key: value for key, value in change.items() if key not in nested}
    nested |= {key: value for key, value in change.items() if key in nested}
    refused(message, edit_config(drafter.save(tmp_path, "zlab"), dflash_config=nested, **top))


def test_speculators_configs(refused, tmp_path):
    verifier = {"verifier": {"name_or_path": "acme/big"}}
    refused("hidden size.* 'acme/big'", edit_config(block.save(tmp_path, hidden=24), speculators_config=verifier))
    refused("aux_hidden_state_layer_ids .* layer 2, beyond", block.save(tmp_path, taps=(0, 2)))
    refused("DFlash 2 needs the whole vocabulary", block.save(tmp_path, "dflash2", draft_vocabulary=100))
    refused("unknown dialect: .*'dspine'", edit_config(block.save(tmp_path), speculators_model_type="dspine"))


def test_a_mask_embedding_of_its_own(refused, tmp_path):
    torch.save(torch.zeros(32), block.save(tmp_path) / "mask_embedding.pt")
    refused("mask_embedding.pt", tmp_path)


@pytest.mark.parametrize(
    "drafter",
    [Block("dflash2", windows=(None,)), Block("dspark", windows=(None,), draft_vocabulary=100)],
    ids=["dflash2", "dspark"],
)
def test_each_missing_tensor_is_named(refused, tmp_path, drafter):
    for name in drafter.tensors.keys() - {"t2d"}:
        if drafter.kind == "dflash2" or not name.startswith("layers"):
            refused(f"missing the tensor {name}", edit_tensors(drafter.save(tmp_path), {name: None}))


def test_more_drafts_than_the_block_has(refused, tmp_path):
    refused("is 6, but .* at most 5 tokens with its block_size of 6", block.save(tmp_path), num_speculative_tokens=6)
    refused("is 7, but .* at most 6 tokens", block.save(tmp_path, "dspark"), num_speculative_tokens=7)


def test_a_method_that_is_not_the_checkpoints(refused, tmp_path):
    refused("method is dspark, but .* a checkpoint for dflash", block.save(tmp_path, "dflash2"), method="dspark")
    refused("method is dflash, but .* a checkpoint for eagle3", Head().save(tmp_path), method="dflash")
    folder = edit_config(block.save(tmp_path, dialect="zlab"), architectures=["Qwen3Model"], dflash_config=None)
    edit_tensors(folder, {"fc.weight": None})
    refused("is not a block drafter: its architecture is 'Qwen3Model'", folder, method="dflash")
