"""A checkpoint's files, apart from any model."""

import shutil

import huggingface_hub
import pytest

from specdec import SpecdecError
from specdec.models.checkpoint.files import Checkpoint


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
