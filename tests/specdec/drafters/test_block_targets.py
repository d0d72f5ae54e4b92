"""Block drafters under each kind of target, quantized, on other backends, and shared among ranks."""

from functools import partial

import pytest
import torch

from specdec import LLM
from tests.support import block, deepseek, hybrids, parallel, quantized, traffic, vision
from tests.support.block import KINDS, TOLERANCE, Block
from tests.support.eagle import drafting, hot, worst_error
from tests.support.engine import mixers_of, step_of
from tests.support.models import make_model, oracle, random_prompts, token_ids
from tests.support.npu import emulated

EAGER = {"sanitize": False, "graph_config": {"mode": "none"}}
PROMPTS, PARAMS = random_prompts([5, 21]), [hot(10, seed) for seed in range(2)]
slow = partial(pytest.param, marks=pytest.mark.slow)


@pytest.fixture
def drafts(monkeypatch):
    return block.watch_drafts(monkeypatch)


@pytest.fixture
def run(make_llm):
    """In chunks and graphs, with the output of plain decoding."""

    def run(target, config, prompts=PROMPTS, **options):
        graphs = {"mode": "full_decode_only", "capture_sizes": [8]}
        sizes = {"max_num_seqs": 2, "max_num_batched_tokens": 14}
        llm = make_llm(target, sanitize=False, speculative_config=config, graph_config=graphs, **sizes, **options)
        expected = make_llm(target, **EAGER, **options).generate(prompts, PARAMS)
        assert token_ids(llm.generate(prompts, PARAMS)) == token_ids(expected)
        assert llm.stats()["eager_decode_steps"] == 0 < llm.stats()["accepted_tokens"]
        return llm

    return run


@pytest.mark.parametrize(
    ("make", "kind"),
    [
        (partial(hybrids.make_hybrid, family="qwen3_5_text"), "dflash"),
        (deepseek.make_deepseek, "dspark"),
        slow(partial(hybrids.make_hybrid, family="jamba"), "dflash2"),
        slow(partial(make_model, family="mistral", sliding_window=6, tie_word_embeddings=True), "dflash"),
    ],
    ids=["qwen3.5", "deepseek", "jamba", "window, tied"],
)
def test_other_layers_in_the_target(run, drafts, tmp_path, make, kind):
    target, drafter = make(tmp_path / "target"), Block(kind, top_k=80)
    run(target, drafting(drafter.save(tmp_path / "drafter")))
    assert worst_error(drafts, partial(drafter.draft_logits, oracle(target))) < TOLERANCE


@pytest.mark.slow
def test_under_images_a_position_is_still_an_index(run, drafts, tmp_path):
    target, drafter = vision.make_vision(tmp_path / "target", "qwen3_vl"), Block(taps=(0, 1, 2))
    prompts, seeing = [vision.prompt([1], 1, (4, 4), 2), vision.prompt([2], 9, (3, 5), 1)], vision.Oracle(target)
    run(target, drafting(drafter.save(tmp_path / "drafter")), prompts)

    def reference(history, tokens):
        taps = seeing.find(prompts, history).taps
        states = drafter.states_from([taps[tap][:-1] for tap in drafter.taps], seeing.trunk.embed_tokens, history)
        return drafter.logits_from(states, seeing.model.lm_head, history, tokens)

    assert worst_error(drafts, reference) < TOLERANCE


@pytest.mark.parametrize("kind", ["dspark", slow("dflash2")])
def test_a_quantized_target_and_drafter_draft_as_their_values_do(make_llm, drafts, tmp_path, kind):
    target, drafter = make_model(tmp_path / "target", **quantized.SIZES), Block(kind, hidden=64)
    targets = quantized.quantize(target, tmp_path / "t", "fp8-channel")
    folders = quantized.quantize(
        drafter.save(tmp_path / "drafter"),
        tmp_path / "d",
        "fp8-channel",
        lambda name: any(part in name for part in ("_proj.", "fc.", "kernel_projection", "markov_w2")),
    )
    runs = []
    for model, folder in zip(targets, folders, strict=True):
        options = {"backend": traffic.quantized_backend(False), "graph_config": {"mode": "none"}}
        llm = make_llm(model, speculative_config=drafting(folder), **options)
        llm.generate(PROMPTS[0], hot(3))
        held = bool(mixers_of(step_of(llm).drafter)[0]._qkv.layers[0].quantization)
        runs.append((held, [each.logits for each in drafts]))
        drafts.clear()
    assert [held for held, _ in runs] == [True, False]
    torch.testing.assert_close(runs[0][1], runs[1][1], rtol=0, atol=TOLERANCE)


@pytest.mark.parametrize("kind", KINDS)
def test_a_drafter_is_quantized_as_it_loads(make_llm, drafts, tmp_path, kind):
    target, drafter = make_model(tmp_path / "target", **quantized.SIZES), Block(kind, hidden=64)
    config = drafting(drafter.save(tmp_path / "drafter"), quantization="int8")
    make_llm(target, speculative_config=config, **EAGER).generate(PROMPTS[0], hot(3))
    assert TOLERANCE < worst_error(drafts, partial(drafter.draft_logits, oracle(target))) < 0.8


@pytest.mark.parametrize("kind", ["dflash", slow("dflash2"), slow("dspark")])
def test_on_the_emulated_ascend_backend(drafts, tmp_path, kind):
    config = {"head_dim": block.HEAD_SIZE, "max_position_embeddings": 256, "initializer_range": 0.1}
    target, drafter = make_model(tmp_path / "target", **config), Block(kind, top_k=80)
    options = {"dtype": "float16", "max_num_seqs": 3, "max_num_batched_tokens": 64}
    options["graph_config"] = {"mode": "full_decode_only", "capture_sizes": [12]}
    options["speculative_config"] = drafting(drafter.save(tmp_path / "drafter"))
    with emulated() as npu, LLM(target, backend="ascend", **options) as llm:
        llm.generate(random_prompts([7, 119]), [hot(16, seed) for seed in range(2)])
        stats, on_its_cpu = llm.stats(), list(npu.ai_cpu_ops)
    assert worst_error(drafts, partial(drafter.draft_logits, oracle(target))) < 0.1
    assert 0 < stats["accepted_tokens"] < stats["drafted_tokens"]
    assert (stats["eager_decode_steps"], on_its_cpu) == (0, [])


@pytest.mark.slow
@pytest.mark.parametrize(
    "drafter",
    [Block("dflash2", attention_bias=True), Block("dspark", draft_vocabulary=101, own_tables=True)],
    ids=["dflash2", "dspark"],
)
def test_two_ranks(tiny, tiny_oracle, drafts, tmp_path, monkeypatch, drafter):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    runs, config = [], drafting(str(drafter.save(tmp_path)))
    for ranks in (1, 2):
        drafts.clear()
        with LLM(tiny, speculative_config=config, tensor_parallel_size=ranks, **parallel.OPTIONS) as llm:
            runs.append(parallel.summary(llm.generate(PROMPTS, PARAMS)))
    assert runs[0] == runs[1]
    assert worst_error(drafts, partial(drafter.draft_logits, tiny_oracle)) < TOLERANCE
