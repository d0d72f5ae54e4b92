import pytest

from tests.support import eagle, models


@pytest.fixture(scope="session")
def deep(tmp_path_factory):
    """A target with enough layers for EAGLE-3's usual taps."""
    return eagle.make_target(tmp_path_factory.mktemp("deep"))


@pytest.fixture(scope="session")
def deep_oracle(deep):
    return models.oracle(deep)


@pytest.fixture
def drafts(monkeypatch):
    return eagle.watch_drafts(monkeypatch)
