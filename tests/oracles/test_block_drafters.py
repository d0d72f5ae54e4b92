"""Block drafters that their publishers' classes build and save give, in the engine, what those classes compute."""

import importlib.util
from itertools import accumulate

import pytest
import torch
import transformers

from tests.support import block, eagle, models
from tests.support.block import TOLERANCE
from tests.support.eagle import drafting, hot, worst_error
from tests.support.engine import greedy

# Only their absence skips: a package that is there but does not import fails.
pytestmark = pytest.mark.skipif(
    not all(map(importlib.util.find_spec, ("dflash", "specforge", "speculators"))),
    reason="needs the pinned dflash, specforge and speculators: run ci/oracles",
)

ROWS, MASK, IDS = 6, 9, [0, 3, 6]
LAYER = models.BASE | {"rope_parameters": {"rope_type": "default", "rope_theta": 300.0}}
WINDOW = {"use_sliding_window": True, "sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}
SECOND = {"conv_kernel_size": 2, "conv_group_size": 8, "selector_rank": 12, "selector_top_k": 5}
PROMPT = models.random_prompts([1, 11])[1]


@pytest.fixture(scope="module")
def model(target):
    return models.oracle(target)


@pytest.fixture
def drafts_of(make_llm, target, monkeypatch):
    def drafts_of(folder, k, params=None):
        seen = block.watch_drafts(monkeypatch)
        llm = make_llm(target, sanitize=False, max_num_seqs=1, speculative_config=drafting(folder, k))
        llm.generate(PROMPT, params or hot(10))
        return seen

    return drafts_of


@torch.no_grad()
def randomise(drafter):
    """Norms too, so that swapping two shows."""
    torch.manual_seed(0)
    for name, parameter in drafter.named_parameters():
        parameter.copy_(0.2 * torch.randn_like(parameter) + ("norm" in name))
        if name.endswith("base_kernel"):
            parameter[:, 0] += 1
        elif "kernel_projection" in name:
            parameter *= 0.2
        elif "markov_w" in name or "codebook" in name:
            parameter *= 3
    return drafter.eval()


def qwen3_config(nested=None, **top):
    keys = {"mask_token_id": MASK, "target_layer_ids": IDS} | (nested or {})
    return transformers.Qwen3Config(**LAYER | top, block_size=ROWS, num_target_layers=eagle.DEPTH, dflash_config=keys)


def inputs(model, history, ids=IDS, scale=1):
    """As z-lab's and SpecForge's classes take them."""
    taps = eagle.features(model, history[:-1], [at + 1 for at in ids])
    return {
        "position_ids": torch.arange(len(history) - 1 + ROWS)[None],
        "noise_embedding": model.model.embed_tokens(torch.tensor([[history[-1], *[MASK] * (ROWS - 1)]])) * scale,
        "target_hidden": torch.cat(taps, -1)[None],
    }


@pytest.mark.parametrize(
    ("name", "nested", "top"),
    [
        ("DFlashDraftModel", {}, {}),
        ("DFlashDraftModel", {"target_layer_ids": [7, -1]}, WINDOW | {"attention_bias": True}),
        ("DFlashDraftModel", {"input_embedding_scale": 2, "output_multiplier": 0.5, "final_logit_softcapping": 2}, {}),
        ("DFlash2DraftModel", SECOND | {"conv_kernel_size": 3}, WINDOW | {"is_causal": False}),
    ],
    ids=["default", "the ends, a causal window, biases", "scales", "DFlash 2, a window both ways"],
)
def test_dflash(drafts_of, model, tmp_path, name, nested, top):
    import dflash

    drafter = randomise(getattr(dflash, name)(qwen3_config(nested, **top)))
    drafter.save_pretrained(tmp_path)

    @torch.no_grad()
    def reference(history, drafts):
        given = inputs(model, history, drafter.target_layer_ids, nested.get("input_embedding_scale", 1))
        return drafter.compute_logits(drafter(**given)[0, 1:], model.lm_head)

    assert worst_error(drafts_of(tmp_path, ROWS - 1), reference) < TOLERANCE


@pytest.mark.parametrize(
    ("name", "nested", "top"),
    [("DFlashDraftModel", {}, {}), ("DFlashDraftModel", {}, WINDOW), ("DFlash2DraftModel", SECOND, {})],
    ids=["DFlash", "with a window", "DFlash 2"],
)
def test_every_step_accepts_as_many_as_dflashs_own_loop(make_llm, target, tmp_path, monkeypatch, name, nested, top):
    """That loop takes the taps and keeps the cache itself. Two tokens win everywhere, so a draft is often right."""
    import dflash.model

    model = models.oracle(target)
    head = model.lm_head.weight.data
    head[20], head[21] = 40 * head[20], -40 * head[20]
    model.save_pretrained(tmp_path / "target")
    drafter = randomise(getattr(dflash.model, name)(qwen3_config(nested, **top)))
    drafter.save_pretrained(tmp_path / "drafter")
    monkeypatch.setattr(dflash.model, "_cuda_time", lambda: 0)
    options = {"block_size": 4, "max_num_batched_tokens": 12, "max_num_seqs": 1, "sanitize": False}
    right, shifted = (
        make_llm(tmp_path / "target", speculative_config=drafting(tmp_path / "drafter", ROWS - 1, **keys), **options)
        for keys in ({}, {"feature_layers": IDS})
    )
    seen = []
    for prompt in models.random_prompts([5, 11, 30, 18]):
        ids = torch.tensor([prompt["prompt_token_ids"]])
        theirs = dflash.model.dflash_generate(drafter, model, ids, 60, None, return_stats=True)
        # Near its limit that loop shortens the block, so the engine stops before that.
        lengths = [1, *theirs.acceptance_lengths]
        lengths = lengths[: sum(total < 60 - ROWS for total in accumulate(lengths))]
        tokens = theirs.output_ids[0, ids.shape[1] :][: sum(lengths)]
        expected = [step.tolist() for step in tokens.split(lengths)]
        assert [delta.token_ids for delta in right.stream(prompt, greedy(len(tokens)))] == expected
        seen += lengths[1:]
    assert {1, 2, 3, ROWS} <= set(seen)
    assert [delta.token_ids for delta in shifted.stream(prompt, greedy(len(tokens)))] != expected, "taps matter"


def test_specforges_dflash(drafts_of, model, tmp_path):
    from specforge.modeling.draft.dflash import DFlashDraftModel

    config = qwen3_config()
    del config.dflash_config["target_layer_ids"]
    drafter = randomise(DFlashDraftModel(config))
    drafter.save_pretrained(tmp_path)

    @torch.no_grad()
    def reference(history, drafts):
        return model.lm_head(drafter(**inputs(model, history, drafter.target_layer_ids), is_causal=False)[0, 1:])

    assert worst_error(drafts_of(tmp_path, ROWS - 1), reference) < TOLERANCE


@pytest.mark.parametrize("kind", ["vanilla", "gated", "rnn"])
def test_specforges_dspark(drafts_of, model, tmp_path, monkeypatch, kind):
    from specforge.modeling.draft.dspark import DSparkDraftModel

    keys = {"markov_rank": 12, "markov_head_type": kind, "confidence_head_alpha": 1.0}
    drafter = randomise(DSparkDraftModel(qwen3_config(keys | {"confidence_head_with_markov": kind != "gated"})))
    drafter.save_pretrained(tmp_path)
    extras = block.watch_extras(monkeypatch)
    seen = drafts_of(tmp_path, ROWS, greedy(6))

    assert len(seen) == len(extras) > 0
    for each, extra in zip(seen, extras, strict=True):
        with torch.no_grad():
            states, anchor = drafter(**inputs(model, each.history), is_causal=False), torch.tensor(each.history[-1:])
            tokens, logits = drafter.markov_head.sample_block_tokens(
                model.lm_head(states), first_prev_token_ids=anchor, hidden_states=states
            )
            rated = drafter.predict_confidence(states, prev_token_ids=torch.cat([anchor[None], tokens[:, :-1]], 1))
        assert each.tokens == tokens[0].tolist()
        torch.testing.assert_close(each.logits, logits[0], rtol=0, atol=TOLERANCE)
        torch.testing.assert_close(extra.chances, rated[0].sigmoid().cumprod(0), rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("kind", "family", "layer", "options"),
    [
        ("dflash", "qwen3", {}, {}),
        ("dflash", "llama", {}, {"draft_vocab_size": 100, "sample_from_anchor": True}),
        # Its training pass holds a window still over the block, so this one is too long to matter but for causality.
        ("dflash", "qwen3", WINDOW | {"sliding_window": 64}, {}),
        ("dflash2", "qwen3", WINDOW | {"sliding_window": 64}, SECOND),
        ("dspark", "qwen3", {}, {"markov_rank": 12, "draft_vocab_size": 100}),
        ("dspark", "qwen3", {}, {"markov_rank": 12, "markov_head_type": "gated", "sample_from_anchor": False}),
    ],
    ids=["DFlash", "next-token, draft vocabulary", "sliding", "DFlash 2", "DSpark", "fill-in DSpark"],
)
def test_speculators(drafts_of, target, model, tmp_path, kind, family, layer, options):
    import speculators.models
    from speculators.proposals.greedy import GreedyTokenProposalConfig

    name, taps = {"dflash": "DFlash", "dflash2": "DFlash2", "dspark": "DSpark"}[kind], [1, 3, 6]
    layer_config = transformers.AutoConfig.for_model(family, **LAYER | layer)
    layer_config._attn_implementation = "eager"
    config = getattr(speculators.models, f"{name}SpeculatorConfig")(
        transformer_layer_config=layer_config,
        block_size=ROWS,
        mask_token_id=MASK,
        aux_hidden_state_layer_ids=taps,
        speculators_config=speculators.SpeculatorsConfig(
            algorithm=kind,
            proposal_methods=[GreedyTokenProposalConfig(speculative_tokens=3)],
            default_proposal_method="greedy",
            verifier=speculators.VerifierConfig(name_or_path=str(target), architectures=["LlamaForCausalLM"]),
        ),
        **{"draft_vocab_size": models.VOCABULARY} | options,
    )
    drafter = randomise(getattr(speculators.models, f"{name}DraftModel")(config))
    if drafter.use_draft_vocab:
        ids = torch.randperm(models.VOCABULARY)[: config.draft_vocab_size].sort().values
        drafter.load_vocab_mappings(torch.isin(torch.arange(models.VOCABULARY), ids), ids - torch.arange(len(ids)))
    drafter.load_verifier_weights()
    drafter.save_pretrained(tmp_path)
    first = int(not config.sample_from_anchor)

    @torch.no_grad()
    def reference(history, drafts):
        """Its training pass, with one anchor. What follows the anchor is never looked at."""
        tokens = history + [0] * ROWS
        features, ids = torch.cat(eagle.features(model, tokens, taps), -1)[None], torch.tensor([tokens])
        anchor, last = (torch.arange(len(tokens)) == len(history) - 1)[None], features[..., : LAYER["hidden_size"]]
        states, logits, *_ = drafter._backbone_forward(features, ids, anchor, last, 0 * ids, max_anchors=1)
        previous = torch.tensor([[history[-1]] * (1 + first) + drafts[:-1]])
        if kind == "dspark":
            logits = logits + drafter.markov_head.block_bias(prev_token_ids=previous, hidden_states=states)
        if kind == "dflash2":
            candidates, scores = drafter.candidate_selector.select(logits, states, previous)
            assert drafts == candidates.gather(2, scores.argmax(2, keepdim=True))[0, first:, 0].tolist()
        return logits[0, first:]

    params = greedy(8) if kind == "dflash2" else hot(8)
    assert worst_error(drafts_of(tmp_path, ROWS - first, params), reference) < TOLERANCE


def test_muse_glimmer(drafts_of, model, tmp_path):
    layer = {key: value for key, value in models.BASE.items() if key != "vocab_size"}
    config = transformers.MuseGlimmerAssistantConfig(
        **layer, pad_token_id=None, sliding_window=4, block_size=ROWS, mask_token_id=MASK, target_layer_ids=IDS
    )
    drafter = randomise(transformers.MuseGlimmerAssistantModel(config))
    drafter.save_pretrained(tmp_path)

    @torch.no_grad()
    def reference(history, drafts):
        given = inputs(model, history)
        cache = transformers.cache_utils.DFlashCache(config=config)
        cache.activate_past_recording()
        cache.set_previous_accepted_tokens(len(history) - 1)
        output = drafter(given["noise_embedding"], given["target_hidden"], cache=cache)
        return model.lm_head(output.last_hidden_state[0, 1:])

    assert worst_error(drafts_of(tmp_path, ROWS - 1), reference) < TOLERANCE
