import pytest

from tests.support import deepseek, eagle, mtp


@pytest.fixture(scope="session")
def pairs(tmp_path_factory):
    """name -> (model, speculative_config). Four ranks divide neither the KV heads, the MLP nor the draft vocabulary."""
    folder = tmp_path_factory.mktemp("pairs")
    dense = eagle.make_target(folder / "dense", attention_bias=True, mlp_bias=True, intermediate_size=50)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(eagle, "HEADS", 4)
        head = eagle.Head(draft_vocabulary=101, attention_bias=True).save(folder / "head")
    latent = deepseek.make_deepseek(folder / "deepseek", vocab_size=131, own=True)
    return {"eagle3": (str(dense), eagle.drafting(str(head), 2)), "deepseek": (str(latent), mtp.drafting(2))}


@pytest.fixture(autouse=True)
def _one_thread_a_rank(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
