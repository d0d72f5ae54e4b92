import pytest

from tests.support import eagle, models


@pytest.fixture(scope="session")
def target(tmp_path_factory):
    return eagle.make_target(tmp_path_factory.mktemp("target"))


@pytest.fixture
def drafts_of(make_llm, target, monkeypatch):
    """Every draft of three tokens that the engine makes in one request, with the head in `folder`."""

    def drafts_of(folder):
        seen = eagle.watch_drafts(monkeypatch)
        llm = make_llm(target, speculative_config=eagle.drafting(folder))
        llm.generate(models.random_prompts([1, 11])[1], eagle.hot(10))
        return seen

    return drafts_of
