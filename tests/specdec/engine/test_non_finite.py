"""Logits that are not finite end their own sample, and touch no other."""

import shutil

import pytest
import torch
from safetensors.torch import load_file

from specdec import LLM, SamplingParams
from specdec.worker.runner import Runner
from tests.support import deepseek, eagle, hybrids, models, mtp
from tests.support.engine import backend_with, cache_of, greedy, use_script
from tests.support.models import random_prompts, token_ids
from tests.support.npu import emulated

BAD = 0  # the token whose embedding is NaN; it is also what a drafter with NaN logits proposes
NEVER_BAD = {"logit_bias": {BAD: -100}}
EAGER = {"sanitize": False, "graph_config": {"mode": "none"}}
EMBEDDING = "model.embed_tokens.weight"
NGRAM = {"method": "ngram", "num_speculative_tokens": 3}


def spoilt(source, folder, name=EMBEDDING, at=BAD, value=torch.nan):
    tensor = load_file(source / "model.safetensors")[name].clone()
    tensor[at] = value
    return eagle.edit_tensors(shutil.copytree(source, folder, dirs_exist_ok=True), {name: tensor})


def ids(*tokens):
    return {"prompt_token_ids": list(tokens)}


def samples(outputs):
    return [output.outputs[0] for output in outputs]


def make(folder, family):
    if family == "deepseek_v3":
        return deepseek.make_deepseek(folder)
    return models.make_model(folder, family) if family == "qwen3" else hybrids.make_hybrid(folder, family)


@pytest.fixture(scope="module")
def allergic(tiny, tmp_path_factory):
    """`tiny`, unless it reads `BAD`."""
    return spoilt(tiny, tmp_path_factory.mktemp("allergic"))


@pytest.mark.parametrize("dtype", ["float32", pytest.param("bfloat16", marks=pytest.mark.slow)])
@pytest.mark.parametrize("family", ["qwen3", "jamba", "qwen3_5_text", "deepseek_v3"])
def test_one_nan_in_any_tensor_is_an_error(make_llm, tmp_path, family, dtype):
    """No kernel may turn it into a number, as a clamp or a maximum can."""
    sound, prompt, wrong = make(tmp_path / "sound", family), [5, 9, 77, 3, 41, 8], []
    kinds = {name.translate(dict.fromkeys(b"0123456789")): name for name in load_file(sound / "model.safetensors")}
    for name in kinds.values():
        if ".experts." in name or (name.startswith(deepseek.HEAD) and family == "deepseek_v3") or "correction" in name:
            continue  # whether these are reached depends on the routing, or on a drafter
        at = (prompt[2], 0) if name == EMBEDDING else (0,) * load_file(sound / "model.safetensors")[name].ndim
        with make_llm(spoilt(sound, tmp_path / "bad", name, at), finite=False, dtype=dtype, **EAGER) as llm:
            (sample,) = samples(llm.generate(ids(*prompt), greedy(2)))
        if (sample.finish_reason, sample.token_ids) != ("error", []):
            wrong.append(name)
    assert wrong == []


@pytest.mark.parametrize("value", [torch.inf, -torch.inf])
def test_one_infinite_logit_is_an_error(make_llm, tiny, tmp_path, value, caplog):
    llm = make_llm(spoilt(tiny, tmp_path, "lm_head.weight", (7, 0), value), finite=False)
    (output,) = llm.generate("Hello", SamplingParams(n=2, logprobs=1))
    for sample in output.outputs:
        assert (sample.finish_reason, sample.text, sample.token_ids, sample.logprobs) == ("error", "", [], [])
        assert "not finite" in sample.stop_reason and "checkpoint" in sample.stop_reason
    assert caplog.text.count("not finite") == 1
    assert llm.stats()["free_blocks"] == llm.stats()["num_blocks"]


def test_an_overflow_names_float16_and_its_remedy_works(make_llm, tiny, tmp_path):
    folder = spoilt(tiny, tmp_path, "model.layers.0.mlp.down_proj.weight", slice(None), 6e4)
    (sample,) = samples(make_llm(folder, finite=False, dtype="float16").generate("Hello", greedy(3)))
    assert sample.finish_reason == "error"
    assert "float16 overflowed: set dtype to bfloat16" in sample.stop_reason
    assert samples(make_llm(folder, dtype="bfloat16").generate("Hello", greedy(3)))[0].finish_reason == "length"


@pytest.mark.parametrize(
    ("method", "mode", "overlap"),
    [
        (None, "none", False),
        ("ngram", "full", True),
        ("draft_model", "full_decode_only", False),
        ("eagle", "full", True),
    ],
)
def test_the_others_go_on_and_the_sample_keeps_what_came_before(
    make_llm, tiny, allergic, tiny_draft, backend_name, tmp_path, method, mode, overlap
):
    # The first fails in its prompt, and the second once it has written `BAD`. Later ones share a prefix with the first,
    # and are padded into blocks that those two have left.
    prefix = list(range(20, 29))
    prompts = [ids(*prefix, BAD, 4, 4), ids(7, 8, 7, 8), *random_prompts([9, 3], seed=1), ids(*prefix, 5), ids(6, 6, 6)]
    params = [greedy(9, logprobs=1, **NEVER_BAD)] * len(prompts)
    params[1] = greedy(9, logit_bias={BAD: 100})
    expected = samples(make_llm(tiny, **EAGER).generate(prompts, params))

    drafter = NGRAM if method == "ngram" else eagle.drafting(tiny_draft) if method else None
    if method == "eagle":
        drafter = eagle.drafting(eagle.Head(version=1).save(tmp_path))
    options = {"block_size": 4, "num_blocks": 14, "max_model_len": 24, "max_num_seqs": 3}
    backend = backend_with(backend_name, overlap=overlap)
    llm = make_llm(
        allergic, finite=False, backend=backend, speculative_config=drafter, graph_config={"mode": mode}, **options
    )
    first, second, *others = samples(llm.generate(prompts, params))
    assert (first.finish_reason, first.token_ids) == ("error", [])
    assert (second.finish_reason, second.token_ids) == ("error", [BAD])
    assert "at output token 2" in second.stop_reason
    for sample, wanted in zip(others, expected[2:], strict=True):
        assert (sample.finish_reason, sample.token_ids) == ("length", wanted.token_ids)
        assert sample.cumulative_logprob == pytest.approx(wanted.cumulative_logprob, abs=1e-3)


def test_a_failed_request_leaves_no_nan_to_trouble_the_next(make_llm, tiny, tiny_oracle, tmp_path):
    prefix, bad = list(range(20, 29)), 99  # padding reads token 0
    options = {"block_size": 4, "num_blocks": 6, "graph_config": {"mode": "full"}}
    llm = make_llm(spoilt(tiny, tmp_path, at=bad), finite=False, sanitize=False, **options)
    assert samples(llm.generate(ids(*prefix, bad, 4), greedy()))[0].finish_reason == "error"
    (sample,) = samples(llm.generate(ids(*prefix, 5, 4), greedy(6)))
    models.assert_greedy(tiny_oracle, [*prefix, 5, 4], sample.token_ids)
    assert (llm.stats()["non_finite_rechecks"], llm.stats()["prefix_cache_hit_tokens"]) == (1, 0)
    assert cache_of(llm).isfinite().all()


def test_a_rejected_draft_that_gives_nan_changes_nothing(make_llm, tiny, allergic, monkeypatch, caplog):
    prompts, params = random_prompts([5, 6], seed=2), greedy(8, **NEVER_BAD)
    plain = make_llm(tiny, **EAGER).generate(prompts, params)
    expected = [list(tokens) for tokens in token_ids(plain)]
    plain[0].outputs[0].token_ids[2] = BAD
    use_script(monkeypatch, plain, 3)
    llm = make_llm(allergic, finite=False)
    assert token_ids(llm.generate(prompts, params)) == expected
    assert llm.stats()["non_finite_rechecks"]
    assert caplog.text.count("read again alone") == 1


@pytest.mark.parametrize("method", ["draft_model", "eagle", "mtp"])
def test_nan_in_a_drafter_alone_changes_nothing(make_llm, tiny, tmp_path, method):
    if method == "mtp":
        sound = deepseek.make_deepseek(tmp_path / "sound")
        target, drafter = spoilt(sound, tmp_path / "bad", f"{deepseek.HEAD}eh_proj.weight"), mtp.drafting()
    else:
        sound = target = source = tiny
        layer = "model.layers.0"
        if method == "eagle":
            source, layer = eagle.Head(version=1).save(tmp_path / "head"), "transformer"
        drafter = eagle.drafting(spoilt(source, tmp_path / "bad", f"{layer}.self_attn.v_proj.weight"))
    prompts, params = random_prompts([5, 9]), SamplingParams(seed=1, max_tokens=8)
    llm = make_llm(target, sanitize=False, speculative_config=drafter)
    assert token_ids(llm.generate(prompts, params)) == token_ids(make_llm(sound, **EAGER).generate(prompts, params))
    assert llm.stats()["drafted_tokens"]


@pytest.mark.parametrize("family", ["jamba", "qwen3_5_text", "deepseek_v3"])
def test_other_kinds_of_cache_recover_too(make_llm, tmp_path, family):
    sound = make(tmp_path / "sound", family)
    prompts, params = [ids(3, 4, BAD, 4, 3), *random_prompts([7, 4, 5], seed=1)], greedy(6, **NEVER_BAD)
    llm = make_llm(spoilt(sound, tmp_path / "bad"), finite=False, max_num_seqs=2, speculative_config=NGRAM)
    first, *others = llm.generate(prompts, params)
    assert first.outputs[0].finish_reason == "error"
    assert token_ids(others) == token_ids(make_llm(sound, **EAGER).generate(prompts[1:], params))


def test_on_the_ascend_emulator_with_one_wait_a_step(tmp_path, monkeypatch):
    sound = models.make_model(tmp_path / "sound", head_dim=64)
    options = {"backend": "ascend", "dtype": "float16", "speculative_config": NGRAM, "max_num_seqs": 2}
    prompts, params, steps, submit = [ids(3, BAD, 4), ids(5, 6, 5, 6)], greedy(6, **NEVER_BAD), [], Runner.submit
    with emulated() as device, LLM(spoilt(sound, tmp_path / "bad"), **options) as llm:
        alone = llm.generate(prompts[1], params)
        monkeypatch.setattr(Runner, "submit", lambda *call: steps.append(call) or submit(*call))
        device.waits.clear()
        failed, other = llm.generate(prompts, params)
        assert len(device.waits) == len(steps)
    assert failed.outputs[0].finish_reason == "error"
    assert token_ids([other]) == token_ids(alone)


@pytest.mark.slow
def test_across_ranks(allergic, tiny_oracle):
    with LLM(allergic, backend="cpu", dtype="float32", tensor_parallel_size=2, max_num_seqs=2) as llm:
        failed, other = samples(llm.generate([ids(3, BAD, 4), ids(5, 6)], greedy(6, **NEVER_BAD)))
    assert failed.finish_reason == "error"
    models.assert_greedy(tiny_oracle, [5, 6], other.token_ids)
