"""The head inside a Qwen3.5 checkpoint: its logits, its loading, and its place in the graphs."""

import itertools
import json
import shutil

import pytest
import torch
from safetensors.torch import save_file

from specdec import SamplingParams, SpecdecError
from specdec.engine.depth import DepthChooser
from tests.support import eagle, hybrids, models, mtp
from tests.support.eagle import TOLERANCE, hot, worst_error
from tests.support.engine import backend_with, greedy, step_of, worker_of
from tests.support.models import assert_greedy, random_prompts, token_ids
from tests.support.mtp import MtpHead, drafting

EAGER = {"sanitize": False, "graph_config": {"mode": "none"}}
FEW = {3: 50, 4: 50}  # between so few tokens, a random head's greedy drafts are often right


@pytest.fixture(scope="module")
def headless(tmp_path_factory):
    return models.add_tokenizer(hybrids.make_hybrid(tmp_path_factory.mktemp("headless"), "qwen3_5_text"))


@pytest.fixture(scope="module")
def head(headless):
    return MtpHead(headless)


@pytest.fixture(scope="module")
def target(headless, head, tmp_path_factory):
    return head.save_in(shutil.copytree(headless, tmp_path_factory.mktemp("mtp") / "model"))


@pytest.fixture(scope="module")
def oracle(headless):
    return models.oracle(headless)


@pytest.fixture
def copy(target, tmp_path):
    return shutil.copytree(target, tmp_path / "model")


@pytest.fixture
def drafts(monkeypatch):
    return mtp.watch_drafts(monkeypatch)


@pytest.mark.parametrize(
    ("mode", "k", "overlap"),
    [("none", 1, False), ("full_decode_only", 6, True), ("full", 3, False)],
)
def test_draft_logits_after_rejections_chunks_and_preemptions(
    make_llm, target, head, oracle, drafts, backend_name, mode, k, overlap
):
    options = {"block_size": 4, "num_blocks": 12, "max_model_len": 32, "max_num_seqs": 2, "max_num_batched_tokens": 14}
    options["graph_config"] = {"mode": mode, "capture_sizes": [2 + 2 * k]}
    if overlap:
        options["backend"] = backend_with(backend_name, overlap=True)
    llm = make_llm(target, speculative_config=drafting(k), **options)
    prompts, params = random_prompts([1 + k, 19, 16]), [hot(None, seed) for seed in range(3)]
    plain = make_llm(target, max_model_len=32, **EAGER)
    assert token_ids(llm.generate(prompts, params)) == token_ids(plain.generate(prompts, params))
    drafts[:] = [draft for draft in drafts if len(draft.history) + k <= 32]  # others reach past their blocks
    assert worst_error(drafts, head.of_text(oracle)) < TOLERANCE
    stats = llm.stats()
    assert stats["preemptions"] and 0 < stats["accepted_tokens"] < stats["drafted_tokens"]
    assert stats["eager_decode_steps"] == (stats["decode_steps"] if mode == "none" else 0)


def test_all_draft_steps_are_one_graph_on_the_buffers_that_ngram_uses(make_llm, target):
    options = {"sanitize": False, "graph_config": {"mode": "full_decode_only"}}
    llm, ngram = (make_llm(target, speculative_config=drafting(5, method=each), **options) for each in ("mtp", "ngram"))
    llm.generate(random_prompts([5]), greedy(9))
    assert llm.stats()["graph_replays"] == 2 * llm.stats()["decode_steps"] > 0
    assert llm.stats()["static_buffer_bytes"] == ngram.stats()["static_buffer_bytes"]


def test_draft_logits_are_right_again_after_steps_with_no_drafts(make_llm, target, head, oracle, drafts, monkeypatch):
    wishes = itertools.cycle([3, 0, 1, 0, 0, 0, 3])
    monkeypatch.setattr(DepthChooser, "choose", lambda self, requests, allowed, *_: next(wishes))
    llm = make_llm(target, sanitize=False, speculative_config=drafting("auto"))
    llm.generate(random_prompts([9, 4]), hot(20))
    assert worst_error(drafts, head.of_text(oracle)) < TOLERANCE


def test_batches_of_one_to_nine_and_steps_over_the_largest_graph(make_llm, target, oracle):
    graphs = {"capture_sizes": [4, 8, 16, 32]}
    llm = make_llm(target, sanitize=False, speculative_config=drafting(), graph_config=graphs, max_num_seqs=9)
    prompts, params = random_prompts(range(2, 11)), greedy(10, logit_bias=FEW)
    plain = token_ids(make_llm(target, **EAGER).generate(prompts, params))
    for size in (1, 2, 3, 4, 5, 9, 6, 7, 8):
        eager = llm.stats()["eager_decode_steps"]
        assert token_ids(llm.generate(prompts[:size], params)) == plain[:size]
        assert (llm.stats()["eager_decode_steps"] > eager) == (size == 9)
    stats = llm.stats()
    assert stats["accepted_per_position"][2] > 0
    assert stats["drafted_per_position"][0] > stats["accepted_per_position"][0] > stats["accepted_per_position"][2]
    for output in llm.generate(prompts, greedy(6)):
        assert_greedy(oracle, output.prompt_token_ids, output.outputs[0].token_ids)
    assert llm.stats()["graphs"] == stats["graphs"], "no capture once each size has one"


def test_a_long_prompt_joins_six_decodes_within_the_token_budget(make_llm, target, monkeypatch):
    llm = make_llm(target, sanitize=False, speculative_config=drafting(), max_num_batched_tokens=32)
    runner, sizes = worker_of(llm).runner, []
    submit = runner.submit

    def counted(plan):
        decodes = len(plan.decode_slots)
        sizes.append((decodes * (1 + plan.depth) + sum(chunk.count for chunk in plan.prefills), decodes))
        return submit(plan)

    monkeypatch.setattr(runner, "submit", counted)
    prompts = random_prompts([3, 4, 5, 4, 3, 5, 100])
    assert token_ids(llm.generate(prompts, hot(20))) == token_ids(make_llm(target, **EAGER).generate(prompts, hot(20)))
    assert max(sizes) == (32, 6)


def test_a_probes_drafts_outlast_rounds_of_long_prompts_and_a_seed_outlasts_traffic(make_llm, target, drafts):
    llm = make_llm(target, sanitize=False, speculative_config=drafting(), block_size=4, num_blocks=33, max_num_seqs=3)
    probe, rounds = random_prompts([9])[0], []
    for turn in range(20):
        drafts.clear()
        (output,) = llm.generate(probe, hot(8, seed=7))
        rounds.append((output.outputs[0], torch.stack([draft.logits for draft in drafts])))
        llm.generate(random_prompts([60, 57], seed=turn), hot(2))
    for sample, logits in rounds:
        assert sample == rounds[0][0] and sample.accepted_tokens
        torch.testing.assert_close(logits, rounds[0][1])
    *_, amid, other = llm.generate([*random_prompts([5, 8]), probe, probe], [hot(8, seed) for seed in (1, 2, 7, 8)])
    assert amid.outputs[0].token_ids == rounds[0][0].token_ids != other.outputs[0].token_ids


def test_logprobs_of_accepted_corrected_and_bonus_tokens(make_llm, target, oracle):
    llm = make_llm(target, sanitize=False, speculative_config=drafting())
    (output,) = llm.generate(random_prompts([6]), SamplingParams(temperature=6, seed=1, max_tokens=30, logprobs=3))
    sample = output.outputs[0]
    expected = oracle(torch.tensor([output.prompt_token_ids + sample.token_ids])).logits[0, 5:-1].log_softmax(-1)
    for found, token, row in zip(sample.logprobs, sample.token_ids, expected.tolist(), strict=True):
        assert token in found and all(abs(entry.logprob - row[at]) < TOLERANCE for at, entry in found.items())
    assert 0 < sample.accepted_tokens < sample.drafted_tokens


@pytest.mark.parametrize("own", [False, True])
def test_a_head_keeps_its_own_embedding_and_output_and_else_shares_the_targets(make_llm, copy, oracle, drafts, own):
    (head := MtpHead(copy, own)).save_in(copy)
    llm = make_llm(copy, speculative_config=drafting(), **EAGER)
    llm.generate(random_prompts([7]), hot(6))
    assert worst_error(drafts, head.of_text(oracle)) < TOLERANCE
    assert (step_of(llm).drafter._head.embedding is step_of(llm).model.embedding) != own


def test_the_first_of_several_layers_serves_every_step(make_llm, copy, head, oracle, drafts):
    eagle.edit_tensors(copy, {f"mtp.layers.1.{name}": t + 1 for name, t in head.layers[0].state_dict().items()})
    with pytest.raises(SpecdecError, match=r"does not call for: mtp\.layers\.1"):
        make_llm(copy, speculative_config=drafting())
    llm = make_llm(eagle.edit_config(copy, mtp_num_hidden_layers=2), speculative_config=drafting(), **EAGER)
    llm.generate(random_prompts([7]), hot(6))
    assert worst_error(drafts, head.of_text(oracle)) < TOLERANCE


def test_the_head_is_found_where_no_method_or_model_is_named(make_llm, target, headless):
    def drafter(folder, config):
        return make_llm(folder, speculative_config=config, **EAGER).stats()["drafter"]

    assert [drafter(target, config) for config in ({}, {"num_speculative_tokens": 2}, None)] == ["mtp", "mtp", None]
    assert drafter(headless, {}) is None
    assert drafter(target, {"model": target}) == drafter(target, {"method": "qwen3_next_mtp"}) == "mtp"


def test_a_model_saved_without_its_head_borrows_the_originals(make_llm, headless, target, head, oracle, drafts):
    make_llm(headless, speculative_config=drafting(model=target), **EAGER).generate(random_prompts([7]), hot(6))
    assert worst_error(drafts, head.of_text(oracle)) < TOLERANCE


def test_only_the_shards_with_the_borrowed_head_are_needed(make_llm, headless, head, oracle, drafts, tmp_path):
    shutil.copy(headless / "config.json", tmp_path)
    save_file(tensors := {f"mtp.{name}": x for name, x in head.state_dict().items()}, tmp_path / "2.safetensors")
    where = {"lm_head.weight": "1.safetensors"} | dict.fromkeys(tensors, "2.safetensors")
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": where}))
    make_llm(headless, speculative_config=drafting(model=tmp_path), **EAGER).generate(random_prompts([7]), hot(6))
    assert worst_error(drafts, head.of_text(oracle)) < TOLERANCE


def test_dummy_weights_have_a_head_whose_reads_are_counted(make_llm, headless, head, tmp_path):
    shutil.copy(headless / "config.json", tmp_path)
    plain, llm = (make_llm(tmp_path, load_format="dummy", speculative_config=c, **EAGER) for c in (None, drafting()))
    assert token_ids(llm.generate(random_prompts([7]), hot())) == token_ids(plain.generate(random_prompts([7]), hot()))
    config = json.loads((tmp_path / "config.json").read_text())
    matrices = sum(p.numel() for p in head.parameters() if p.ndim == 2) + config["vocab_size"] * config["hidden_size"]
    assert llm.stats()["step_bytes"]["weights"] - plain.stats()["step_bytes"]["weights"] == 3 * 4 * matrices


def test_each_missing_tensor_is_named(make_llm, copy, head):
    for name, tensor in head.state_dict().items():
        eagle.edit_tensors(copy, {f"mtp.{name}": None})
        with pytest.raises(SpecdecError, match=f"missing the tensor mtp.{name}"):
            make_llm(copy, speculative_config=drafting())
        eagle.edit_tensors(copy, {f"mtp.{name}": tensor})


def test_a_checkpoint_with_no_head_is_refused_with_the_cause(make_llm, headless, tiny, target):
    with pytest.raises(SpecdecError, match=r"no MTP head: it lacks the tensors mtp\.\*"):
        make_llm(headless, speculative_config=drafting())
    with pytest.raises(SpecdecError, match=r"architecture of .* has no MTP head"):
        make_llm(tiny, speculative_config=drafting())
    with pytest.raises(SpecdecError, match="rope_theta is for the eagle, eagle3, dflash or dspark method, not for mtp"):
        make_llm(target, speculative_config=drafting(rope_theta=5))
