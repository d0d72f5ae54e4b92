"""Heads under a vision target. Right text proves nothing here, so their logits meet cache-free references."""

import shutil

import pytest
import torch

from specdec import LLM
from tests.support import eagle, mtp, vision
from tests.support.eagle import TOLERANCE, Head, hot, worst_error
from tests.support.engine import backend_with, cache_of, engine_of, greedy, step_of
from tests.support.models import token_ids
from tests.support.npu import emulated
from tests.support.vision import picture, prompt

EAGER = {"sanitize": False, "graph_config": {"mode": "none"}}
# In chunks of 14, the second has an edge just before an image and one inside it, and it ends with another.
PROMPTS = [prompt([1], 1, (4, 4), 2), prompt([2], 13, (3, 5), 1, (2, 1), seed=1), prompt([3], 4)]
PARAMS = [hot(8, seed) for seed in range(3)]
HEAD = Head(taps=(0, 1, 2), theta=100.0)
SECTION = [12, 10, 10]
AXES = {"chunked": [0] * 12 + [1] * 10 + [2] * 10, "interleaved": [0, 1, 2] * 10 + [0, 0]}


def eagle_reference(oracle, prompts, layout=None):
    def reference(history, drafts):
        seen = oracle.find(prompts, history)
        later = seen.positions.expand(3, -1)[:, -1:] + torch.arange(1, len(drafts))
        places = torch.cat([seen.positions.expand(3, -1), later], 1)[AXES[layout]].T if layout else None
        parts = [seen.taps[tap][:-1] for tap in HEAD.taps]
        return HEAD.logits_from(parts, oracle.trunk.embed_tokens, oracle.model.lm_head, history, drafts, places)

    return reference


def eagle_folder(folder, layout=None):
    rope = {"type": "mrope", "mrope_section": SECTION, "mrope_interleaved": layout == "interleaved"}
    return eagle.edit_config(HEAD.save(folder, "specforge"), rope_scaling=rope if layout else None)


@pytest.fixture(scope="module")
def with_mtp(seeing, tmp_path_factory):
    folder, oracle = seeing("qwen3_5")
    head = mtp.MtpHead(folder)
    return head.save_in(shutil.copytree(folder, tmp_path_factory.mktemp("mtp") / "model")), head, oracle


@pytest.fixture
def drafts(monkeypatch):
    return mtp.watch_drafts(monkeypatch)


def run_in_chunks(make_llm, folder, config, mode, **options):
    graphs = {"mode": mode, "capture_sizes": [14]}
    llm = make_llm(folder, speculative_config=config, graph_config=graphs, max_num_batched_tokens=14, **options)
    outputs = llm.generate(PROMPTS[1], PARAMS[1]) + llm.generate(PROMPTS[::2], PARAMS[::2])
    plain = make_llm(folder, **EAGER).generate(PROMPTS, PARAMS)
    assert token_ids(outputs) == token_ids([plain[1], *plain[::2]])
    assert llm.stats()["eager_decode_steps"] == 0 < llm.stats()["accepted_tokens"]


@pytest.mark.parametrize(("layout", "mode"), [(None, "full"), ("chunked", "full_decode_only"), ("interleaved", "full")])
def test_eagle3_has_three_axes_only_if_its_config_does(make_llm, seeing, drafts, tmp_path, layout, mode):
    folder, oracle = seeing("qwen3_vl")  # its taps include the features added after layers 0 and 1
    config = eagle.drafting(eagle_folder(tmp_path, layout), 6)
    run_in_chunks(make_llm, folder, config, mode, sanitize=layout == "chunked")
    assert worst_error(drafts, eagle_reference(oracle, PROMPTS, layout)) < TOLERANCE
    assert worst_error(drafts[:1], eagle_reference(oracle, PROMPTS, None if layout else "chunked")) > 0.05


@pytest.mark.parametrize(("mode", "overlap"), [("full", False), ("full_decode_only", True)])
def test_mtp_reads_the_next_tokens_features(make_llm, with_mtp, drafts, backend_name, mode, overlap):
    folder, head, oracle = with_mtp
    options = {"backend": backend_with(backend_name, overlap=True)} if overlap else {}
    run_in_chunks(make_llm, folder, mtp.drafting(6), mode, **options)
    assert worst_error(drafts, head.of_images(oracle, PROMPTS)) < TOLERANCE


def test_drafting_writes_by_index_and_so_leaves_the_prompts_cache_alone(make_llm, with_mtp):
    llm = make_llm(with_mtp[0], sanitize=False, speculative_config=mtp.drafting(6), block_size=4)
    deltas = llm.stream(PROMPTS[0], hot(30))
    next(deltas)
    (placement,) = engine_of(llm).scheduler.running.values()
    held = [
        block * 4 + at for block in step_of(llm).slots.block_tables[0, placement.slot, :5].tolist() for at in range(4)
    ]
    before = cache_of(llm)[:, held]
    assert sum(len(delta.token_ids) for delta in deltas) == 29
    assert torch.equal(cache_of(llm)[:, held], before) and before.abs().sum(-1).all()


def test_a_heads_block_is_not_shared_if_the_token_after_it_is_another_images(make_llm, seeing, drafts, tmp_path):
    folder, oracle = seeing("qwen3_vl")
    llm = make_llm(folder, speculative_config=eagle.drafting(eagle_folder(tmp_path, "chunked")), block_size=4, **EAGER)
    for seed, hits in [(0, 0), (1, 4), (0, 4 + 16)]:
        given = prompt(8, picture(2, 4, seed), 2)
        drafts.clear()
        llm.generate(given, hot(4))
        assert llm.stats()["prefix_cache_hit_tokens"] == hits
        assert worst_error(drafts, eagle_reference(oracle, [given], "chunked")) < TOLERANCE


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "method", "mode"),
    [("qwen2_5_vl", "ngram", "full_decode_only"), ("qwen3_vl", "eagle3", "full"), ("qwen3_5", "mtp", "full")],
)
def test_on_the_ascend_emulator(tmp_path, drafts, family, method, mode):
    wide = {"head_dim": 64, "rope_parameters": {"rope_theta": 100.0, "mrope_section": SECTION}}
    if family == "qwen2_5_vl":  # its heads share out the hidden size
        wide |= {"hidden_size": 64, "num_attention_heads": 1, "num_key_value_heads": 1}
    folder = vision.make_vision(tmp_path / "model", family, wide | {"initializer_range": 0.1})
    oracle, config, reference = vision.Oracle(folder), {"method": method, "num_speculative_tokens": 3}, None
    if method == "mtp":
        (head := mtp.MtpHead(folder)).save_in(folder)
        reference = head.of_images(oracle, PROMPTS)
    elif method == "eagle3":
        config["model"] = eagle_folder(tmp_path / "head", "interleaved")
        reference = eagle_reference(oracle, PROMPTS, "interleaved")
    params = greedy(7, logprobs=5, logit_bias=dict.fromkeys(HEAD.ids[:1].tolist(), 50))
    options = {"max_num_seqs": 4, "max_num_batched_tokens": 16, "graph_config": {"mode": mode, "capture_sizes": [16]}}
    with emulated() as npu, LLM(folder, backend="ascend", dtype="float16", speculative_config=config, **options) as llm:
        outputs, stats = llm.generate(PROMPTS, params), llm.stats()
    oracle.check(PROMPTS, outputs, params.logit_bias, tolerance=0.02)
    assert not reference or worst_error(drafts, reference) < 0.05
    assert stats["eager_decode_steps"] == 0 < stats["accepted_tokens"]
    assert len(npu.ai_cpu_ops) <= 3, "only a tower's one integer sum for each image"
