"""What a step asks of the device at published sizes: launches, the AI CPU and graph memory. Nothing is computed."""

import json
from pathlib import Path

import pytest

from specdec.worker.packing import Layout
from tests.support.engine import step_of
from tests.support.npu.meter import dry_engine, step_costs

SHAPES = Path(__file__).parents[3] / "benchmarks/shapes"
EAGER = {"graph_config": {"mode": "none"}, "max_model_len": 4096, "memory": 2**37}


def cut(folder, name, **changes):
    config = json.loads((SHAPES / name / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | changes))
    return folder


def test_launches_of_a_qwen3_layer_and_of_the_sampler(tmp_path):
    model = cut(tmp_path, "qwen3-8b", num_hidden_layers=3)
    with dry_engine(model, speculative_config={"method": "ngram"}, **EAGER) as (npu, llm):
        one, many = (step_costs(npu, llm, requests, depth, "greedy") for requests, depth in ((1, 0), (64, 3)))
        assert (one["Attention + Mlp"].launches, many["Attention + Mlp"].launches) == (3 * 12, 3 * 13)
        assert one["sample"].launches == many["sample"].launches == 1
        assert step_costs(npu, llm, 64, 3, "small_top_k")["sample"].bytes < 4 * many["sample"].bytes

        widths = []
        npu.on_launch = lambda launch: "sort" in launch.name and widths.append(launch.tensors[0].shape[-1])
        step_of(llm).run(Layout(64, 4))
        assert 0 < max(widths) < 151_936 / 16


@pytest.mark.slow
def test_w8a8_halves_a_qwen3_layers_bytes_for_four_more_launches(tmp_path):
    model = cut(tmp_path, "qwen3-8b", num_hidden_layers=1)
    costs = []
    for quantization in ("auto", "int8"):
        with dry_engine(model, quantization=quantization, **EAGER) as (npu, llm):
            costs.append(step_costs(npu, llm, 1, 0, "greedy")["Attention + Mlp"])
    assert costs[1].launches == costs[0].launches + 4
    assert costs[1].bytes < 0.51 * costs[0].bytes


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "changes", "method"),
    [
        ("qwen3-8b", {"num_hidden_layers": 1}, "ngram"),
        ("qwen3.5-9b", {"num_hidden_layers": 4}, "mtp"),
        ("deepseek-v3-cut", {"num_hidden_layers": 2, "first_k_dense_replace": 1, "moe_intermediate_size": 64}, "mtp"),
    ],
)
def test_a_full_batch_stays_off_the_ai_cpu(tmp_path, name, changes, method):
    drafter = {"method": method, "num_speculative_tokens": 3}
    options = EAGER | {"max_model_len": 32768, "speculative_config": drafter}
    with dry_engine(cut(tmp_path, name, **changes), **options) as (npu, llm):
        npu.ran.clear()
        for promise in ("greedy", "small_top_k", None):
            for depth in (0, 3):
                step_costs(npu, llm, 64, depth, promise)
        step_of(llm).run(Layout(40, 4, ((7, 256), (1, 9))))
    assert npu.ran["aten.index_add_.default"] == 8
    assert npu.ai_cpu_ops == []


@pytest.mark.slow
def test_graphs_stay_within_their_budget_and_layers_share_their_memory(tmp_path):
    taken = []
    for layers in (2, 8):
        graphs = {"mode": "full", "capture_sizes": [64], "max_capture_size": 64}
        with dry_engine(cut(tmp_path, "qwen3-8b", num_hidden_layers=layers), graph_config=graphs) as (_, llm):
            stats = llm.stats()
        assert 0 < stats["graph_bytes"] <= stats["estimated_graph_bytes"]
        taken.append(stats["graph_bytes"])
    assert taken[0] == taken[1]
