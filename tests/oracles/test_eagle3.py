"""Heads that specforge and speculators build and save give, in the engine, the logits of their own classes."""

import importlib.util

import pytest
import torch
import transformers

from tests.support import eagle, models
from tests.support.eagle import TAPS_KEY, TOLERANCE, worst_error

# Only their absence skips: a package that is there but does not import fails.
pytestmark = pytest.mark.skipif(
    not all(map(importlib.util.find_spec, ("specforge", "speculators"))),
    reason="needs the pinned specforge and speculators: run ci/oracles",
)

DRAFT_VOCABULARY = 100
LAYER = models.BASE | {"num_hidden_layers": 1, "rope_parameters": {"rope_type": "default", "rope_theta": 300.0}}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 300.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 16,
}


@torch.no_grad()
def randomise(head):
    """Norms and the vocabulary's map too, so that a swapped norm or a misread offset shows."""
    torch.manual_seed(0)
    for name, parameter in head.named_parameters():
        parameter.copy_(0.2 * torch.randn_like(parameter) + ("norm" in name))
    ids = torch.randperm(models.VOCABULARY)[:DRAFT_VOCABULARY].sort().values
    head.d2t.copy_(ids - torch.arange(DRAFT_VOCABULARY))
    head.t2d.copy_(torch.isin(torch.arange(models.VOCABULARY), ids))
    return head.eval()


@pytest.mark.parametrize(
    ("options", "taps"),
    [
        ({}, (2, 4, 5)),
        ({"fc_norm": True, "eagle_config": {TAPS_KEY: [0, 2, 6]}}, (1, 3, 7)),
        ({"hidden_size": 24, "target_hidden_size": 32, "rope_parameters": LLAMA3_ROPE}, (2, 4, 5)),
    ],
    ids=["default", "fc_norm", "narrow, scaled RoPE"],
)
def test_specforge(drafts_of, target, tmp_path, options, taps):
    from specforge.modeling.draft.llama3_eagle import LlamaForCausalLMEagle3

    config = transformers.LlamaConfig(**LAYER | options, draft_vocab_size=DRAFT_VOCABULARY)
    head, model = randomise(LlamaForCausalLMEagle3(config)), models.oracle(target)
    head.save_pretrained(tmp_path)

    @torch.no_grad()
    def reference(history, drafts):
        """Each step slides the tokens left by one, so the last row is the draft."""
        count, tokens, cache, logits = len(history) - 1, history[1:] + drafts, [[], []], []
        hidden = head.project_hidden_states(torch.cat(eagle.features(model, history[:-1], taps), -1)[None])
        mask = torch.full((1, 1, count, count), -torch.inf).triu(1)
        for step in range(3):
            embedded = head.embed_input_ids(torch.tensor([tokens[step : step + count]]))
            hidden = head.backbone(embedded, hidden, cache, mask, torch.arange(count)[None])
            logits.append(head.compute_logits(hidden)[0, -1])
        return torch.stack(logits)

    assert worst_error(drafts_of(tmp_path), reference) < TOLERANCE


@pytest.mark.parametrize(
    ("family", "layer", "options"),
    [
        ("llama", {}, {}),
        ("llama", {"attention_bias": True, "mlp_bias": True}, {"norm_before_residual": True, "fc_norm": True}),
        ("qwen3", {}, {"norm_before_residual": True, "norm_before_fc": True, "norm_output": True}),
        ("qwen3", {"num_hidden_layers": 2}, {}),
        ("llama", {"sliding_window": 4, "layer_types": ["sliding_attention"]}, {}),
    ],
    ids=["default", "biases, fc_norm", "as it trains", "two layers", "window"],
)
def test_speculators(drafts_of, target, tmp_path, family, layer, options):
    from speculators import SpeculatorsConfig, VerifierConfig
    from speculators.models.eagle3 import Eagle3DraftModel, Eagle3SpeculatorConfig
    from speculators.proposals.greedy import GreedyTokenProposalConfig

    taps, layer_config = [1, 3, 6], transformers.AutoConfig.for_model(family, **LAYER | layer)
    layer_config._attn_implementation = "eager"
    config = Eagle3SpeculatorConfig(
        transformer_layer_config=layer_config,
        draft_vocab_size=DRAFT_VOCABULARY,
        speculators_config=SpeculatorsConfig(
            algorithm="eagle3",
            proposal_methods=[GreedyTokenProposalConfig(speculative_tokens=3)],
            default_proposal_method="greedy",
            verifier=VerifierConfig(name_or_path=str(target), architectures=["LlamaForCausalLM"]),
        ),
        **{TAPS_KEY: taps},
        **options,
    )
    head, model, logits = randomise(Eagle3DraftModel(config)), models.oracle(target), []
    head.save_pretrained(tmp_path)
    head.lm_head.register_forward_hook(lambda module, inputs, output: logits.append(output[0, -3]))

    @torch.no_grad()
    def reference(history, drafts):
        """Its later steps take their tokens from further on in the input, which the first two drafts extend."""
        tokens = torch.tensor([history[1:] + drafts[:2]])
        features = torch.cat(eagle.features(model, history + drafts[:1], taps), -1)[None]
        logits.clear()
        head(features, tokens, document_ids=torch.zeros_like(tokens), ttt_steps=3)
        return torch.stack(logits)

    drafts = drafts_of(tmp_path)
    # Its training pass holds a window still over a draft's steps, where decoding slides it.
    steps = 1 if "sliding_window" in layer else 3
    for each in drafts:
        each.logits = each.logits[:steps]
    assert worst_error(drafts, lambda *given: reference(*given)[:steps]) < TOLERANCE
