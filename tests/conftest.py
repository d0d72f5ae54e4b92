import gc
import logging

import pytest
import torch
import transformers
from hypothesis import settings

from tests.support import models

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
transformers.logging.disable_progress_bar()
torch.set_num_threads(1)  # the models are tiny, and test workers share the cores


def pytest_addoption(parser):
    parser.addoption("--backend", default="cpu", help="the backend that the engine's tests run on")


def pytest_collection_finish():
    """Or the collector would walk torch's and transformers' objects again and again."""
    gc.freeze()
    gc.set_threshold(50_000)


@pytest.fixture(scope="session")
def backend_name(request):
    return request.config.getoption("--backend")


@pytest.fixture
def make_llm(backend_name):
    """Makes engines on the backend under test, and closes them. On the CPU they run under the sanitizer."""
    from specdec import LLM
    from tests.support.engine import engine_of

    made, counters = [], []

    def make(model, sanitize=True, finite=True, **options):
        """Unless `finite` is false, a NaN fails the test, though the engine may have recovered from it."""
        defaults = {"backend": backend_name, "dtype": "float32", "max_num_seqs": 8, "memory_utilization": 0.5}
        if backend_name == "cpu" and "backend" not in options:
            defaults["backend_options"] = {"sanitize": sanitize}
        made.append(LLM(model, **(defaults | options)))
        if finite:
            counters.append(engine_of(made[-1])._counters)
        return made[-1]

    yield make
    for llm in made:
        llm.close()
    assert not any(each.non_finite_rechecks for each in counters)


@pytest.fixture(autouse=True)
def unpaced(monkeypatch):
    """Chunks do not depend on how busy this machine is. The tests of pacing override this."""
    monkeypatch.setattr("specdec.engine.pacing._UNNOTICED_SECONDS", 1e6)


@pytest.fixture(autouse=True)
def _logs_reach_caplog():
    """The command line gives these loggers handlers of its own."""
    yield
    logging.captureWarnings(False)
    for name in ("hal", "specdec"):
        logger = logging.getLogger(name)
        logger.handlers.clear()
        logger.propagate = True
        logger.setLevel(logging.NOTSET)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A two-layer Llama with an ASCII tokenizer and no end-of-sequence token."""
    return models.add_tokenizer(models.make_model(tmp_path_factory.mktemp("tiny")))


@pytest.fixture(scope="session")
def tiny_draft(tiny, tmp_path_factory):
    return models.make_similar(tiny, tmp_path_factory.mktemp("tiny-draft"))


@pytest.fixture(scope="session")
def tiny_oracle(tiny):
    return models.oracle(tiny)
