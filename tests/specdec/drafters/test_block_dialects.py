"""Each published form of a block drafter drafts what a cache-free reference does."""

import json
from functools import partial
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import hal
from specdec.config import SpeculativeConfig
from specdec.drafters.registry import select_drafter
from specdec.models.checkpoint.files import Checkpoint
from specdec.models.context import BuildContext
from specdec.models.source import ModelSource
from tests.support import block
from tests.support.block import TOLERANCE, Block
from tests.support.eagle import drafting, edit_config, edit_tensors, hot, worst_error
from tests.support.models import random_prompts

PROMPT = random_prompts([1, 17])[1]
SHAPES = Path(__file__).parents[3] / "benchmarks" / "shapes"
deep_block = partial(Block, taps=(1, 3, 6))

VARIANTS = {
    "z-lab": ("zlab", deep_block()),
    "z-lab, a causal window, the last layer and biases": (
        "zlab",
        Block(taps=(8, 2), windows=(4, None), attention_bias=True),
    ),
    "z-lab, scales": ("zlab", deep_block(embedding_scale=3, logit_scale=0.5, logit_cap=1.5)),
    "z-lab, DFlash 2": ("zlab", deep_block("dflash2", windows=(4, 4), causal=False, logit_scale=0.5)),
    "specforge, DSpark": ("zlab", deep_block("dspark")),
    "specforge, gated": ("zlab", deep_block("dspark", markov="gated", confidence=None)),
    "deepspec": ("deepspec", Block("dspark", taps=(0, 4), own_tables=True, markov="rnn")),
    "deepspec, no Markov head": ("deepspec", deep_block("dspark", own_tables=True, markov=None, confidence="alone")),
    "muse-glimmer": ("muse", deep_block(windows=(5, 5), causal=False)),
    "jetspec": ("jetspec", deep_block(causal=True)),
    "speculators, a draft vocabulary": ("speculators", deep_block(draft_vocabulary=100, windows=(None, 9))),
    "speculators, next-token from one tap": ("speculators", Block(taps=(5,), next_token=True)),
    "speculators, DFlash 2": ("speculators", deep_block("dflash2", conv_taps=3, windows=(None, 9), causal=False)),
    "speculators, fill-in DSpark": ("speculators", deep_block("dspark", draft_vocabulary=100, next_token=False)),
}


@pytest.fixture
def error_of(make_llm, deep, deep_oracle, monkeypatch):
    """How far the engine's draft logits, with the drafter in `folder`, are from `drafter`'s."""
    drafts = block.watch_drafts(monkeypatch)

    def error_of(drafter, folder, **keys):
        drafts.clear()
        options = {"sanitize": False, "graph_config": {"mode": "none"}, "max_model_len": 32}
        llm = make_llm(deep, speculative_config=drafting(folder, drafter.drafts, **keys), **options)
        llm.generate(PROMPT, hot(4))
        return worst_error(drafts, partial(drafter.draft_logits, deep_oracle))

    return error_of


def spec_of(target, folder, dummy=False, **keys):
    source = ModelSource(Checkpoint(str(target)), dummy, None)
    return source, select_drafter(SpeculativeConfig(model=str(folder), **keys), source)


@pytest.mark.parametrize("name", VARIANTS)
def test_draft_logits(error_of, tmp_path, name):
    dialect, drafter = VARIANTS[name]
    assert error_of(drafter, drafter.save(tmp_path, dialect)) < TOLERANCE


def test_the_user_overrides_the_taps_and_the_rope_base(error_of, tmp_path):
    folder, meant = Block(taps=(2, 3, 4), theta=50).save(tmp_path), deep_block()
    assert error_of(meant, folder, feature_layers=[1, 3, 6], rope_theta=meant.theta) < TOLERANCE
    assert error_of(meant, folder, feature_layers=[1, 3, 6]) > 0.05


@pytest.mark.parametrize(("taps", "layers"), [((5,), 1), ((2, 4, 6), 3)])
def test_unnamed_taps_are_evenly_spaced(error_of, tmp_path, taps, layers):
    drafter = Block(taps=taps, windows=(None,) * layers)
    folder = edit_config(drafter.save(tmp_path, "zlab"), dflash_config={"mask_token_id": drafter.mask})
    assert error_of(drafter, folder) < TOLERANCE


def test_vllms_keys_for_a_window_everywhere(error_of, tmp_path):
    config = deep_block().config("zlab")
    nested = config["dflash_config"] | {"use_swa": True, "swa_window_size": 5}
    folder = edit_config(deep_block().save(tmp_path, "zlab"), dflash_config=nested)
    assert error_of(deep_block(windows=(5, 5), causal=False), folder) < TOLERANCE


def test_specforges_early_names(error_of, tmp_path):
    drafter = deep_block("dspark")
    config = drafter.config("zlab")["dflash_config"] | {"projector_type": "dspark"}
    folder = edit_config(drafter.save(tmp_path, "zlab"), architectures=["DFlashDraftModel"], dflash_config=config)
    heads = {name: each for name, each in load_file(folder / "model.safetensors").items() if "_head." in name}
    edit_tensors(folder, dict.fromkeys(heads) | {f"logit_head.{name}": each for name, each in heads.items()})
    assert error_of(drafter, folder, method="dspark") < TOLERANCE


@pytest.mark.parametrize("name", VARIANTS)
def test_the_config_alone_calls_for_the_same_tensors(deep, tmp_path, name):
    dialect, drafter = VARIANTS[name]
    drafter.save(tmp_path, dialect)

    def survey(dummy):
        sizes = []
        source, spec = spec_of(deep, tmp_path, dummy)
        context = BuildContext(hal.Ops(), torch.device("meta"), torch.float32, 0, sizes.append)
        spec.build(context, source.build(context))
        return spec.method, sizes, context.features.required

    stored = survey(False)
    (tmp_path / "model.safetensors").unlink()
    assert survey(True) == stored
    method, _, required = stored
    assert method == drafter.kind.removesuffix("2")
    assert ("bidirectional" in required, "candidates" in required) == (dialect != "jetspec", drafter.kind == "dflash2")


@pytest.mark.parametrize(
    ("kind", "drafts", "gigabytes"), [("dflash", 15, 3.6), ("dflash2", 15, 3.7), ("dspark", 16, 4.8)]
)
def test_the_published_shapes(kind, drafts, gigabytes):
    folder = SHAPES / f"qwen3-8b-{kind}"
    source, spec = spec_of(SHAPES / "qwen3-8b", folder, dummy=True)
    context = BuildContext(hal.Ops(), torch.device("meta"), torch.bfloat16, 0, lambda size: None)
    drafter = spec.build(context, source.build(context))
    assert (spec.adaptive, spec.depth, spec.depths[:2], spec.depths[-1]) == (True, 7, (0, 1), drafts)
    assert drafter.taps == (2, 10, 18, 26, 34)
    assert (drafter.reach(1), drafter.passes(drafts)) == (
        json.loads((folder / "config.json").read_text())["block_size"],
        1,
    )
    assert round(drafter.reads(drafts).weights / 1e9, 1) == gigabytes
