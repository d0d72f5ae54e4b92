"""Every kind of model and drafter on codes, against the same values as floats."""

import logging

import pytest
import torch

import hal
from examples.acme.hal_acme import Acme
from hal.ops.quantized import matrices
from specdec import LLM, SamplingParams
from specdec.models.checkpoint.codes import Scheme
from tests.support import deepseek, eagle, hybrids, models, mtp, traffic
from tests.support.engine import greedy, step_of, worker_of
from tests.support.threads import answer, engine_on, on_threads

INT4, INT6, INT8 = Scheme("int4", 16, offsets=True), Scheme("int6", 16), Scheme("int8", activations=True)
# As in GGUF's and Qwen3.5's files, parts that are fused differ, and some are not quantized.
MIXED = {
    r"v_proj|experts.*down|lm_head": INT6,
    r"in_proj_[ab]|layers\.1\.mlp\.up_proj": None,
    r"layers\.0\.mlp\.up_proj|embed_tokens": INT8,
    r"_proj|fc\.": INT4,
}
SMALL = {"max_num_seqs": 2, "max_model_len": 48, "graph_config": {"capture_sizes": [2 * (1 + traffic.K)]}}
PROMPTS = models.random_prompts([5, 9])


def kinds_run(ops, monkeypatch):
    """Fills with the kinds of code that reach the backend."""
    kinds, pack, pack_experts = set(), ops.pack, ops.pack_experts

    def note(layer):
        kinds.update(each.kind for _, each in matrices(layer))
        return layer

    claim = hal.supports("quantized", "quantized_experts")
    monkeypatch.setattr(ops, "pack", claim(lambda layer: pack(note(layer))), raising=False)
    monkeypatch.setattr(ops, "pack_experts", claim(lambda layer: pack_experts(note(layer))), raising=False)
    return kinds


@pytest.mark.parametrize("own_kernels", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", traffic.marked(quick=("deepseek-mtp", "qwen3.5-mtp")))
def test_stored_codes_give_the_tokens_and_drafts_of_their_values(
    make_llm, store_as, tmp_path, monkeypatch, name, own_kernels
):
    (model, drafter), (prompts, params) = traffic.SETUPS[name](tmp_path), traffic.requests("vl" in name)
    prompts, params, seen = prompts[:2], [eagle.hot(6, logprobs=0), params[0]], mtp.watch_drafts(monkeypatch)
    store_as({"visual": None} | MIXED, expanded=True)
    plain = make_llm(model, False, speculative_config=drafter, **SMALL | {"graph_config": {"mode": "none"}})
    expected, drafts = plain.generate(prompts, params), [each.logits for each in seen]

    seen.clear()
    store_as({"visual": None} | MIXED)
    backend = hal.load_backend("cpu") if own_kernels else traffic.quantized_backend()
    kinds = kinds_run(backend.ops, monkeypatch)
    llm = make_llm(model, backend=backend, speculative_config=drafter, **SMALL)
    traffic.assert_same(llm.generate(prompts, params), expected)
    torch.testing.assert_close([each.logits for each in seen], drafts, rtol=0, atol=eagle.TOLERANCE)
    assert kinds == {"int4", "int6", "int8"}
    assert llm.stats()["eager_decode_steps"] == 0


@pytest.mark.parametrize("mode", ["fp8", "int8", "int4"])
def test_rounding_on_load_gives_one_model_whatever_the_backend_or_drafter(make_llm, tiny, tiny_draft, mode):
    def run(backend, drafter=None, **options):
        llm = make_llm(tiny, backend=backend, speculative_config=drafter, **SMALL, **options)
        return llm.generate(PROMPTS, greedy(6, logprobs=0))

    expected = run(Acme(), quantization=mode)
    drafter = eagle.drafting(tiny_draft, traffic.K, quantization=mode)
    traffic.assert_same(outputs := run(traffic.quantized_backend(False), drafter, quantization=mode), expected)
    assert any(each.outputs[0].accepted_tokens for each in outputs)
    with pytest.raises(AssertionError):
        traffic.assert_same(run(Acme()), expected)


@pytest.mark.slow
@pytest.mark.parametrize("name", traffic.SETUPS)
def test_every_family_and_drafter_rounds_on_load_and_gives_plain_decodings_tokens(make_llm, tmp_path, name):
    (model, drafter), (prompts, params) = traffic.SETUPS[name](tmp_path), traffic.requests("vl" in name)
    mode = ("fp8", "int8", "int4")[len(name) % 3]
    if drafter and drafter.get("method") != "ngram":
        drafter = drafter | {"quantization": mode}
    expected = make_llm(model, False, dtype="float64", quantization=mode, **SMALL).generate(prompts[:3], params[:3])
    llm = make_llm(model, False, quantization=mode, speculative_config=drafter, **SMALL)
    traffic.assert_same(llm.generate(prompts[:3], params[:3]), expected)


def test_like_neighbours_are_fused_and_nothing_is_widened(make_llm, store_as, tiny):
    store_as(MIXED)
    first, second = step_of(make_llm(tiny, backend=traffic.quantized_backend(False))).model.layers

    def held(projection):
        return [(len(each.weight), each.quantization and each.quantization.kind) for each in projection.layers]

    assert held(first.mixer._qkv) == [(64 + 32, "int4"), (32, "int6")]
    assert held(second.mlp._gate_up) == [(48, "int4"), (48, None)]


@pytest.mark.parametrize("features", [traffic.QUANTIZED, ("quantized",)])
def test_a_tied_table_is_held_once(make_llm, store_as, tmp_path, caplog, features):
    models.make_model(tmp_path, tie_word_embeddings=True)
    store_as({"embed": INT8}, expanded=True)
    plain = make_llm(tmp_path, backend=traffic.declaring_backend((), False))
    store_as({"embed": INT8})
    llm = make_llm(tmp_path, backend=traffic.declaring_backend(features, False))
    traffic.assert_same(*(each.generate(PROMPTS, greedy(4, logprobs=0)) for each in (llm, plain)))
    kept = "quantized_rows" in features
    assert plain.stats()["weight_bytes"] - llm.stats()["weight_bytes"] == kept * models.VOCABULARY * (3 * 32 - 4)
    assert ("are expanded" in caplog.text) != kept


@pytest.mark.parametrize("odd", [r"experts\.1\.up_proj", r"down_proj"])
def test_experts_that_differ_are_expanded(make_llm, store_as, tmp_path, caplog, odd):
    model, schemes = hybrids.make_hybrid(tmp_path, "qwen3_moe"), {odd: INT8 if "up" in odd else None, "experts": INT4}
    store_as(schemes, expanded=True)
    expected = make_llm(model, False).generate(PROMPTS, greedy(4, logprobs=0))
    store_as(schemes)
    with caplog.at_level(logging.WARNING):
        llm = make_llm(model, backend=traffic.quantized_backend(False))
    traffic.assert_same(llm.generate(PROMPTS, greedy(4, logprobs=0)), expected)
    assert caplog.text.count("are expanded") == 1


ROUTED = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 96}


@pytest.mark.parametrize(
    ("family", "config", "options"),
    [
        ("qwen2", {"tie_word_embeddings": True, "vocab_size": 131}, {}),  # an MLP of three groups
        ("qwen3_moe", ROUTED, {}),
        ("qwen3_moe", ROUTED | {"head_dim": 64, "num_attention_heads": 6}, {"quantization": "int8"}),
        ("qwen3_moe", ROUTED | {"head_dim": 64}, {"quantization": "int4", "load_format": "dummy"}),
        ("llama", {"intermediate_size": 50}, {"quantization": "fp8"}),
        ("deepseek_v3", deepseek.CONFIGS["deepseek_v3"] | {"v_head_dim": 8, "moe_intermediate_size": 20}, {}),
    ],
)
def test_two_ranks_get_one_ranks_logits(store_as, tmp_path, monkeypatch, family, config, options):
    model = models.make_model(tmp_path, family, **config)
    backends = [traffic.quantized_backend(False) for _ in range(3)]
    kinds = kinds_run(backends[0].ops, monkeypatch)
    store_as({} if options else MIXED)
    monkeypatch.setattr(hal, "load_backend", lambda name: backends.pop())
    ((tokens, logits),), shared = (
        on_threads(size, lambda group: answer(engine_on(group, model, dtype="float32", **options))) for size in (1, 2)
    )
    assert kinds
    for own_tokens, own_logits in shared:
        assert own_tokens == tokens
        torch.testing.assert_close(own_logits, logits, atol=1e-4, rtol=0)


def test_a_quantized_models_plain_tied_table_is_held_once_by_the_cpus_kernels(tmp_path):
    folder = models.make_model(tmp_path, tie_word_embeddings=True, vocab_size=4096)
    prompt, greedy = {"prompt_token_ids": [4095, 7, 1000]}, SamplingParams(temperature=0, max_tokens=6)
    options = {"backend": "cpu", "quantization": "int8", "max_model_len": 64}
    with LLM(folder, dtype="float32", **options) as llm, LLM(folder, dtype="float64", **options) as expanded:
        table = 4096 * worker_of(llm).source.arch.hidden * 4
        assert table < llm.stats()["weight_bytes"] < 1.5 * table
        assert llm.generate(prompt, greedy)[0].outputs == expanded.generate(prompt, greedy)[0].outputs
