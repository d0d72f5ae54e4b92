"""The options, what they cost in memory, and what is refused."""

import json
import logging
import weakref

import pytest
import torch
from safetensors.torch import load_file

import hal
from examples.acme.hal_acme import Acme
from specdec import LLM, SpecdecError
from specdec.models.checkpoint import tensors
from specdec.parallel.subprocesses import Subprocesses
from specdec.worker.memory import size_text
from tests.support import cli, deepseek, eagle, models, quantized, traffic, training
from tests.support.engine import greedy, step_of
from tests.support.threads import answer, engine_on, on_threads


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return models.make_model(tmp_path_factory.mktemp("plain"), **quantized.SIZES)


@pytest.fixture(scope="module")
def awq(plain, tmp_path_factory):
    return quantized.quantize(plain, tmp_path_factory.mktemp("awq"), "awq")[0]


@pytest.fixture
def no_reading(monkeypatch):
    monkeypatch.setattr(Subprocesses, "open", lambda self: pytest.fail("Subprocesses were started."))
    read = tensors._read

    def refused(path, place, index=None):
        assert place.name.endswith("zeros"), "A weight was read."  # zero points decide a weight's scheme
        return read(path, place, index)

    monkeypatch.setattr(tensors, "_read", refused)


def sizes(folder):
    """The projections' weights and rows, and the bytes of all else in float32."""
    stored = load_file(folder / "model.safetensors")
    matrices = [tensor for name, tensor in stored.items() if "_proj" in name]
    count = sum(map(torch.numel, matrices))
    return count, sum(map(len, matrices)), 4 * (sum(map(torch.numel, stored.values())) - count)


def kinds(layer):
    return {each.quantization and each.quantization.kind for each in layer.mlp._down.layers + layer.mixer._qkv.layers}


def test_the_stated_bytes_are_those_held_and_read(make_llm, plain, tiny_draft, tmp_path):
    (count, rows, rest), backend = sizes(plain), traffic.quantized_backend(False)
    assert make_llm(plain, backend=backend).stats()["weight_bytes"] == 4 * count + rest
    stats = make_llm(plain, backend=backend, quantization="INT8").stats()
    assert stats["weight_bytes"] == count + 4 * rows + rest
    assert stats["step_bytes"]["weights"] == count + 4 * rows + 4 * 64 * models.VOCABULARY
    drafted = make_llm(plain, backend=backend, quantization="int8", speculative_config={"model": tiny_draft})
    stored = make_llm(quantized.quantize(plain, tmp_path, "fp8-channel")[0], backend=backend)
    assert drafted.stats()["weight_bytes"] == stored.stats()["weight_bytes"] == stats["weight_bytes"]


@pytest.mark.usefixtures("no_reading")
@pytest.mark.parametrize("declared", [True, False])
def test_the_budget_has_the_backends_own_figure_before_any_read(make_llm, plain, declared):
    (count, rows, rest), backend = sizes(plain), traffic.quantized_backend(False) if declared else Acme()
    backend.memory = lambda: hal.Memory(2**10, 2**10)
    with pytest.raises(
        SpecdecError, match=rf"\(weights {size_text(rest + (count + 4 * rows if declared else 4 * count))},"
    ):
        make_llm(plain, backend=backend, quantization="fp8")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({}, "has no kernel for them in this shape"),
        ({"exact": True}, "exact mode has"),
        ({"dtype": "float64"}, "float64 has"),
    ],
)
def test_expanding_gets_one_warning_with_its_cost(make_llm, plain, awq, caplog, options, cause):
    backend = traffic.quantized_backend(False) if options else Acme()
    backend.ops.exact = lambda: backend.ops
    with caplog.at_level(logging.WARNING):
        held = make_llm(awq, backend=backend, **options).stats()["weight_bytes"]
    (count, _, rest), item = sizes(plain), 8 if "dtype" in options else 4
    assert held == (count + rest // 4) * item
    (warning,) = caplog.messages
    assert cause in warning
    assert f"take {size_text(held)} on each device, which is {size_text(count * item - count * 5 // 8)} more" in warning


def test_a_layer_that_the_backend_declines_is_the_only_one_expanded(make_llm, plain):
    backend = traffic.quantized_backend(False)
    backend.ops.quantized_bytes = hal.supports("quantized")(lambda layer: None if layer.gated else 1)
    layer = step_of(make_llm(plain, backend=backend, quantization="int4")).model.layers[0]
    assert kinds(layer) == {"int4"}
    assert [(each.gated, each.quantization) for each in layer.mlp._gate_up.layers] == [(True, None)]


def test_no_matrixs_floats_outlive_its_rounding(make_llm, plain, monkeypatch):
    read, alive, most = tensors._read, weakref.WeakSet(), []

    def watched(path, place, index=None):
        tensor = read(path, place, index)
        if "_proj" in place.name:
            alive.add(tensor.untyped_storage())
            most.append(len(alive))
        return tensor

    monkeypatch.setattr(tensors, "_read", watched)
    make_llm(plain, backend=traffic.quantized_backend(False), quantization="int4")
    assert most == [1] * 14


@pytest.mark.parametrize(("asked", "kind"), [("auto", "int4"), ("awq", "int4"), ("fp8", "e4m3")])
def test_dummy_weights_take_the_configs_scheme_or_the_one_asked_for(make_llm, awq, asked, kind):
    llm = make_llm(awq, backend=traffic.quantized_backend(False), load_format="dummy", quantization=asked)
    assert kinds(step_of(llm).model.layers[1]) == {kind}
    assert llm.generate(models.random_prompts([3]), greedy(2))[0].outputs[0].finish_reason == "length"


@pytest.mark.parametrize(("target", "drafter"), [("int8", None), (None, "fp8")])
def test_the_target_and_its_head_have_an_option_each(make_llm, tmp_path, target, drafter):
    model, config = deepseek.make_deepseek(tmp_path, "glm4_moe"), {"method": "mtp", "quantization": drafter}
    step = step_of(
        make_llm(model, backend=traffic.quantized_backend(False), quantization=target, speculative_config=config)
    )
    assert kinds(step.model.layers[0]) == {target}
    assert step.drafter._head._head is step.model.head
    assert bool(step.drafter._head.layers[0].mlp._routed.down_quantization) == bool(drafter)


def test_a_16_bit_head_in_a_quantized_checkpoint_can_be_rounded(make_llm, tmp_path):
    source = deepseek.make_deepseek(tmp_path / "source", "glm4_moe", **quantized.SIZES)
    model, _ = quantized.quantize(source, tmp_path, "awq", lambda name: "layers.0" in name)
    config = {"method": "mtp", "quantization": "int8"}
    step = step_of(make_llm(model, backend=traffic.quantized_backend(False), speculative_config=config))
    assert kinds(step.model.layers[0]) == {"int4"}
    assert step.drafter._head._projection.layers[0].quantization.kind == "int8"


@pytest.mark.usefixtures("no_reading")
@pytest.mark.parametrize(
    ("model", "options", "complaint"),
    [
        ("plain", {"quantization": "awq"}, "quantization is 'awq', but .* is not quantized.*fp8, int8, int4"),
        ("plain", {"quantization": 4}, "quantization must be a non-empty string"),
        ("awq", {"quantization": "gptq"}, "quantization is 'gptq', but .* is quantized already, as awq"),
        ("awq", {"quantization": "int4"}, "quantization is 'int4', but .* is quantized already, as awq"),
        ("plain", {"speculative_config": {"method": "ngram", "quantization": "fp8"}}, "quantization .* not for ngram"),
        ("awq", {"tensor_parallel_size": 4}, r"size 4 .* split a quantization group of \S*o_proj.* groups of 32"),
        ("plain", {"tensor_parallel_size": 2, "quantization": "int4"}, "split a quantization group .* groups of 64"),
    ],
)
def test_bad_input_is_refused_before_any_read(plain, awq, model, options, complaint):
    with pytest.raises(SpecdecError, match=complaint):
        LLM({"plain": plain, "awq": awq}[model], backend="cpu", **options)


@pytest.mark.usefixtures("no_reading")
def test_a_drafters_option_is_checked_against_its_own_checkpoint(make_llm, plain, awq):
    with pytest.raises(SpecdecError, match=r"speculative_config.quantization is 'awq', but .* is not quantized"):
        make_llm(awq, quantization="awq", speculative_config={"model": plain, "quantization": "awq"})


def test_a_quantized_eagle_head_drafts_as_its_values_do(make_llm, tmp_path, monkeypatch):
    target, head = eagle.make_target(tmp_path / "target"), eagle.Head().save(tmp_path / "head")
    seen, runs = eagle.watch_drafts(monkeypatch), []
    for folder in quantized.quantize(head, tmp_path, "fp8-channel", lambda name: "_proj" in name or "fc." in name):
        llm = make_llm(target, backend=traffic.quantized_backend(False), speculative_config=eagle.drafting(folder, 2))
        llm.generate(models.random_prompts([5]), greedy(3))
        runs.append((bool(step_of(llm).drafter._head._fc.layers[0].quantization), [each.logits for each in seen]))
        seen.clear()
    assert [kept for kept, _ in runs] == [True, False]
    torch.testing.assert_close(runs[0][1], runs[1][1], rtol=0, atol=1e-4)


def test_fp8_blocks_that_a_share_splits_are_expanded(plain, tmp_path, caplog):
    config = {"quant_method": "fp8", "weight_block_size": [48, 48]}
    writer = quantized.Writer(lambda matrix: quantized.fp8(matrix, 48, 48, "weight_scale_inv"), config)
    small, same = quantized.quantize(plain, tmp_path, writer)
    ((tokens, logits),), (shared, _) = (
        on_threads(size, lambda group, model=model: answer(engine_on(group, model, dtype="float32")))
        for size, model in ((1, same), (2, small))
    )
    assert shared[0] == tokens
    torch.testing.assert_close(shared[1], logits, atol=1e-4, rtol=0)
    assert caplog.text.count("are expanded") == 1


@pytest.mark.slow
def test_the_benchmark_takes_the_flag_and_its_floor_follows(plain, monkeypatch):
    monkeypatch.setattr("specdec.bench.sweep.read_bandwidth", lambda backend: 1e9)
    flags = "--model", plain, "--backend", "cpu", "--prompt-tokens", 4, "--max-tokens", 3, "--repeats", 1, "--json"
    whole, small = (json.loads(cli.run("bench", *flags, "--quantization", each).out) for each in ("auto", "int8"))
    assert small["cells"][0]["step_bytes"] < 0.5 * whole["cells"][0]["step_bytes"]


@pytest.mark.usefixtures("no_reading")
def test_the_transformers_baseline_is_refused_beside_quantized_weights(plain, awq):
    for flags in (("--model", awq), ("--model", plain, "--quantization", "int8")):
        assert "does not run quantized weights" in cli.run("bench", *flags, "--transformers").err


@pytest.mark.slow
@pytest.mark.parametrize("stored", [True, False])
def test_a_head_is_trained_for_a_quantized_target(make_llm, plain, awq, tmp_path, stored):
    model, options = (awq, {}) if stored else (plain, {"quantization": "int4"})
    assert training.train(model, tmp_path, engine=options | {"max_model_len": 24}, minutes=0.1)["training_steps"]
    drafted, alone = (make_llm(model, speculative_config=each, **options) for each in (eagle.drafting(tmp_path), None))
    prompts = models.random_prompts([5])
    assert models.token_ids(drafted.generate(prompts, greedy())) == models.token_ids(alone.generate(prompts, greedy()))
