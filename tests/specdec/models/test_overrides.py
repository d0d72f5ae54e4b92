"""A tokenizer, a chat template, config changes and sampling defaults in place of the checkpoint's own."""

import json
import shutil

import pytest
import torch

from specdec import SamplingParams, SpecdecError
from specdec.config import EngineConfig
from specdec.frontend.preflight import Preflight
from specdec.models.source import ModelSource
from tests.support import models, text, vision, windowed

GREEDY = SamplingParams(temperature=0, max_tokens=6)
HELLO = {"messages": [{"role": "user", "content": "hi"}]}
TEMPLATE = "{% for m in messages %}\n[{{ m.content }}]\n{% endfor %}\n>"
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}


def source(model, **options):
    return ModelSource.open(EngineConfig.parse("config", {"model": model} | options))


@pytest.fixture(scope="module")
def bare(tiny, tmp_path_factory):
    """The tiny model with no tokenizer."""
    return shutil.copytree(tiny, tmp_path_factory.mktemp("bare") / "m", ignore=shutil.ignore_patterns("tok*", "chat*"))


@pytest.fixture(scope="module")
def backwards(tmp_path_factory):
    """A tokenizer with no model, whose ids are the tiny one's in reverse."""
    return models.add_tokenizer(tmp_path_factory.mktemp("backwards"), range(127, -1, -1))


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_the_given_tokenizer_and_template_make_the_prompt(make_llm, bare, backwards, tiny_oracle, tmp_path, ranks):
    (path := tmp_path / "chat.jinja").write_text(TEMPLATE)
    sharded = (
        {"backend": "cpu", "tensor_parallel_size": ranks, "hf_overrides": {"use_cache": False}} if ranks > 1 else {}
    )
    (output,) = make_llm(bare, tokenizer=backwards, chat_template=path, **sharded).generate(HELLO, GREEDY)
    assert output.prompt_token_ids == [127 - code for code in b"[hi]\n>"]
    assert output.outputs[0].text == "".join(chr(127 - token) for token in output.outputs[0].token_ids)
    models.assert_greedy(tiny_oracle, output.prompt_token_ids, output.outputs[0].token_ids)


def test_a_drafter_is_checked_against_the_given_tokenizer(make_llm, bare, tiny, backwards):
    drafter = {"model": tiny, "num_speculative_tokens": 2}
    (output,) = make_llm(bare, tokenizer=tiny, speculative_config=drafter).generate("ab", GREEDY)
    assert output.outputs[0].accepted_tokens
    with pytest.raises(SpecdecError, match="has another vocabulary"):
        make_llm(bare, tokenizer=backwards, speculative_config=drafter)
    assert make_llm(tiny, tokenizer=backwards, speculative_config=drafter).stats()["drafter"] == "draft_model"


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("windows.jinja", TEMPLATE.replace("\n", "\r\n").encode("utf-8-sig")),
        ("wide.txt", TEMPLATE.encode("utf-16")),
        ("tokenizer_config.json", json.dumps({"chat_template": TEMPLATE}).encode()),
    ],
    ids=range(3),
)
def test_a_template_file_however_it_was_saved(tiny, tmp_path, name, content):
    (path := tmp_path / name).write_bytes(content)
    assert bytes(Preflight({"model": tiny, "chat_template": path}).encode(HELLO)) == b"[hi]\n>"


def test_what_cannot_stand_in_is_refused(tiny, bare, tmp_path):
    (tmp_path / "empty.jinja").touch()
    text.build("byte-level").save_pretrained(tmp_path / "large")
    for options, message in [
        ({"tokenizer": tmp_path}, "holds no tokenizer"),
        ({"tokenizer": tmp_path / "absent"}, "`tokenizer` cannot be opened"),
        ({"tokenizer": tmp_path / "large"}, "is another model's"),
        ({"chat_template": "absent.jinja"}, "Cannot read absent.jinja"),
        ({"chat_template": tmp_path / "empty.jinja"}, "holds no chat_template"),
        ({"chat_template": "a\n{% if %}"}, "chat_template, line 2"),
        ({"chat_template": TEMPLATE, "model": bare}, "chat_template needs a tokenizer"),
        ({"hf_overrides": lambda config: config}, "hf_overrides must be a mapping"),
        ({"hf_overrides": {"a": {1}}}, "a mapping of JSON values"),
        ({"rope_scaling": {"rope_type": "su", "factor": 2.0}}, "RoPE type 'su'"),
        ({"override_generation_config": {"top_p": 2}}, "In override_generation_config, top_p must be"),
        ({"override_generation_config": {"temprature": 1}}, "Did you mean 'temperature'"),
        ({"generation_config": tmp_path}, "Cannot read .*generation_config.json"),
    ]:
        with pytest.raises(SpecdecError, match=message):
            source(**{"model": tiny} | options)


def test_rope_overrides_run_as_an_edited_config_does(make_llm, tmp_path):
    plain = models.make_model(tmp_path / "plain", rope_parameters={"rope_type": "default", "rope_theta": 50.0})
    edited = models.make_model(tmp_path / "edited", rope_parameters=YARN | {"rope_theta": 50.0})
    (prompt,) = models.random_prompts([140])
    (output,) = make_llm(plain, sanitize=False, hf_overrides={"rope_scaling": YARN}).generate(prompt, GREEDY)
    models.assert_greedy(models.oracle(edited), output.prompt_token_ids, output.outputs[0].token_ids)


@pytest.mark.parametrize("key", ["rope_scaling", "rope_parameters"])
@pytest.mark.parametrize(
    "stored",
    [
        {"rope_theta": 50.0, "rope_scaling": None},
        {"rope_theta": 50.0, "rope_scaling": {"type": "linear", "factor": 2.0}},
        {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 50.0}},
    ],
)
def test_either_spelling_of_rope_replaces_either(tiny, tmp_path, stored, key):
    config = json.loads((tiny / "config.json").read_text())
    del config["rope_parameters"]

    def frequencies(saved, **overrides):
        (tmp_path / "config.json").write_text(json.dumps(config | saved))
        return source(tmp_path, hf_overrides=overrides).arch.frequencies.tolist()

    assert frequencies(stored, **{key: YARN}) == frequencies({"rope_parameters": YARN | {"rope_theta": 50.0}})
    assert frequencies(stored, **{key: None}, rope_theta=9.0) == frequencies({"rope_theta": 9.0})


def test_a_vision_models_decoder_takes_the_overrides_and_can_run_alone(make_llm, tmp_path):
    folder = vision.make_vision(tmp_path, "qwen3_vl")
    longer = {"rope_parameters": YARN | {"factor": 1024.0}}
    for overrides in (longer, {"text_config": longer}):
        assert source(folder, hf_overrides=overrides).arch.max_positions == 128 * 1024
    whole, alone = (make_llm(folder, sanitize=False, language_model_only=only) for only in (False, True))
    prompt = {"prompt_token_ids": [5, 6, 7]}
    assert models.token_ids(alone.generate(prompt, GREEDY)) == models.token_ids(whole.generate(prompt, GREEDY))
    assert alone.stats()["weight_bytes"] < whole.stats()["weight_bytes"]


def test_sampling_defaults(tiny, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "m")
    (folder / "generation_config.json").write_text('{"do_sample": false, "top_k": 5, "eos_token_id": 9}')
    (tmp_path / "generation_config.json").write_text('{"top_k": 7}')
    for options, expected in [
        ({}, (0, 5)),
        ({"generation_config": "vllm"}, (1, 0)),
        ({"generation_config": tmp_path}, (1, 7)),
        ({"override_generation_config": {"temperature": 0.5}}, (0.5, 5)),
    ]:
        preflight = Preflight({"model": folder} | options)
        params = preflight.sampling_params({})
        assert (params.temperature, params.top_k, preflight.source.eos_token_ids) == (*expected, {9})


@pytest.mark.parametrize("name", ["gpt-oss", "gemma3"])
def test_a_lower_depth_cuts_the_layer_types_too(tmp_path, name):
    config = windowed.config_of(name)
    (tmp_path / "config.json").write_text(json.dumps(config))
    windows = [windowed.WINDOW if kind == windowed.SLIDING else None for kind in config["layer_types"]]
    assert source(tmp_path, hf_overrides={"num_hidden_layers": 2}).arch.windows == tuple(windows[:2])


@pytest.mark.parametrize(
    "overrides",
    [{"rope_scaling": YARN, "rope_theta": 50.0}, {"rope_parameters": {windowed.FULL: YARN | {"rope_theta": 50.0}}}],
)
def test_rope_that_is_given_by_layer_type(tmp_path, overrides):
    def read(config, **options):
        (tmp_path / "config.json").write_text(json.dumps(config))
        family = source(tmp_path, **options).family
        return [each.frequencies.tolist() for each in family._archs], family.arch.max_positions

    config = windowed.config_of("gemma3")
    meant = config | {"rope_parameters": config["rope_parameters"] | {windowed.FULL: YARN | {"rope_theta": 50.0}}}
    assert read(config, hf_overrides=overrides) == read(meant) != read(config)
    assert read(meant)[1] == 4 * 128


@pytest.mark.parametrize("choice", ["auto", "vllm"])
def test_the_checkpoints_suppressed_tokens_are_never_sampled(make_llm, bare, tiny_oracle, tmp_path, choice):
    prompt = [5, 6, 7]
    first, second = tiny_oracle(torch.tensor([prompt])).logits[0, -1].topk(2).indices.tolist()
    folder = shutil.copytree(bare, tmp_path / "m")
    (folder / "generation_config.json").write_text(json.dumps({"suppress_tokens": [first]}))
    llm = make_llm(folder, sanitize=False, generation_config=choice, graph_config={"mode": "none"})
    assert llm.generate({"prompt_token_ids": prompt}, GREEDY)[0].outputs[0].token_ids[0] == second
