"""Forms that published checkpoints and their fine-tunes have, and that a freshly made model is not saved in."""

import json

import pytest
import torch
from safetensors.torch import load_file

from specdec.models.checkpoint.files import Checkpoint
from specdec.models.source import ModelSource
from tests.support import eagle, models, vision
from tests.support.engine import greedy
from tests.support.hybrids import assert_exact, make_hybrid
from tests.support.models import random_prompts

EAGER = {"sanitize": False, "graph_config": {"mode": "none"}}


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def rewrite(folder, config):
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.mark.parametrize("family", vision.FAMILIES)
def test_a_vision_models_published_config(make_llm, tmp_path, family):
    folder = vision.make_vision(tmp_path, family, tie_word_embeddings=True)
    oracle, config = vision.Oracle(folder), config_of(folder)
    text, tower = config["text_config"], config["vision_config"]
    text["tie_word_embeddings"] = config.pop("tie_word_embeddings")
    text["eos_token_id"], tower["model_type"] = 7, family
    del tower["rope_parameters"]
    if family == "qwen3_5":
        tower["deepstack_visual_indexes"] = [0]
    else:
        text["rope_scaling"] = rope = text.pop("rope_parameters")
        text["rope_theta"] = rope.pop("rope_theta")
    if family == "qwen2_5_vl":
        text["rope_scaling"] = {"type": "mrope", "mrope_section": rope["mrope_section"]}
        tower["in_chans"] = tower.pop("in_channels")
        config = config.pop("text_config") | config
    (folder / "generation_config.json").unlink()
    assert ModelSource(Checkpoint(str(rewrite(folder, config)))).eos_token_ids == {7}
    given = vision.prompt(2, (2, 3), 3)
    oracle.check([given], make_llm(folder, **EAGER).generate(given, greedy(3, logprobs=3, ignore_eos=True)))


def test_a_text_model_cut_from_a_vision_model(make_llm, tmp_path):
    model = models.oracle(vision.make_vision(tmp_path / "whole", "qwen3_5"))
    model.save_pretrained(folder := tmp_path / "text")
    assert config_of(folder)["model_type"] == "qwen3_5_text"
    assert "model.language_model.norm.weight" in load_file(folder / "model.safetensors")
    eagle.edit_tensors(folder, {"model.visual.pos_embed.weight": torch.zeros(16, 16)})
    assert_exact(model, make_llm(folder, **EAGER).generate(random_prompts([9]), greedy(3, logprobs=3)))


def test_jamba_turns_nothing_whatever_its_config_says(make_llm, tmp_path):
    folder = eagle.edit_config(make_hybrid(tmp_path, "jamba"), rope_parameters={"rope_theta": 1e4})
    assert_exact(models.oracle(folder), make_llm(folder, **EAGER).generate(random_prompts([9]), greedy(3, logprobs=3)))


def test_one_weight_file_beside_the_base_models_index(tmp_path):
    index = {"weight_map": {"lm_head.weight": "model-00001-of-00002.safetensors"}}
    (rewrite(tmp_path, {}) / "model.safetensors.index.json").write_text(json.dumps(index))
    (whole := tmp_path / "model.safetensors").touch()
    assert Checkpoint(str(tmp_path)).weight_files == [whole]
