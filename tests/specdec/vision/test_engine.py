"""Vision models in a running engine, against transformers' cache-free forward."""

import itertools
import json
import pickle
import random
import shutil

import pytest
from safetensors.torch import load_file, save_file

from specdec.engine.pacing import Pacer
from specdec.engine.prompt_image import PromptImage, position_shift
from specdec.models.vision.tower import Tower
from specdec.worker.image_feed import positions
from tests.support import vision
from tests.support.engine import backend_with, greedy, step_of, use_script, worker_of
from tests.support.models import token_ids
from tests.support.vision import IMAGE, picture, prompt

EAGER = {"sanitize": False, "graph_config": {"mode": "none"}}
# Each starts with its own token. The fourth ends with an image, and the sixth starts with one.
PROMPTS = [
    prompt([1], 2, (2, 3), 3),
    prompt([2], 4),
    prompt([3], (4, 2), 1, (1, 5), 2, seed=1),
    prompt([4], 1, (3, 2), seed=2),
    prompt([5], (5, 4), [7, 8] * 3, seed=3),
    prompt((2, 5), 2, seed=4),
    prompt([6], 10, seed=5),
    prompt([7], (1, 1), 1, (3, 1), 1, seed=6),
    prompt([8], 3, (2, 4), 1, seed=7),
]


@pytest.fixture
def encodings(monkeypatch):
    """Grows by one each time that a tower runs."""
    calls, encode = [], Tower.__call__
    monkeypatch.setattr(Tower, "__call__", lambda *arguments: calls.append(1) or encode(*arguments))
    return calls


def test_positions_of_a_known_prompt_in_any_window():
    images = [PromptImage(3, 2, 3, None, b""), PromptImage(12, 2, 1, None, b""), PromptImage(14, 2, 2, None, b"")]
    whole = [
        [0, 1, 2, 3, 3, 3, 3, 3, 3, 6, 7, 8, 9, 9, 11, 11, 11, 11, 13],
        [0, 1, 2, 3, 3, 3, 4, 4, 4, 6, 7, 8, 9, 10, 11, 11, 12, 12, 13],
        [0, 1, 2, 3, 4, 5, 3, 4, 5, 6, 7, 8, 9, 9, 11, 12, 11, 12, 13],
    ]
    for start in range(19):
        for end in range(start + 1, 20):
            assert positions(images, start, end - start).tolist() == [axis[start:end] for axis in whole]
    assert position_shift(images) == 13 - 18


@pytest.mark.parametrize(
    ("family", "mode", "overlap"),
    [
        ("qwen2_5_vl", "full_decode_only", True),
        ("qwen2_5_vl", "piecewise", False),
        ("qwen3_vl", "full", False),
        ("qwen3_vl", "none", False),
        ("qwen3_5", "full", True),
    ],
)
def test_logits_and_tokens_with_chunk_edges_inside_images(make_llm, seeing, backend_name, family, mode, overlap):
    folder, oracle = seeing(family)
    options = {"backend": backend_with(backend_name, overlap=True)} if overlap else {}
    graphs = {"mode": mode, "capture_sizes": [1, 2, 4, 8]}
    llm = make_llm(folder, max_num_batched_tokens=13, graph_config=graphs, **options)
    oracle.check(PROMPTS, llm.generate(PROMPTS, [greedy(3 + at, logprobs=5) for at in range(9)]))
    assert mode == "none" or llm.stats()["eager_decode_steps"] == 0


@pytest.mark.parametrize("family", vision.FAMILIES)
def test_batches_of_one_to_nine_with_drafts_right_in_full_in_part_and_not_at_all(make_llm, seeing, monkeypatch, family):
    """Drafts have 0, 2 and 5 tokens, and requests with other position shifts finish one by one."""
    folder, oracle = seeing(family)
    plain = make_llm(folder, **EAGER).generate(PROMPTS, greedy(14))
    oracle.check(PROMPTS, plain)
    plans = [(0, 0), (2, 2), (5, 5), (5, 2), (5, 0), (2, 1)]
    use_script(monkeypatch, plain, 5, lambda request, length: plans[(request + length) % 6])
    llm = make_llm(folder, sanitize=False, max_num_seqs=9, graph_config={"capture_sizes": [6, 12, 24, 48]})
    for size in range(1, 10):
        eager = llm.stats()["eager_decode_steps"]
        outputs = llm.generate(PROMPTS[:size], [greedy(14 - at) for at in range(size)])
        assert token_ids(outputs) == [tokens[: 14 - at] for at, tokens in enumerate(token_ids(plain)[:size])]
        assert (llm.stats()["eager_decode_steps"] > eager) == (size == 9)
    accepted, drafted = (llm.stats()[f"{kind}_per_position"] for kind in ("accepted", "drafted"))
    assert all(0 < right < made for right, made in zip(accepted, drafted, strict=True))


@pytest.mark.parametrize("mode", ["none", "full_decode_only"])
def test_verified_tokens_keep_the_position_shift(make_llm, seeing, mode):
    folder, oracle = seeing()
    given, few = prompt([1], (4, 6), [7, 8, 9] * 4), {7: 20, 8: 20, 9: 20}
    llm = make_llm(
        folder, graph_config={"mode": mode}, speculative_config={"method": "ngram", "num_speculative_tokens": 4}
    )
    (output,) = llm.generate(given, greedy(48, logit_bias=few, logprobs=3))
    oracle.check([given], [output], few)
    sample = output.outputs[0]
    assert 0 < sample.accepted_tokens < sample.drafted_tokens


@pytest.mark.parametrize("mode", ["full", "full_decode_only"])
def test_the_largest_pass_fills_the_buffers_to_their_end(make_llm, seeing, mode):
    folder, oracle = seeing("qwen3_vl")
    llm = make_llm(folder, max_num_seqs=3, max_num_batched_tokens=24, graph_config={"mode": mode})
    spec = worker_of(llm).registry.buffers["mrope_positions"].spec
    assert (spec.shape, spec.dim, spec.per_token) == ((3, 24 if worker_of(llm).runner.packer.ragged else 27), -1, True)
    padded = [prompt((3, 3)), prompt((2, 4)), prompt((2, 3), 1)]  # to a rectangle of 3 by 9
    for prompts in ([prompt((5, 6), 1)], [prompt((3, 4)), prompt((4, 3))], padded):
        oracle.check(prompts, llm.generate(prompts, greedy(2, logprobs=3)))


def test_a_prefix_is_shared_only_as_far_as_its_images_are_the_same(make_llm, seeing):
    folder, oracle = seeing()
    llm, first = make_llm(folder, block_size=4, **EAGER), picture(3, 4)
    altered = first.copy()
    altered.paste("white", (24, 20, 30, 25))  # under the last token alone, but the tower's attention spreads it
    flat = [vision.Image.new("RGB", size, "red") for size in ((32, 24), (24, 32))]  # the same bytes, on other grids

    def reused(*images):
        given, before = prompt(5, images[0], 3, images[1], 2), llm.stats()["prefix_cache_hit_tokens"]
        oracle.check([given], llm.generate(given, greedy(2, logprobs=3)))
        return llm.stats()["prefix_cache_hit_tokens"] - before

    assert reused(first, first) == 0
    assert reused(first.copy(), first.copy()) == 32
    assert reused(first, altered) == 20
    assert [reused(image, first) for image in (altered, *flat)] == [4, 4, 4]


def test_an_image_is_encoded_once_and_then_forgotten(make_llm, seeing, encodings):
    folder, _ = seeing()
    llm = make_llm(folder, max_num_batched_tokens=8, block_size=4, **EAGER)
    given = prompt(1, (5, 6), 5)
    llm.generate(given, greedy(2))
    assert (len(encodings), step_of(llm).images.encoded) == (1, {})
    llm.generate(given, greedy(2))
    assert len(encodings) == 1, "the prefix cache holds all of it"


def test_a_half_read_image_is_kept_while_its_prompt_is_held_back(make_llm, seeing, encodings, monkeypatch):
    shares = itertools.cycle([8, 0])
    monkeypatch.setattr(Pacer, "prompt_tokens", lambda _: next(shares))
    llm = make_llm(seeing()[0], max_num_batched_tokens=9, **EAGER)
    llm.generate([{"prompt_token_ids": [1, 2]}, prompt(1, (5, 6), 5)], [greedy(20), greedy(2)])
    assert len(encodings) == 1


@pytest.mark.parametrize("family", ["qwen3_vl", "qwen3_5"])
def test_a_preempted_request_sees_its_image_again_and_its_outputs_as_text(make_llm, seeing, encodings, family):
    folder, oracle = seeing(family)
    tight = {"block_size": 4, "num_blocks": 13, "max_model_len": 40, "enable_prefix_caching": False}
    llm, prompts = make_llm(folder, **tight, **EAGER), [prompt(2, (3, 4), 1), prompt(1, (4, 3), 2, seed=1)]
    outputs = llm.generate(prompts, greedy(20, logit_bias={IMAGE: 100}, logprobs=3))
    assert len(encodings) == 2 + llm.stats()["preemptions"] > 2
    oracle.check(prompts, outputs, {IMAGE: 100})


def test_a_requests_images_are_plain_bytes(make_llm, seeing):
    (image,) = make_llm(seeing()[0], **EAGER)._frontend.inputs.encode(prompt(1, (3, 4))).images
    assert len(pickle.dumps(image)) < 3 * 12 * vision.SIDE**2 + 500


def test_a_vision_model_drafts_for_another_without_its_tower(make_llm, seeing):
    folder, oracle = seeing("qwen3_vl")
    llm = make_llm(folder, speculative_config={"model": folder, "num_speculative_tokens": 2}, max_num_seqs=4)
    outputs = llm.generate(PROMPTS[:4], greedy(7))
    oracle.check(PROMPTS[:4], outputs)
    assert outputs[1].outputs[0].accepted_tokens == 4, "on text it is the target"


def test_qwen25_as_published_with_a_flat_config_and_as_transformers_names_it(make_llm, seeing, tmp_path):
    source, oracle = seeing()
    folder = shutil.copytree(source, tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    flat = config.pop("text_config") | config
    rope = flat.pop("rope_parameters")
    flat |= {"rope_theta": rope["rope_theta"], "rope_scaling": {"type": "mrope", "mrope_section": [1, 1, 2]}}
    flat["vision_config"]["in_chans"] = flat["vision_config"].pop("in_channels")
    flat["vision_config"].pop("model_type")
    (folder / "config.json").write_text(json.dumps(flat))
    stated = json.loads((folder / "preprocessor_config.json").read_text())
    areas = stated.pop("size")
    stated |= {"min_pixels": areas["shortest_edge"], "max_pixels": areas["longest_edge"]}
    (folder / "preprocessor_config.json").unlink()
    (folder / "processor_config.json").write_text(json.dumps({"image_processor": stated}))
    assert set(load_file(folder / "model.safetensors")) != set(oracle.model.state_dict())
    save_file(oracle.model.state_dict(), folder / "model.safetensors")
    prompts = [PROMPTS[2], prompt(1, (9, 12), 1)]
    oracle.check(prompts, make_llm(folder, **EAGER).generate(prompts, greedy(3, logprobs=3)))


def test_tied_embeddings(make_llm, tmp_path):
    folder = vision.make_vision(tmp_path, "qwen3_vl", tie_word_embeddings=True)
    assert "lm_head.weight" not in load_file(folder / "model.safetensors")
    vision.Oracle(folder).check(PROMPTS[:1], make_llm(folder, **EAGER).generate(PROMPTS[:1], greedy(3, logprobs=3)))


@pytest.mark.parametrize("family", vision.FAMILIES)
def test_dummy_weights_need_only_the_config(make_llm, seeing, tmp_path, family):
    shutil.copy(seeing(family)[0] / "config.json", tmp_path)
    llm = make_llm(tmp_path, load_format="dummy", dtype="bfloat16", **EAGER)
    outputs = llm.generate([prompt([1], (2, 3), [2], seed=seed) for seed in (0, 1)], greedy(2, logprobs=1))
    assert [len(output.prompt_token_ids) for output in outputs] == [8, 8]
    first, second = (output.outputs[0].cumulative_logprob for output in outputs)
    assert first != second and max(first, second) < 0


def test_random_mixes_under_pressure(make_llm, seeing, backend_name):
    folder, oracle = seeing("qwen3_vl")
    tight = {"block_size": 4, "num_blocks": 20, "max_model_len": 64, "max_num_seqs": 4, "max_num_batched_tokens": 17}
    speculative = {"method": "ngram", "num_speculative_tokens": 2}
    llm = make_llm(folder, backend=backend_with(backend_name, overlap=True), speculative_config=speculative, **tight)
    rng, pictures = random.Random(0), [picture(3, 4), picture(3, 4, 1), picture(4, 3), picture(1, 2)]
    parts = [
        [part for _ in range(rng.randint(0, 3)) for part in (rng.choice(pictures), [9] * rng.randint(1, 2))]
        for _ in range(20)
    ]
    prompts = [prompt([1, 2], *each) for each in parts]
    oracle.check(prompts, llm.generate(prompts, [greedy(rng.randint(1, 18), logprobs=2) for _ in prompts]))
    assert llm.stats()["preemptions"] and llm.stats()["prefix_cache_hit_tokens"]
