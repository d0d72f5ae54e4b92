import sys
from importlib import import_module

import pytest

from tests.released import release


@pytest.fixture(params=release.FOLDERS, ids=lambda folder: folder.name)
def folder(request):
    """What one release stored."""
    return request.param


@pytest.fixture
def plugin(folder, tmp_path, monkeypatch):
    """The release's plugin, installed as the backend `frozen`."""
    package = tmp_path / "hal_frozen-1.0.dist-info"
    package.mkdir()
    (package / "METADATA").write_text("Name: hal-frozen\nVersion: 1.0\n")
    (package / "entry_points.txt").write_text("[specdec_hal]\nfrozen = hal_frozen\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.syspath_prepend(folder)
    yield import_module("hal_frozen")
    del sys.modules["hal_frozen"]
