"""speculators loads a head that `specdec train` saved, and computes the engine's logits with it."""

import importlib.util

import pytest
import torch
from safetensors.torch import load_file

from tests.support import block, eagle, models, training

pytestmark = pytest.mark.skipif(
    not importlib.util.find_spec("speculators"), reason="needs the pinned speculators: run ci/oracles"
)
FROM_THE_TARGET = "embed_tokens.weight", "verifier_lm_head.weight", "verifier_norm.weight"


@pytest.mark.parametrize("size", [100, models.VOCABULARY], ids=["reduced", "whole vocabulary"])
def test_speculators_loads_a_trained_head(drafts_of, target, tmp_path, monkeypatch, size):
    from speculators import SpeculatorModel, SpeculatorModelConfig

    training.reshape(monkeypatch, "eagle3", draft_vocabulary=size)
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


@pytest.mark.parametrize("method", ["dflash", "dspark"])
def test_speculators_loads_a_trained_block_drafter(make_llm, target, tmp_path, monkeypatch, method):
    from speculators import SpeculatorModel, SpeculatorModelConfig

    prompts = training.write_prompts(tmp_path / "prompts.jsonl", models.random_prompts(range(5, 25)))
    training.train(target, tmp_path / "head", data=prompts, passes=4, method=method)
    config = SpeculatorModelConfig.from_pretrained(tmp_path / "head")
    config.transformer_layer_config._attn_implementation = "eager"
    head, model = SpeculatorModel.from_pretrained(tmp_path / "head", config=config), models.oracle(target)
    stored = load_file(tmp_path / "head/model.safetensors")
    assert type(head).__name__.lower() == f"{method}draftmodel"
    assert head.state_dict().keys() - stored.keys() == set(FROM_THE_TARGET)
    torch.testing.assert_close({name: head.state_dict()[name] for name in stored}, stored)

    @torch.no_grad()
    def reference(history, drafts):
        """Its training pass, with the history's last token as the one anchor."""
        tokens = torch.tensor([history + [0] * config.block_size])
        features = eagle.features(model, tokens[0].tolist(), config.aux_hidden_state_layer_ids)
        anchor = torch.arange(tokens.shape[1])[None] == len(history) - 1
        states, logits, *_ = head._backbone_forward(
            torch.cat(features, -1)[None], tokens, anchor, features[0][None], torch.zeros_like(tokens), max_anchors=1
        )
        if method == "dspark":
            previous = torch.tensor([history[-1:] + drafts[:-1]])
            logits = logits + head.markov_head.block_bias(prev_token_ids=previous, hidden_states=states)
        return logits[0]

    seen = block.watch_drafts(monkeypatch)
    llm = make_llm(target, speculative_config=eagle.drafting(tmp_path / "head", config.block_size))
    llm.generate(models.random_prompts([1, 11])[1], eagle.hot(10))
    assert eagle.worst_error(seen, reference) < eagle.TOLERANCE
