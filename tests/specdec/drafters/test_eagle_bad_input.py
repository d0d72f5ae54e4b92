"""A head that cannot work is refused by name, before any weight is read."""

import json
import shutil

import pytest
import torch

from specdec import SpecdecError
from specdec.worker import loading
from tests.support.eagle import TAPS_KEY, Head, edit_config, edit_tensors
from tests.support.models import VOCABULARY

SIZE = Head().draft_vocabulary


@pytest.fixture
def refused(make_llm, deep, monkeypatch):
    def refused(message, folder, target=deep, **keys):
        with monkeypatch.context() as patch, pytest.raises(SpecdecError, match=message):
            patch.setattr(loading, "progress", lambda *_: pytest.fail("Weights began to load."))
            make_llm(target, speculative_config={"model": folder, **keys})

    return refused


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"hidden_size": 64}, "another hidden size: it needs hidden_size 64, and the target has 32"),
        ({"target_hidden_size": 48}, "another hidden size: it needs hidden_size 48"),
        ({"vocab_size": 130}, "another vocabulary: it needs vocab_size 130, and the target has 128"),
        ({"draft_vocab_size": 200}, "draft_vocab_size .* 1 to 128, not 200"),
        ({"draft_vocab_size": 60}, r"d2t .* \(100,\), but its config calls for 60"),
        ({"draft_vocab_size": None}, r"lm_head.weight .* \(100, 32\), but its config calls for \(128, 32\)"),
        ({TAPS_KEY: [1, 3, 8]}, f"{TAPS_KEY} .* layer 8, beyond the target's 8 layers"),
        ({"eagle_config": {TAPS_KEY: [1, 3, 7]}}, "layer 8, beyond the target's 8 layers"),
        ({TAPS_KEY: [1, -3, 6]}, f"{TAPS_KEY} .* not -3"),
        ({TAPS_KEY: "1,3,6"}, f"{TAPS_KEY} .* a list"),
        ({TAPS_KEY: [1, 3]}, r"fc.weight .* \(32, 96\), but its config calls for \(32, 64\)"),
        ({"eagle_config": [1]}, "eagle_config .* a mapping"),
        ({"norm_output": "yes"}, "norm_output .* true or false"),
        ({"norm_before_fc": True}, "missing the tensor input_norm.weight"),
        ({"num_hidden_layers": 2}, "missing the tensor layers.1."),
        ({"intermediate_size": None}, "intermediate_size .* not None"),
        ({"rope_theta": "big"}, "rope_theta .* not 'big'"),
        ({"rope_scaling": {"rope_type": "longrope"}}, "longrope"),
        ({"quantization_config": {"quant_method": "hqq"}}, "quantization .*hqq"),
        ({"architectures": ["DominoDraftModel"]}, "unknown dialect: architecture 'DominoDraftModel'"),
        ({"architectures": ["Eagle3DeepseekV2ForCausalLM"]}, "unknown dialect: .*Eagle3DeepseekV2"),
        *(({"speculators_model_type": kind}, f"unknown dialect: .*'{kind}'") for kind in ("peagle", "xpress", "mtp")),
    ],
    ids=str,
)
def test_configs(refused, tmp_path, change, message):
    refused(message, edit_config(Head().save(tmp_path, "specforge"), **change))


@pytest.mark.parametrize("version", [1, 3])
def test_a_speculators_head_for_another_model_names_that_model(refused, tmp_path, version):
    folder = Head(version=version, hidden=24).save(tmp_path)
    edit_config(folder, target_hidden_size=None, speculators_config={"verifier": {"name_or_path": "acme/big"}})
    refused("another hidden size.* trained for 'acme/big'", folder)


def test_a_layer_of_an_unknown_family(refused, tmp_path):
    layer = json.loads((Head().save(tmp_path) / "config.json").read_text())["transformer_layer_config"]
    refused("gemma2", edit_config(tmp_path, transformer_layer_config=layer | {"model_type": "gemma2"}))


@pytest.mark.parametrize("head", [Head(fc_norm=True, hidden=24, own_embedding=True), Head(version=1, own_head=False)])
def test_each_missing_tensor_is_named(refused, tmp_path, head):
    """The config is a plain model's, so the other tensors must still tell what the head is."""
    path = head.save(tmp_path, "safeailab") / "pytorch_model.bin"
    for name in head.tensors.keys() - {"t2d"}:
        torch.save({key: tensor for key, tensor in head.tensors.items() if key != name}, path)
        refused(f"missing the tensor {name}", tmp_path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"input_norm.weight": torch.ones(96)}, "does not call for: input_norm.weight"),
        ({"d2t": Head().ids}, "d2t .* outside the target's vocabulary of 128"),
        ({"d2t": torch.full([SIZE], -1)}, "d2t .* gives token -1"),
        ({"d2t": 7 - torch.arange(SIZE)}, "d2t .* token 7 more than once"),
        ({"d2t": torch.zeros(SIZE)}, "d2t .* is F32"),
        ({"embed_tokens.weight": torch.ones(VOCABULARY + 1, 32)}, r"embed_tokens.weight .* \(129, 32\)"),
        ({"fc.weight": torch.ones(32, 96, dtype=torch.int8)}, "fc.weight .* quantized"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_tensors(refused, tmp_path, change, message):
    refused(message, edit_tensors(Head().save(tmp_path), change))


class NotATensor:
    def __init__(self, folder):
        self.marker = folder / "ran"

    def __reduce__(self):
        return self.marker.touch, ()


def test_no_code_in_a_checkpoint_runs(refused, make_llm, deep, tmp_path):
    folder = edit_config(Head().save(tmp_path, "safeailab"), auto_map={"AutoConfig": "config.Config"})
    (folder / "config.py").write_text(f"open({str(folder / 'ran')!r}, 'w')")
    make_llm(deep, speculative_config={"model": folder})
    torch.save({"fc.weight": NotATensor(folder)}, folder / "pytorch_model.bin")
    refused("objects other than tensors", folder)
    assert not (folder / "ran").exists()


def test_files_that_hold_no_head(refused, tmp_path):
    path = Head().save(tmp_path, "safeailab") / "pytorch_model.bin"
    path.write_bytes(path.read_bytes()[:2000])
    refused("pytorch_model.bin is damaged", tmp_path)
    torch.save({"state_dict": Head().tensors}, path)
    refused("not a mapping from names to tensors", tmp_path)
    path.unlink()
    refused("has no weights", tmp_path)


def test_a_method_that_contradicts_the_checkpoint(refused, deep, tmp_path):
    third, first = Head().save(tmp_path / "3", "safeailab"), Head(version=1).save(tmp_path / "1", "safeailab")
    for folder, kind in ((third, "eagle3"), (first, "eagle"), (deep, "draft_model")):
        for method in {"eagle", "eagle3", "draft_model"} - {kind}:
            refused(f"method is {method}, but .* is a checkpoint for {kind}\\.", folder, method=method)


def test_a_whole_model_is_refused_from_its_config_alone(refused, deep, tmp_path):
    shutil.copy(deep / "config.json", tmp_path)
    edit_config(tmp_path, num_hidden_layers=12, vocab_size=5000)
    refused("another vocabulary", tmp_path)
    refused("is a checkpoint for draft_model", tmp_path, method="eagle3")


def test_a_target_too_shallow_for_the_usual_taps(refused, make_llm, tiny, tmp_path):
    folder = Head().save(tmp_path, "safeailab")
    refused("2 layers is too shallow.*feature_layers", folder, tiny)
    assert (
        make_llm(tiny, speculative_config={"model": folder, "feature_layers": [0, 1, 1]}).stats()["drafter"] == "eagle3"
    )


def test_overrides_that_do_not_apply(refused, deep, tmp_path):
    third, first = Head().save(tmp_path / "3"), Head(version=1).save(tmp_path / "1")
    refused("feature_layers taps the input of layer 9", third, feature_layers=[1, 2, 9])
    refused("feature_layers must be a list of at least one", third, feature_layers=[])
    refused("rope_theta must be a number", third, rope_theta=0)
    refused("prompt_lookup_max is for the ngram method, not for eagle3", third, prompt_lookup_max=3)
    refused("norm_output is for the eagle3 method, not for eagle", first, norm_output=False)
    refused("rope_theta is for the eagle.* method, not for draft_model", deep, rope_theta=100)
    refused("feature_layers is for the eagle3.* method, not for ngram", None, method="ngram", feature_layers=[1])
    refused("only the target's final", Head(taps=None).save(tmp_path / "0", "specforge"), feature_layers=[1])
