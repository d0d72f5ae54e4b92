"""Each published form of a head drafts what a cache-free reference does."""

import json
import logging
import shutil
from dataclasses import replace
from functools import partial

import pytest
import torch
import transformers
from safetensors.torch import load_file

import hal
from specdec import LLM
from specdec.config import SpeculativeConfig
from specdec.drafters.registry import select_drafter
from specdec.models.checkpoint.files import Checkpoint
from specdec.models.context import BuildContext
from specdec.models.source import ModelSource
from tests.support import eagle
from tests.support.eagle import TAPS_KEY, TOLERANCE, Head, drafting, edit_config, edit_tensors, hot, worst_error
from tests.support.engine import greedy, step_of
from tests.support.models import VOCABULARY, random_prompts, token_ids

PROMPT = random_prompts([1, 17])[1]
USUAL_TAPS = (2, 4, 5)
first = partial(Head, version=1, own_head=False)

VARIANTS = {
    "original": ("safeailab", Head(taps=USUAL_TAPS)),
    "original, qwen3 layer": ("safeailab", Head(taps=USUAL_TAPS, qk_norm=True, own_embedding=True)),
    "specforge": ("specforge", Head()),
    "specforge, a norm for each tap": ("specforge", Head(fc_norm=True, norm_output=True)),
    "specforge, biases": ("specforge", Head(attention_bias=True, fc_bias=True, qk_norm=True)),
    "specforge, no taps": ("specforge", Head(taps=None)),
    "specforge, narrower than the target": ("specforge", Head(hidden=24, own_embedding=True, fc_norm=True)),
    "speculators": ("speculators", Head(own_embedding=True)),
    "speculators, as it trains": (
        "speculators",
        Head(norm_before_fc=True, norm_before_residual=True, norm_output=True, windows=(5,)),
    ),
    "speculators, three layers": ("speculators", Head(windows=(None, 4, None), qk_norm=True)),
    "speculators, two taps from the embeddings on": ("speculators", Head(taps=(0, 7))),
    "speculators, some of the target's head": ("speculators", Head(own_head=False)),
    "speculators, all of the target's head": ("speculators", Head(own_head=False, draft_vocabulary=VOCABULARY)),
    "eagle-1": ("safeailab", first(fc_bias=True, own_embedding=True)),
    "eagle-1, qkv bias and two layers": ("safeailab", first(attention_bias=True, windows=(None, None))),
    "eagle-1, speculators": ("speculators", first(fc_bias=True)),
    "eagle-1, speculators with norms": ("speculators", first(layernorms=True, own_head=True)),
}


@pytest.fixture
def error_of(make_llm, deep, deep_oracle, drafts):
    """How far the engine's draft logits, with the head in `folder`, are from `head`'s."""

    def error_of(head, folder, **keys):
        drafts.clear()
        make_llm(deep, speculative_config=drafting(folder, **keys)).generate(PROMPT, hot(5))
        return worst_error(drafts, partial(head.draft_logits, deep_oracle))

    return error_of


@pytest.mark.parametrize(("dialect", "head"), VARIANTS.values(), ids=VARIANTS)
def test_variants_are_recognised_and_draft_as_the_reference_does(error_of, tmp_path, dialect, head):
    assert error_of(head, head.save(tmp_path, dialect)) < TOLERANCE


@pytest.mark.parametrize(
    ("keys", "change"),
    [
        ({"rope_theta": 50}, {"theta": 50}),
        ({"norm_output": True}, {"norm_output": True}),
        ({"feature_layers": [5, 0, 2]}, {"taps": (0, 2, 5)}),
    ],
    ids=str,
)
def test_overrides_beat_the_checkpoint(error_of, drafts, deep_oracle, tmp_path, keys, change):
    stated = Head()
    assert error_of(replace(stated, **change), stated.save(tmp_path), **keys) < TOLERANCE
    assert worst_error(drafts, partial(stated.draft_logits, deep_oracle)) > 0.1


@pytest.mark.parametrize(
    ("config", "theta"),
    [
        ({"rope_theta": None}, 10_000),
        ({"rope_theta": None, "rope_parameters": {"sliding_attention": {"rope_theta": 70}}}, 70),
    ],
    ids=["absent", "by kind of layer"],
)
def test_the_rope_base_is_the_heads_own(error_of, tmp_path, config, theta):
    head = Head(theta=theta)
    assert error_of(head, edit_config(head.save(tmp_path, "specforge"), **config)) < TOLERANCE


@pytest.mark.parametrize("used", [True, False])
def test_a_qwen_style_window_counts_only_when_switched_on(error_of, tmp_path, used):
    folder = edit_config(Head().save(tmp_path, "specforge"), sliding_window=4, use_sliding_window=used)
    assert error_of(Head(windows=(4 if used else None,)), folder) < TOLERANCE


def test_a_speculators_config_with_no_word_on_the_residual_norms_it(error_of, tmp_path):
    folder = edit_config(Head().save(tmp_path), norm_before_residual=None)
    assert error_of(Head(norm_before_residual=True), folder) < TOLERANCE


def test_d2t_is_ignored_with_a_full_vocabulary(error_of, tmp_path):
    head = Head(draft_vocabulary=VOCABULARY)
    folder = edit_tensors(head.save(tmp_path, "specforge"), {"d2t": torch.full([VOCABULARY], 999)})
    assert error_of(head, edit_config(folder, draft_vocab_size=None)) < TOLERANCE


def test_a_pickle_from_before_the_zip_format(error_of, tmp_path):
    head = first()
    path = head.save(tmp_path, "safeailab") / "pytorch_model.bin"
    torch.save(head.tensors, path, _use_new_zipfile_serialization=False)
    assert error_of(head, tmp_path) < TOLERANCE


def test_drafts_are_the_targets_ids(make_llm, deep, drafts, tmp_path):
    head = Head(draft_vocabulary=20)
    make_llm(deep, speculative_config=drafting(head.save(tmp_path))).generate(PROMPT, greedy(6))
    assert [each.tokens for each in drafts] == [head.ids[each.logits.argmax(-1)].tolist() for each in drafts]
    assert max(token for each in drafts for token in each.tokens) >= 20


@pytest.mark.parametrize(("declared", "taps"), [([1, 3, 6], (1, 3, 6)), (None, USUAL_TAPS)])
def test_the_head_gets_the_declared_taps_and_the_next_tokens(
    make_llm, deep, deep_oracle, tmp_path, monkeypatch, caplog, declared, taps
):
    folder = edit_config(Head().save(tmp_path), **{TAPS_KEY: declared})
    llm = make_llm(deep, speculative_config=drafting(folder), max_num_batched_tokens=32, graph_config={"mode": "none"})
    head, features, embedded = step_of(llm).drafter._head, [], []
    merge, enter = head.merge, head.enter
    monkeypatch.setattr(head, "merge", lambda given: features.append(torch.cat(given, 1).cpu()) or merge(given))
    monkeypatch.setattr(head, "enter", lambda given, *rest: embedded.append(given.cpu()) or enter(given, *rest))
    prompt = random_prompts([1, 40])[1]["prompt_token_ids"]
    (output,) = token_ids(llm.generate({"prompt_token_ids": prompt}, greedy(1)))

    assert [len(chunk) for chunk in features] == [32, 8]
    expected = torch.cat(eagle.features(deep_oracle, prompt, taps), 1)
    torch.testing.assert_close(torch.cat(features), expected, atol=TOLERANCE, rtol=0)
    assert torch.equal(torch.cat(embedded), deep_oracle.model.embed_tokens.weight[prompt[1:] + output])
    warnings = [record.message for record in caplog.records if record.levelno == logging.WARNING]
    assert [str(list(taps)) in message for message in warnings] == ([] if declared else [True])
    assert len(llm.stats()["accepted_per_position"]) == 3


@torch.no_grad()
def test_eagle1_matches_a_transformers_layer_without_its_norms(make_llm, deep, deep_oracle, drafts, tmp_path):
    head = first(fc_bias=True)
    config = json.loads((head.save(tmp_path, "safeailab") / "config.json").read_text())
    config["rope_scaling"] = {"type": "linear", "factor": 3.0}
    body = transformers.LlamaModel(transformers.LlamaConfig(**config))
    edit_config(tmp_path, rope_scaling={"type": "linear", "factor": 3.0})
    body.norm = body.layers[0].input_layernorm = body.embed_tokens = torch.nn.Identity()
    body.load_state_dict({name: tensor for name, tensor in head.tensors.items() if name.startswith("layers.")})

    def reference(history, tokens):
        (hidden,) = eagle.features(deep_oracle, history[:-1], None)
        for step in range(len(tokens)):
            both = torch.cat([deep_oracle.model.embed_tokens(torch.tensor(history[1:] + tokens[:step])), hidden], 1)
            fused = both @ head.tensors["fc.weight"].T + head.tensors["fc.bias"]
            hidden = torch.cat([hidden, body(inputs_embeds=fused[None]).last_hidden_state[0, -1:]])
        return deep_oracle.lm_head(hidden[-len(tokens) :])

    make_llm(deep, speculative_config=drafting(tmp_path, method="eagle")).generate(PROMPT, hot(5))
    assert worst_error(drafts, reference) < TOLERANCE


@pytest.mark.parametrize("head", [first(), Head(own_head=False)], ids=["eagle", "eagle3"])
def test_what_the_file_lacks_is_shared_and_not_copied(make_llm, deep, tmp_path, head):
    step = step_of(make_llm(deep, speculative_config=drafting(head.save(tmp_path))))
    assert step.drafter._head.embedding is step.model.embedding
    assert step.drafter._head._head is step.model.head


@pytest.mark.parametrize(("stated", "asked", "used"), [(None, None, 3), (4, None, 4), (4, 2, 2)])
def test_the_checkpoint_gives_the_first_depth(make_llm, deep, tmp_path, stated, asked, used):
    section = stated and {"proposal_methods": [{"proposal_type": "greedy", "speculative_tokens": stated}]}
    folder = edit_config(Head().save(tmp_path), speculators_config=section)
    llm = make_llm(deep, speculative_config={"model": folder, "num_speculative_tokens": asked})
    llm.generate(PROMPT, greedy(2))
    assert llm.stats()["steps_per_depth"][used] == llm.stats()["decode_steps"] == 1


@pytest.mark.parametrize(("dialect", "head"), VARIANTS.values(), ids=VARIANTS)
def test_dummy_weights_need_only_the_configs(make_llm, deep, tmp_path, dialect, head):
    target, folder = tmp_path / "target", tmp_path / "head"
    for source, bare in ((deep, target), (head.save(tmp_path / "whole", dialect), folder)):
        bare.mkdir()
        shutil.copy(source / "config.json", bare)
    untold = "eagle" if (head.version, dialect) == (1, "safeailab") else None  # its config is a plain model's
    options = {"speculative_config": drafting(folder, method=untold), "graph_config": {"mode": "none"}}
    llm = make_llm(target, load_format="dummy", **options)
    llm.generate(PROMPT, greedy(3))
    assert llm.stats()["drafter"] == {1: "eagle", 3: "eagle3"}[head.version]
    assert llm.stats()["drafted_tokens"] > 0


def test_llama_3_1_8bs_head_has_its_published_size(tmp_path):
    shared = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "hidden_size": 4096, "vocab_size": 128256}
    shared |= {"intermediate_size": 14336, "num_attention_heads": 32, "num_key_value_heads": 8}
    for name, own in (
        ("target", {"num_hidden_layers": 32}),
        ("head", {"num_hidden_layers": 1, "draft_vocab_size": 32000}),
    ):
        (tmp_path / name).mkdir()
        (tmp_path / name / "config.json").write_text(json.dumps(shared | own))
    target, sizes = ModelSource(Checkpoint(str(tmp_path / "target")), dummy=True), []
    spec = select_drafter(SpeculativeConfig("eagle3", str(tmp_path / "head")), target)
    context = BuildContext(hal.Ops(), torch.device("meta"), torch.float32, 0, lambda size: None)
    drafter = spec.build(replace(context, on_take=sizes.append), target.build(context))
    assert drafter.taps == (2, 16, 29)
    attention, mlp = (4096 + 2 * 1024) * 8192 + 4096 * 4096, 3 * 14336 * 4096
    assert sum(sizes) / context.dtype.itemsize == attention + mlp + 3 * 4096 * 4096 + 32000 * 4096 + 4 * 4096


def test_a_half_precision_file_loads_in_the_engines_type(deep, backend_name, tmp_path):
    folder = Head().save(tmp_path)
    stored = load_file(folder / "model.safetensors")
    edit_tensors(folder, {name: tensor.bfloat16() for name, tensor in stored.items() if tensor.is_floating_point()})
    with LLM(deep, backend=backend_name, dtype="float16", speculative_config=drafting(folder), max_num_seqs=1) as llm:
        llm.generate(PROMPT, hot(20))
        assert llm.stats()["accepted_tokens"] > 0
