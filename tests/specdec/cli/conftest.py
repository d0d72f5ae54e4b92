import pytest

from specdec.frontend import frontend
from tests.support.cli import run


@pytest.fixture
def on_tiny(tiny, backend_name):
    """Runs a command on the tiny model, greedily. Later flags win."""

    def command(name, *arguments, **streams):
        engine = "--model", tiny, "--backend", backend_name, "--max-num-seqs", 2, "--memory-utilization", 0.5
        return run(name, *engine, "--temperature", 0, *arguments, **streams)

    return command


@pytest.fixture
def no_loading(monkeypatch):
    monkeypatch.setattr(frontend, "start", lambda config: pytest.fail("The weights were loaded."))
