"""speculators loads a head that `specdec train` saved, and computes the engine's logits with it."""

import importlib.util
from dataclasses import replace

import pytest
import torch

from specdec.train.head import HeadShape
from tests.support import eagle, models, training

pytestmark = pytest.mark.skipif(
    not importlib.util.find_spec("speculators"), reason="needs the pinned speculators: run ci/oracles"
)


@pytest.mark.parametrize("size", [100, models.VOCABULARY], ids=["reduced", "whole vocabulary"])
def test_speculators_loads_a_trained_head(drafts_of, target, tmp_path, monkeypatch, size):
    from speculators import SpeculatorModel, SpeculatorModelConfig

    for_target = HeadShape.for_target
    monkeypatch.setattr(HeadShape, "for_target", lambda shape: replace(for_target(shape), draft_vocabulary=size))
    prompts = training.write_prompts(tmp_path / "prompts.jsonl", models.random_prompts(range(5, 25)))
    training.train(target, tmp_path / "head", data=prompts, passes=4)

    config = SpeculatorModelConfig.from_pretrained(tmp_path / "head")
    config.transformer_layer_config._attn_implementation = "eager"  # its default takes only multiples of 128 tokens
    head, model, logits = SpeculatorModel.from_pretrained(tmp_path / "head", config=config), models.oracle(target), []
    head.lm_head.register_forward_hook(lambda module, inputs, output: logits.append(output[0, -3]))

    @torch.no_grad()
    def reference(history, drafts):
        tokens = torch.tensor([history[1:] + drafts[:2]])
        taps = head.config.eagle_aux_hidden_state_layer_ids
        features = torch.cat(eagle.features(model, history + drafts[:1], taps), -1)[None]
        logits.clear()
        head(features, tokens, document_ids=torch.zeros_like(tokens), ttt_steps=3)
        return torch.stack(logits)

    assert eagle.worst_error(drafts_of(tmp_path / "head"), reference) < eagle.TOLERANCE
