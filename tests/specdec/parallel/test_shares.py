"""Each rank's weights and arithmetic, with threads for ranks."""

from dataclasses import replace

import pytest
import torch

import hal
from specdec.config import SpeculativeConfig
from specdec.drafters.registry import select_drafter
from specdec.models import weights
from specdec.models.checkpoint import tensors
from specdec.models.checkpoint.files import Checkpoint
from specdec.models.sharding import Group
from specdec.models.source import ModelSource
from tests.support import deepseek, models
from tests.support.threads import answer, engine_on, on_threads

WIDE = {"hidden_size": 64, "intermediate_size": 512, "num_attention_heads": 8, "num_key_value_heads": 8}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 10}


@pytest.mark.parametrize(
    ("family", "config", "options"),
    [
        ("qwen2", {"tie_word_embeddings": True, "vocab_size": 130}, {}),
        ("qwen3", {"num_attention_heads": 8, "num_key_value_heads": 8}, {}),
        ("mistral", {"sliding_window": 4, "num_key_value_heads": 1}, {"load_format": "dummy"}),
        ("qwen3_moe", EXPERTS, {}),
        ("qwen3_moe", EXPERTS, {"load_format": "dummy"}),
        ("glm4_moe", deepseek.CONFIGS["glm4_moe"], {}),
        ("deepseek_v3", deepseek.CONFIGS["deepseek_v3"] | {"q_lora_rank": None, "attention_bias": True}, {}),
    ],
)
def test_every_rank_of_four_gets_one_ranks_logits(tmp_path, family, config, options):
    model = models.make_model(tmp_path, family, **config)
    tokens, logits = answer(engine_on(Group(), model, **options))
    for own_tokens, own_logits in on_threads(4, lambda group: answer(engine_on(group, model, **options))):
        assert own_tokens == tokens
        torch.testing.assert_close(own_logits, logits, atol=1e-10, rtol=0)


def test_a_rank_that_would_sample_or_draft_otherwise_goes_by_rank_0(tiny, tiny_draft):
    options = {"speculative_config": {"model": tiny_draft, "num_speculative_tokens": 2}}

    def work(group):
        engine = engine_on(group, tiny, **options)
        if group.rank:
            ops = engine.executor.worker.backend.ops
            sample, ops.sample = ops.sample, lambda *args: (sample(*args) + 1) % models.VOCABULARY
        return answer(engine)[0], engine.stats()["accepted_tokens"]

    expected = work(Group())
    assert expected[1]
    assert on_threads(2, work) == [expected] * 2


@pytest.mark.parametrize("size", [2, 4])
@pytest.mark.parametrize("name", ["dense", "deepseek"])
def test_a_rank_reads_and_holds_about_its_share(tmp_path, monkeypatch, name, size):
    if name == "dense":
        model, drafter = models.make_model(tmp_path, **WIDE), None
    else:
        model = deepseek.make_deepseek(tmp_path, own=True, moe_intermediate_size=128, **WIDE)
        drafter = SpeculativeConfig(method="mtp")
    read, take, counts = tensors._read, weights.Weights.take, {}

    def counted(kind, tensor, amount):
        counts[kind] = counts.get(kind, 0) + amount(tensor)
        return tensor

    monkeypatch.setattr(tensors, "_read", lambda *args: counted("read", read(*args), torch.numel))
    monkeypatch.setattr(
        weights.Weights,
        "take",
        lambda *args, **keys: counted("held", take(*args, **keys), lambda x: x.untyped_storage().nbytes()),
    )
    source, context = (
        ModelSource(Checkpoint(str(model))),
        weights.BuildContext(hal.Ops(), torch.device("cpu"), torch.float64, 1, int),
    )

    def totals(group):
        counts.clear()
        own = replace(context, group=group)
        select_drafter(drafter, source).build(own, source.build(own))
        return dict(counts)

    whole = totals(Group())
    for rank in range(size):
        for kind, amount in totals(Group(rank, size)).items():
            # What every rank holds is the norms and, in DeepSeek, the routers and the projections to the latents.
            assert 1 / size <= amount / whole[kind] < 1 / size + (0.002 if name == "dense" else 0.04), kind
