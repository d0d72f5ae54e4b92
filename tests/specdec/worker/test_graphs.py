"""Which steps replay which graphs, and what padding and capture may touch."""

import logging

import pytest
import torch

from hal import GraphType
from tests.support.engine import (
    backend_with,
    cache_of,
    decode_graphs,
    engine_of,
    greedy,
    step_of,
    use_script,
    worker_of,
)
from tests.support.models import assert_greedy, make_model, oracle, random_prompts, token_ids


def assert_right(model, outputs):
    for output in outputs:
        assert_greedy(model, output.prompt_token_ids, output.outputs[0].token_ids)


def test_padding_writes_only_to_scratch(make_llm, tiny, tiny_draft, tiny_oracle):
    """Three requests in a graph of eight, over a pool so small that one of them holds its last block."""
    drafter, graphs = {"model": tiny_draft, "num_speculative_tokens": 2}, {"capture_sizes": [3, 24]}
    llm = make_llm(tiny, block_size=4, num_blocks=12, max_model_len=16, speculative_config=drafter, graph_config=graphs)
    engine, held_last = engine_of(llm), False
    run = worker_of(llm).runner.submit

    def checked(plan):
        nonlocal held_last
        before, lengths = cache_of(llm), step_of(llm).slots.lengths.tolist()
        queued = run(plan)
        allowed = set(range(4))
        writes = {slot: range(lengths[slot] - 2, lengths[slot] + 2) for slot in plan.decode_slots}
        writes |= {chunk.slot: range(chunk.count) for chunk in plan.prefills}
        for placement in engine.scheduler.running.values():
            blocks, written = placement.table.blocks, writes.get(placement.slot, ())
            allowed |= {blocks[at // 4] * 4 + at % 4 for at in written if at // 4 < len(blocks)}
            held_last |= 12 in blocks
        assert set((cache_of(llm) != before).any(2).any(0).nonzero().flatten().tolist()) <= allowed
        return queued

    worker_of(llm).runner.submit = checked
    outputs = llm.generate(random_prompts([9, 9, 9]), greedy(None))
    assert_right(tiny_oracle, outputs)
    assert held_last
    assert llm.stats()["eager_decode_steps"] == 0


def test_capture_leaves_no_trace(make_llm, tiny, tiny_draft, backend_name):
    options = {
        "speculative_config": {"model": tiny_draft, "num_speculative_tokens": 3},
        "max_num_seqs": 2,
        "max_num_batched_tokens": 16,
    }
    llm = make_llm(
        tiny, backend=backend_with(backend_name, lazy_capture=False), graph_config={"mode": "full"}, **options
    )
    slots = step_of(llm).slots
    assert decode_graphs(llm) == {"target": 2, "draft": 2}
    assert llm.stats()["graphs"]["prefill"]
    assert not cache_of(llm)[:, slots.block_size :].any()
    assert not slots.tokens[1:].any()
    assert not slots.sampling.counts.any()
    assert slots.lengths.tolist() == slots.limits.tolist() == [2, 2, 2]


@pytest.mark.parametrize("mode", ["piecewise", "full_decode_only", "full"])
def test_replays_write_the_cache_that_eager_steps_do(make_llm, tiny, tiny_oracle, mode):
    options = {"block_size": 4, "speculative_config": {"method": "ngram", "num_speculative_tokens": 2}}
    eager, graphed = (make_llm(tiny, graph_config={"mode": each}, **options) for each in ("none", mode))
    prompts = random_prompts([7, 21])
    outputs = graphed.generate(prompts, greedy(40))
    assert token_ids(outputs) == token_ids(eager.generate(prompts, greedy(40)))
    torch.testing.assert_close(cache_of(graphed)[:, 4:], cache_of(eager)[:, 4:], atol=1e-4, rtol=0)
    assert graphed.stats()["eager_decode_steps"] == 0
    assert ("prefill" in graphed.stats()["graphs"]) == (mode == "full")


def test_full_mode_reads_every_chunk_in_a_graph(make_llm, tiny, tiny_oracle):
    llm = make_llm(tiny, graph_config={"mode": "FULL", "max_capture_size": 32})
    assert_right(tiny_oracle, llm.generate(random_prompts([1, 8, 9, 100]), greedy(1)))
    stats = llm.stats()
    assert stats["graph_replays"] == stats["target_passes"] >= 4
    assert stats["eager_passes"] == stats["decode_steps"] == 0


def test_an_op_that_cannot_be_captured_makes_graphs_piecewise(make_llm, tiny, tiny_draft, tiny_oracle, backend_name):
    backend = backend_with(backend_name, uncapturable=frozenset({"attention"}))
    llm = make_llm(
        tiny,
        backend=backend,
        speculative_config={"model": tiny_draft, "num_speculative_tokens": 3},
        graph_config={"mode": "full"},
    )
    assert_right(tiny_oracle, llm.generate(random_prompts([5, 12, 30]), greedy()))
    assert llm.stats()["eager_decode_steps"] == 0


def test_a_prompt_as_wide_as_a_verify_pass_is_still_a_prompt(make_llm, tiny, tiny_draft, tiny_oracle):
    llm = make_llm(
        tiny,
        speculative_config={"model": tiny_draft, "num_speculative_tokens": 3},
        max_num_batched_tokens=16,
        max_num_seqs=4,
    )
    assert_right(tiny_oracle, llm.generate(random_prompts([3, 4, 5, 20, 4, 4]), greedy(1)))
    assert llm.stats()["decode_steps"] == 0
    assert llm.stats()["graph_replays"] == llm.stats()["target_passes"] - llm.stats()["eager_passes"]
    assert_right(tiny_oracle, llm.generate(random_prompts([3, 4, 5, 20, 4, 4], seed=1), greedy(7)))


@pytest.mark.parametrize(("k", "sizes"), [(2, [3, 6, 9]), (4, [5, 10]), (6, [7, 14])])
def test_sizes_become_whole_requests(make_llm, tiny, tiny_draft, tiny_oracle, caplog, k, sizes):
    caplog.set_level(logging.INFO, "specdec")
    drafter = {"model": tiny_draft, "num_speculative_tokens": k}
    llm = make_llm(tiny, speculative_config=drafter, graph_config={"capture_sizes": [1, 2, 4, 8]})
    assert_right(tiny_oracle, llm.generate(random_prompts([5, 6]), [greedy(4), greedy(12)]))
    assert llm.stats()["capture_sizes"] == sizes
    assert str(sizes) in caplog.text
    assert llm.stats()["eager_decode_steps"] == 0


def test_no_size_that_fits_means_eager_steps_and_one_warning(make_llm, tiny, tiny_oracle, caplog):
    drafter = {"method": "ngram", "num_speculative_tokens": 19}
    llm = make_llm(tiny, speculative_config=drafter, graph_config={"capture_sizes": [16], "max_capture_size": 16})
    assert_right(tiny_oracle, llm.generate(random_prompts([9]), greedy()))
    assert [record.levelname for record in caplog.records if "eagerly" in record.message] == ["WARNING"]
    assert llm.stats()["eager_decode_steps"] == llm.stats()["decode_steps"] > 0


def test_oversize_steps_are_eager_and_counted(make_llm, tiny, tiny_draft, tiny_oracle):
    graphs = {"capture_sizes": [16], "max_capture_size": 16}
    llm, eager = (
        make_llm(tiny, speculative_config={"model": tiny_draft, "num_speculative_tokens": 3}, graph_config=graphs),
        [],
    )
    for count in (4, 5, 8, 4):
        assert_right(tiny_oracle, llm.generate(random_prompts([5] * count), greedy(2)))
        eager.append(llm.stats()["eager_decode_steps"])
    assert eager == [0, 1, 2, 2]


def test_the_default_plan_covers_every_batch_and_then_stops_growing(make_llm, tiny, tiny_draft):
    llm = make_llm(tiny, False, max_num_seqs=11, speculative_config={"model": tiny_draft, "num_speculative_tokens": 2})
    for count in range(1, 12):
        llm.generate(random_prompts([4] * count), greedy(2))
    before = llm.stats()
    llm.generate(random_prompts(range(1, 60)), [greedy(1 + at % 9) for at in range(59)])
    after = llm.stats()
    assert after["graphs"] == before["graphs"]
    assert decode_graphs(llm) == {"target": 9, "draft": 9}
    assert (after["eager_decode_steps"], after["static_buffer_bytes"]) == (0, before["static_buffer_bytes"])
    assert len(worker_of(llm).registry.params(GraphType.DRAFT)) == 9


def test_drafts_of_unequal_length_in_one_graph(make_llm, tiny, monkeypatch):
    prompts, params = random_prompts([4, 7, 9], seed=2), [greedy(count) for count in (7, 13, 19)]
    plain = make_llm(tiny).generate(prompts, params)
    use_script(monkeypatch, plain, 5, lambda request, length: ((0, 2, 5)[request], 5))
    llm = make_llm(tiny, graph_config={"capture_sizes": [24]})
    outputs = llm.generate(prompts, params)
    assert token_ids(outputs) == token_ids(plain)
    assert [(output.drafted_tokens, output.accepted_tokens) for output in outputs] == [(0, 0), (8, 8), (15, 15)]
    assert llm.stats()["accepted_per_position"] == [7, 7, 3, 3, 3]


def test_one_graph_serves_contexts_of_any_length(make_llm, tmp_path):
    folder = make_model(tmp_path, max_position_embeddings=320)
    llm, model = make_llm(folder, graph_config={"capture_sizes": [1]}), oracle(folder)
    for prompt in random_prompts([1, 17, 2, 300, 5]):
        assert_right(model, llm.generate(prompt, greedy(3)))
    assert decode_graphs(llm) == {"target": 1}
