"""DeepSeek-V3 and Qwen3.5 with MTP in whole graphs, at published head sizes, on the emulator."""

import logging

import pytest
import torch

from specdec import LLM, SamplingParams
from specdec.conformance.comparison import BOUND
from tests.support import models, mtp, published
from tests.support.eagle import worst_error
from tests.support.npu import emulated
from tests.support.npu.kernels import attention, delta

MAKERS = {"deepseek": published.make_deepseek, "qwen3.5": published.make_qwen35}
# One is wider than any verify pass, and one crosses into another block as it decodes.
PROMPTS = models.random_prompts([5, 40, 2, 125, 7, 3, 9, 4, 6], vocabulary=published.VOCABULARY)
GREEDY = SamplingParams(temperature=0, max_tokens=7, logprobs=2)
OPTIONS = {"backend": "ascend", "dtype": "bfloat16", "max_num_seqs": 9}
NARROW = {"backend_options": {"state_dtype": "bfloat16"}}
ROUNDING = BOUND[torch.bfloat16]


@pytest.fixture(scope="module", params=MAKERS)
def model(request, tmp_path_factory):
    """Its folder, the reference for its drafts, and its plain outputs on the emulator."""
    folder = tmp_path_factory.mktemp("published")
    reference = MAKERS[request.param](folder)
    with emulated(), LLM(folder, graph_config={"mode": "none"}, **OPTIONS) as llm:
        return folder, reference, llm.generate(PROMPTS, GREEDY)


def assert_same(outputs, expected):
    models.assert_same_up_to_a_tie(outputs, expected[: len(outputs)], ROUNDING / 4)


@torch.no_grad()
def test_plain_decoding_follows_transformers(model):
    folder, _, plain = model
    oracle = models.oracle(folder)
    for output in plain:
        prompt, sample = output.prompt_token_ids, output.outputs[0]
        logits = oracle(torch.tensor([prompt + sample.token_ids[:-1]]), logits_to_keep=len(sample.token_ids)).logits[0]
        for row, scores in zip(logits.log_softmax(-1), sample.logprobs, strict=True):
            assert [each.logprob for each in scores.values()] == pytest.approx(row[list(scores)].tolist(), abs=ROUNDING)
    assert len({token for tokens in models.token_ids(plain) for token in tokens}) > 2


@pytest.mark.slow
@pytest.mark.parametrize("k", [1, 2, 3])
def test_batches_of_one_to_nine_are_two_whole_graphs(model, monkeypatch, k):
    folder, reference, plain = model
    drafts, graphs = mtp.watch_drafts(monkeypatch), {"capture_sizes": [size * (1 + k) for size in (1, 4, 9)]}
    with emulated() as npu:
        streams = npu.streams
        with LLM(folder, speculative_config=mtp.drafting(k), graph_config=graphs, **OPTIONS) as llm:
            for batch in range(1, 10) if k == 2 else (1, 3, 9):
                drafts.clear()
                assert_same(llm.generate(PROMPTS[:batch], GREEDY), plain)
            stats = llm.stats()
            assert streams - npu.streams == sum(stats["graphs"].values()) == 18, "no graph is in pieces"
        assert npu.ai_cpu_ops == []
    assert (stats["eager_decode_steps"], stats["graph_replays"]) == (0, 2 * stats["decode_steps"])
    assert 0 < stats["accepted_tokens"] < stats["drafted_tokens"]
    assert worst_error(drafts, reference) < ROUNDING


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        [{"top_k": 2000, "top_p": 0.9}, {"top_p": 0.5, "repetition_penalty": 1.2}, {"top_k": 3}],
        [{"top_k": 20, "top_p": 0.95}, {"top_k": 128}, {"top_k": 3}],
    ],
    ids=["any options", "small top-k"],
)
def test_seeded_sampling_at_a_real_vocabulary(model, options):
    """The leaders are few, and this temperature spreads the rest of the mass over all other tokens."""
    params = [SamplingParams(temperature=0.5, seed=seed, max_tokens=5, **each) for seed, each in enumerate(options)]
    few = OPTIONS | {"graph_config": {"capture_sizes": [9]}}
    with emulated() as npu:
        with LLM(model[0], **OPTIONS | {"graph_config": {"mode": "none"}}) as llm:
            plain = models.token_ids(llm.generate(PROMPTS[:3], params))
        with LLM(model[0], speculative_config=mtp.drafting(2), **few) as llm:
            assert models.token_ids(llm.generate(PROMPTS[:3], params)) == plain
            assert llm.stats()["eager_decode_steps"] == 0
        assert npu.ai_cpu_ops == []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("heads", "old_cann", "mode", "whole"),
    [(3, False, "full", True), (32, True, "full_decode_only", True), (4, True, "full_decode_only", False)],
    ids=["heads are padded", "prompts are too wide", "too few heads"],
)
def test_latent_attention_goes_by_what_the_kernel_takes(tmp_path, monkeypatch, caplog, heads, old_cann, mode, whole):
    reference, drafts = published.make_deepseek(tmp_path, 128, heads), mtp.watch_drafts(monkeypatch)
    graphs = {"mode": mode, "capture_sizes": [6], "max_capture_size": 32}
    with caplog.at_level(logging.INFO, "hal"), emulated(old_cann=old_cann) as npu:
        streams = npu.streams
        with LLM(tmp_path, speculative_config=mtp.drafting(2), graph_config=graphs, **OPTIONS) as llm:
            npu.ran.clear()
            llm.generate(models.random_prompts([5, 40]), GREEDY)
            assert (streams - npu.streams == sum(llm.stats()["graphs"].values())) == whole
            assert (attention.NAME in npu.ran) == whole
    assert ("does not take" in caplog.text) != whole
    assert worst_error(drafts, reference) < ROUNDING


@pytest.mark.slow
@pytest.mark.parametrize(
    ("traits", "options", "state", "kernels"),
    [
        ({}, {}, "float32", {delta.CHUNKED}),
        ({"least_log_decay": -1}, {}, "float32", set()),
        ({}, NARROW, "bfloat16", {delta.RECURRENT, delta.CHUNKED}),
        ({}, NARROW | {"dtype": "float16"}, "float32", set()),
    ],
    ids=["default", "fast decay overflows", "asked for", "float16"],
)
def test_the_gated_delta_kernels_and_the_states_precision(
    tmp_path, monkeypatch, caplog, traits, options, state, kernels
):
    reference, drafts = published.make_qwen35(tmp_path, 128), mtp.watch_drafts(monkeypatch)
    options = OPTIONS | options | {"speculative_config": mtp.drafting(2), "graph_config": {"capture_sizes": [9]}}
    with caplog.at_level(logging.INFO, "hal"), emulated(**traits) as npu, LLM(tmp_path, **options) as llm:
        npu.ran.clear()
        llm.generate(models.random_prompts([5, 40]), GREEDY)
        assert npu.ran.keys() & {delta.RECURRENT, delta.CHUNKED} == kernels
    assert caplog.text.count("The gated delta state is") == caplog.text.count(f"state is {state}.") == 1
    assert worst_error(drafts, reference) < ROUNDING
