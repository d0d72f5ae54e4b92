"""What transformers' code cannot run here is refused from the config alone, in one line."""

import json
import re

import pytest
import torch
from transformers.models.granite import modeling_granite as granite

from specdec import LLM, SpecdecError
from specdec.models.families import read_family
from tests.support import catalogue, models

pytestmark = pytest.mark.slow

SMALL = {key: value for key, value in models.BASE.items() if key not in ("head_dim", "num_key_value_heads")}
RESCALED = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 4, "long_factor": [1.0] * 4}
RESCALED |= {"short_mscale": 1.0, "long_mscale": 1.3, "original_max_position_embeddings": 32}


@pytest.fixture
def refusal(tmp_path):
    """The folder has no weights, so any later refusal would be another."""

    def refuse(kind, **config):
        (tmp_path / "config.json").write_text(json.dumps({"model_type": kind} | config))
        with pytest.raises(SpecdecError) as raised:
            LLM(tmp_path, backend="cpu")
        assert "\n" not in str(raised.value)
        return str(raised.value)

    return refuse


@pytest.mark.parametrize(
    ("kind", "config", "reason"),
    [
        ("bert", {}, "it is an encoder, and only decoders"),
        ("modernbert", {"architectures": ["ModernBertForMaskedLM"]}, "It is an encoder, and only decoders"),
        ("t5", {"architectures": ["T5ForConditionalGeneration"]}, "it is an encoder-decoder model"),
        ("vit", {}, "no class that generates text"),
        ("phi3", {"architectures": ["Phi3ForSequenceClassification"]}, "does not generate text"),
        ("phi3", {"architectures": ["Own"], "auto_map": {"AutoModel": "own.Own"}}, "code in the checkpoint"),
        ("own", {"auto_map": {"AutoModel": "own.Own"}}, "does not know its model_type, 'own'"),
        ("mamba", {}, "paged attention cannot express"),
        ("deepseek_v32", {}, "paged attention cannot express"),
        ("bloom", SMALL, "in code of its own"),
        ("rwkv", {"num_hidden_layers": 2, "hidden_size": 32}, "paged attention cannot express|in code of its own"),
        ("granite", SMALL | {"is_causal": False}, "mask is neither causal nor"),
        ("granite", SMALL | {"rms_norm_eps": -100.0}, "all alike or not finite"),
        ("gemma2", SMALL | {"final_logit_softcapping": 0.0}, "all alike or not finite"),
        ("gemma2", SMALL | {"attn_logit_softcapping": -5.0}, "soft cap must be"),
        ("olmoe", SMALL | {"num_experts_per_tok": 0}, "experts for a token must be"),
        ("falcon_h1", {"time_step_limit": [0.0, {"__float__": "Infinity"}]}, "paged attention cannot express"),
        ("gpt2", {"n_layer": 10**9}, "num_hidden_layers must be"),
        ("granite", SMALL | {"intermediate_size": 10**12}, "The longest side of"),
        ("granite", SMALL | {"vocab_size": 10**12}, "vocab_size must be"),
    ],
)
def test_by_its_config(refusal, kind, config, reason):
    assert re.search(reason, refusal(kind, **config))


def _with_a_bias(eager):
    def attend(module, queries, keys, values, mask, **options):
        return eager(module, queries, keys, values, mask + 0.02 * torch.arange(keys.shape[2]), **options)

    return attend


def _with_another_scale(eager):
    return lambda *args, scaling, **options: eager(*args, scaling=1.02 * scaling, **options)


@pytest.mark.parametrize("change", [_with_a_bias, _with_another_scale])
def test_attention_that_differs_from_what_it_tells_the_interface(refusal, monkeypatch, change):
    monkeypatch.setattr(granite, "eager_attention_forward", change(granite.eager_attention_forward))
    assert "model.layers.0.self_attn would differ from the model's own forward pass" in refusal("granite", **SMALL)


def test_tokens_that_meet_outside_attention(refusal, monkeypatch):
    forward = granite.GraniteMLP.forward
    monkeypatch.setattr(granite.GraniteMLP, "forward", lambda self, x: forward(self, x + 0.01 * x.cumsum(1)))
    assert "model.layers.0 would differ" in refusal("granite", **SMALL)


def test_positions_that_attention_counts_for_itself(refusal, monkeypatch):
    """They would show only in a long prompt."""
    turn = granite.apply_rotary_pos_emb

    def turned(queries, *rest):
        return turn(queries * (1 + torch.arange(queries.shape[2])[:, None] // 1000), *rest)

    monkeypatch.setattr(granite, "apply_rotary_pos_emb", turned)
    assert "counts positions for itself" in refusal("granite", **SMALL)


def test_a_token_that_depends_on_the_furthest_position_in_the_batch(refusal, monkeypatch):
    forward = granite.GraniteRotaryEmbedding.forward

    def stretched(self, x, position_ids):
        return forward(self, x, position_ids / (1 + (position_ids.max() > 100)))

    monkeypatch.setattr(granite.GraniteRotaryEmbedding, "forward", stretched)
    assert "model.layers.0.self_attn would differ" in refusal("granite", **SMALL)


@pytest.mark.parametrize(
    ("term", "copies"),
    [
        (lambda x: torch.tensor(2.0, device=x.device), True),
        (lambda x: (torch.arange(32) / 2).to(x.device), True),
        (lambda x: torch.ones(32).type_as(x), True),
        (lambda x: torch.tensor(2.0).to(x.dtype), False),
        (lambda x: torch.ones(32, device=x.device).to(x.device), False),
    ],
)
def test_a_copy_from_the_host_is_kept_out_of_graphs(monkeypatch, term, copies):
    forward = granite.GraniteMLP.forward
    monkeypatch.setattr(granite.GraniteMLP, "forward", lambda self, x: forward(self, x) + term(x))
    found = read_family("m", SMALL | {"model_type": "granite"}).uncapturable
    assert found == ("copying a tensor from the host in GraniteMLP" if copies else None)


def test_a_mask_that_differs_only_far_away(refusal, monkeypatch):
    def near(request, head, query, key):
        return query - key < 5000

    create = granite.create_causal_mask
    monkeypatch.setattr(granite, "create_causal_mask", lambda **given: create(**given, and_mask_function=near))
    assert "mask is neither causal nor" in refusal("granite", **SMALL)


@pytest.mark.parametrize(
    ("kind", "changes", "limit"),
    [
        ("phi3", {}, 64),
        ("phimoe", {"head_dim": 8, "rope_parameters": RESCALED}, 32),
        ("llama4_text", {"attention_chunk_size": 32}, 32),
        ("llama4_text", {"floor_scale": 48}, 47),
    ],
    ids=["longrope", "its scale", "chunks", "temperature"],
)
def test_the_context_ends_where_the_model_would_change_its_ways(kind, changes, limit):
    config = (
        models.BASE | catalogue.GENERAL.get(kind, ("", {}))[1] | changes | {"model_type": kind, "pad_token_id": None}
    )
    assert read_family("m", config).arch.max_positions == limit
