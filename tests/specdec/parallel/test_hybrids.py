"""Recurrent layers and images on several ranks give what one rank gives."""

import pytest
import torch

from specdec import LLM
from specdec.frontend.inputs import InputProcessor
from specdec.models.sharding import Group
from specdec.parallel import messages
from tests.support import eagle, hybrids, models, mtp, quantized, vision
from tests.support.parallel import TIGHT, summary
from tests.support.threads import engine_on, on_threads

pytestmark = pytest.mark.slow

CHUNKED = {"max_num_batched_tokens": 12, "block_size": 4, "max_num_seqs": 2}
TEXT, IMAGES = vision.prompt(14), vision.prompt([1], 2, (3, 4), 2)


def assert_ranks_agree(size, folder, prompt, **options):
    """With threads for ranks. The prompt is given twice, so the second time it starts from the cache."""

    def work(group):
        engine = engine_on(group, folder, **CHUNKED, **options)
        worker, tokens = engine.executor.worker, []
        inputs = InputProcessor(worker.source, 64)
        encoded = inputs.encode(prompt)
        for seed in range(2):
            (request,) = inputs.requests(encoded.tokens, eagle.hot(5, seed), encoded.images)
            engine.add([request])
            while not request.finish_reason:
                engine.step()
            tokens.append(request.tokens)
        step = worker.runner.step
        counts = [engine.stats()[key] for key in ("prefix_cache_hit_tokens", "accepted_tokens")]
        return tokens, counts, step.buffers.logits.tensor[0, 0], step.model.caches.state_bytes

    tokens, (hits, accepted), logits, state_bytes = work(Group())
    assert hits and bool(accepted) == ("speculative_config" in options)
    for own in on_threads(size, work):
        assert own[:2] == (tokens, [hits, accepted])
        torch.testing.assert_close(own[2], logits, atol=1e-9, rtol=0)
        assert state_bytes / size <= own[3] <= 1.2 * state_bytes / size  # ranks may repeat a key head's inputs


@pytest.mark.parametrize(("family", "size"), [("qwen3_5_text", 4), ("qwen3_next", 2), ("qwen3_next", 4)])
def test_gated_delta_with_mtp(tmp_path, family, size):
    """Four ranks are more than the key heads."""
    folder = hybrids.make_hybrid(tmp_path, family)
    assert_ranks_agree(size, mtp.MtpHead(folder).save_in(folder), TEXT, speculative_config=mtp.drafting(2))


def test_mamba_with_a_draft_model(tmp_path):
    folder = hybrids.make_hybrid(tmp_path / "target", "jamba", mamba_proj_bias=True)
    drafter = eagle.drafting(models.make_similar(folder, tmp_path / "draft"), 2)
    assert_ranks_agree(2, folder, TEXT, speculative_config=drafter)


@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_vl_moe"])
def test_images_with_an_eagle_head(tmp_path, family):
    head = eagle.Head(taps=(0, 1, 2), draft_vocabulary=models.VOCABULARY).save(tmp_path / "head", "specforge")
    folder = vision.make_vision(tmp_path / "target", family, {"num_hidden_layers": 3})
    eagle.edit_config(head, **{eagle.TAPS_KEY: [0, 1, 2]})
    assert_ranks_agree(2, folder, IMAGES, speculative_config=eagle.drafting(head, 2))


@pytest.mark.parametrize(("family", "format"), [("qwen3_next", "ct-w4a16"), ("jamba", None)])
def test_quantized_as_stored_or_on_load(tmp_path, family, format):
    sizes = {"moe_intermediate_size": 64, "shared_expert_intermediate_size": 64, "linear_value_head_dim": 16}
    folder = hybrids.make_hybrid(tmp_path / "source", family, **quantized.SIZES, **(sizes if format else {}))
    folder = quantized.quantize(folder, tmp_path, format)[0] if format else folder
    assert_ranks_agree(2, folder, TEXT, quantization=None if format else "int8")


def test_two_processes_with_images_experts_and_mtp(tmp_path, monkeypatch):
    folder = vision.make_vision(tmp_path, "qwen3_5_moe")
    mtp.MtpHead(folder).save_in(folder)
    # The first image spans chunks, and the second starts just past the end of one.
    prompts = [vision.prompt([1], 3, (5, 6), 2), vision.prompt([2], 23, (2, 3), 1, seed=1), vision.prompt([3], 4)]
    params, drafts, runs = eagle.hot(6, n=2), mtp.watch_drafts(monkeypatch), []
    encode, sent = messages.encode, []
    monkeypatch.setattr(messages, "encode", lambda message: sent.append(encode(message)) or sent[-1])
    options = TIGHT | {"speculative_config": mtp.drafting(2), "graph_config": {"capture_sizes": [12]}, "num_blocks": 64}
    for ranks in (1, 2):
        with LLM(folder, tensor_parallel_size=ranks, **options) as llm:
            outputs = [output for prompt in prompts for output in llm.generate(prompt, params)]
            stats = llm.stats()
        runs.append((summary(outputs), torch.stack([draft.logits for draft in drafts])))
        drafts.clear()
        assert stats["prefix_cache_hit_tokens"] and stats["accepted_tokens"] and not stats["eager_decode_steps"]
    assert runs[1][0] == runs[0][0]
    torch.testing.assert_close(runs[1][1], runs[0][1])
    pixels = [len(body.partition(b"\0")[2]) for body in sent]
    assert [size // (3 * vision.SIDE**2) for size in pixels if size] == [30, 6], "each image is sent once"
