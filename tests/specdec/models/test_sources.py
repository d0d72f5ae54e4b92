"""A checkpoint's files and tokenizer, apart from any model."""

import shutil

import huggingface_hub
import pytest
import transformers

from specdec import SpecdecError
from specdec.models.checkpoint.files import Checkpoint
from specdec.models.checkpoint.tokenizer import Tokenizer


@pytest.fixture
def cached(tiny, tmp_path, monkeypatch):
    """All that a hub out of reach has left here of a model."""
    folder = shutil.copytree(tiny, tmp_path / "snapshot")

    def offline(name, **options):
        raise huggingface_hub.errors.IncompleteSnapshotError("1 file(s) are missing (notes.json).", str(folder))

    if not hasattr(huggingface_hub.errors, "IncompleteSnapshotError"):
        pytest.skip("this hub client returns an incomplete snapshot without complaint")
    monkeypatch.setattr(huggingface_hub, "snapshot_download", offline)
    return folder


def test_offline_an_incomplete_cache_is_used_with_a_warning(cached, caplog):
    assert Checkpoint("some/model").weight_files == [cached / "model.safetensors"]
    assert "notes.json" in caplog.text


def test_offline_a_cache_without_weights_is_refused(make_llm, cached):
    (cached / "model.safetensors").unlink()
    with pytest.raises(SpecdecError, match="safetensors"):
        make_llm("some/model")


def test_text_is_that_of_transformers_without_special_tokens(tiny):
    inner = transformers.AutoTokenizer.from_pretrained(tiny)
    inner.add_special_tokens({"eos_token": "<end>"})
    inner.add_tokens(["<think>"])
    tokens = [*inner.encode("<think>a , b<end>"), len(inner) + 5]  # a model's vocabulary may be padded
    assert Tokenizer(inner).decode(tokens) == inner.decode(tokens, skip_special_tokens=True) == "<think>a , b"


@pytest.mark.parametrize("method", ["decode", "_decode"])
def test_a_tokenizer_class_with_its_own_decoding_is_obeyed(tiny, method):
    base = transformers.PreTrainedTokenizerFast
    loud = type("Loud", (base,), {method: lambda *given, **named: getattr(base, method)(*given, **named).upper()})
    assert Tokenizer(loud.from_pretrained(tiny)).decode(list(b"rain")) == "RAIN"
