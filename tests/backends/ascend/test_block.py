"""Block drafters and suffix lookup in whole graphs, on the emulator."""

import logging
from functools import partial

import pytest
import torch

import hal
from hal.conformance import CASES, Status, select
from specdec import LLM, SamplingParams, SpecdecError
from specdec.conformance.comparison import require_same
from specdec.sampling import MAX_LOGPROBS
from tests.support import block, models
from tests.support.eagle import drafting, worst_error
from tests.support.npu import emulated, kernels

SHAPE = {"head_dim": 64, "vocab_size": MAX_LOGPROBS, "max_position_embeddings": 256, "initializer_range": 0.15}
PROMPTS = models.random_prompts([5, 120, 9], vocabulary=MAX_LOGPROBS)  # the second crosses into another block
# With the target's noise and this much heat, even a random drafter is often right.
PARAMS = [
    SamplingParams(temperature=temperature, seed=3, max_tokens=count, logprobs=MAX_LOGPROBS)
    for temperature, count in [(0, 8), (6, 14), (6, 6)]
]
OPTIONS = {"backend": "ascend", "dtype": "float16", "max_num_seqs": 4, "graph_config": {"capture_sizes": [64]}}
ROUNDING = 0.04  # of float16 logits; any mis-wiring moves them by more
Block = partial(block.Block, vocabulary=MAX_LOGPROBS)


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return models.make_model(tmp_path_factory.mktemp("target"), "qwen3", **SHAPE)


@pytest.fixture(scope="module")
def plain(target):
    """Plain eager decoding with the reference ops, away from the emulator."""
    with LLM(target, backend=hal.Backend(), dtype="float16") as llm:
        return llm.generate(PROMPTS, PARAMS)


def stats_of_plain_output(target, plain, speculative_config):
    """Once it is known that each step was one draft graph and one target graph, with nothing on the AI CPU."""
    with emulated() as npu:
        streams = npu.streams
        with LLM(target, speculative_config=speculative_config, **OPTIONS) as llm:
            for actual, expected, params in zip(llm.generate(PROMPTS, PARAMS), plain, PARAMS, strict=True):
                require_same("Against plain decoding", actual.outputs[0], expected.outputs[0], params, torch.float16)
            stats = llm.stats()
            assert streams - npu.streams == sum(stats["graphs"].values()), "no graph is in pieces"
        assert npu.ai_cpu_ops == []
    assert (stats["eager_decode_steps"], stats["graph_replays"]) == (0, 2 * stats["decode_steps"])
    assert 0 < stats["accepted_tokens"] < stats["drafted_tokens"]
    return stats


def with_band(monkeypatch, change):
    """A CANN whose attention takes every call, and treats `change(before, after)` as the band of keys."""
    attend = kernels.attention._attend
    monkeypatch.setattr(kernels.attention, "_attend", lambda *given: attend(*given[:8], change(*given[8]), *given[9:]))


def causal_windows(before, after):
    return before, after if before > 2**30 else 0


@pytest.mark.parametrize(
    ("drafter", "k"),
    [
        (Block("dflash", windows=(None, 9)), 5),
        (Block("dflash2", windows=(None, 4), causal=False), 4),
        (Block("dspark", draft_vocabulary=MAX_LOGPROBS - 3), 3),
        pytest.param(Block("dflash", rows=32), 31, marks=pytest.mark.slow),
    ],
    ids=["dflash", "dflash2", "dspark", "32 rows"],
)
def test_a_block_is_drafted_in_one_graph(target, plain, tmp_path, monkeypatch, drafter, k):
    drafts = block.watch_drafts(monkeypatch)
    stats_of_plain_output(target, plain, drafting(drafter.save(tmp_path), k))
    assert {len(draft.tokens) for draft in drafts} == {min(k, 15)}
    assert worst_error(drafts, partial(drafter.draft_logits, models.oracle(target))) < ROUNDING


@pytest.mark.parametrize("share", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_suffix_lookup_is_one_graph(target, plain, share):
    config = {"method": "suffix", "num_speculative_tokens": 3, "share_across_requests": share}
    assert stats_of_plain_output(target, plain, config)["graphs"]["draft"]


@pytest.mark.slow
def test_lookup_joins_a_block_drafters_graph(target, plain, tmp_path):
    config = drafting(Block("dspark").save(tmp_path), 3, lookup=True)
    assert stats_of_plain_output(target, plain, config)["graphs"]["draft"]


@pytest.mark.slow
def test_a_tree_is_drafted_as_a_chain_and_that_is_said_once(target, plain, tmp_path, caplog):
    stats_of_plain_output(target, plain, drafting(Block().save(tmp_path), 3, tree_nodes=8))
    assert caplog.text.count("has no tree mask") == 1


@pytest.mark.parametrize("case", select(CASES, "bidirectional window !/float !real-"), ids=lambda case: case.name)
def test_the_reference_serves_where_a_window_only_looks_back(npu, monkeypatch, caplog, case):
    with_band(monkeypatch, causal_windows)
    with caplog.at_level(logging.INFO, "hal"):
        result = case.run(partial(hal.load_backend, "ascend"))
    assert result.status is Status.PASSED, result.trace or result.detail
    assert caplog.text.count("no bidirectional window") == 1
    assert npu.ai_cpu_ops == []


def test_a_kernel_that_is_always_causal_is_refused_at_load(npu, target, tmp_path, monkeypatch):
    with_band(monkeypatch, lambda before, after: (before, 0))
    with pytest.raises(SpecdecError, match="bidirectional attention of a block drafter"):
        LLM(target, speculative_config=drafting(Block().save(tmp_path)), **OPTIONS)
