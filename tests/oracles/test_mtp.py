"""An MTP head gives, in the engine, the first draft logits of speculators' own class."""

import importlib.util

import pytest
import torch

from tests.support import eagle, hybrids, models, mtp

pytestmark = pytest.mark.skipif(
    not importlib.util.find_spec("speculators"), reason="needs the pinned speculators: run ci/oracles"
)


def test_speculators(make_llm, monkeypatch, tmp_path):
    """Its later steps attend only to their own rows, as in training, so they are not what decoding computes."""
    from speculators.convert.mtp.converter import MTPConverter
    from speculators.models.mtp import MTPDraftModel

    folder = hybrids.make_hybrid(tmp_path / "model", "qwen3_5_text")
    target = models.oracle(folder)
    mtp.MtpHead(folder).save_in(folder)
    MTPConverter().convert(str(folder), str(tmp_path / "head"), base_model=str(folder), num_speculative_steps=1)
    head = MTPDraftModel.from_pretrained(tmp_path / "head").float().eval()

    seen = mtp.watch_drafts(monkeypatch)
    make_llm(folder, speculative_config=mtp.drafting()).generate(models.random_prompts([1, 11])[1], eagle.hot(10))
    assert len(seen) > 2
    for draft in seen:
        tokens = [*draft.history, 0]  # it leaves out each row that has no label
        with torch.no_grad():
            logits = head(torch.tensor([tokens]), eagle.features(target, tokens, None)[0][None])[0][0]
        torch.testing.assert_close(draft.logits[0], logits[0, len(draft.history) - 2], atol=eagle.TOLERANCE, rtol=0)
