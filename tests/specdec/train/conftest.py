import pytest

from tests.support import models, training


@pytest.fixture(scope="session")
def target(tmp_path_factory):
    """Deep enough for three taps. A common token ends its answers early."""
    return models.add_tokenizer(
        models.make_model(tmp_path_factory.mktemp("target"), num_hidden_layers=6, eos_token_id=7)
    )


@pytest.fixture
def prompts(tmp_path):
    return training.write_prompts(tmp_path / "prompts.jsonl", models.random_prompts(range(5, 15)))
