"""What a user puts in place of a checkpoint's own config, generation defaults and tokenizer."""

import logging
import re
from pathlib import Path
from typing import Any

import jinja2

from specdec.common import checks
from specdec.common.textfiles import read_json_object
from specdec.errors import SpecdecError
from specdec.models.checkpoint.files import Checkpoint
from specdec.models.checkpoint.tokenizer import Tokenizer
from specdec.sampling import SamplingParams

log = logging.getLogger(__name__)

_ROPE_KEYS = ("rope_scaling", "rope_parameters", "rope_theta")
_FULL = "full_attention"
_PER_LAYER = re.compile("layer.*(type|freq)|pattern|no_rope_layers|_types|type_list")
_NOT_SCALING = ("rope_theta", "partial_rotary_factor", "mrope_section", "mrope_interleaved")


def model_config(config: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """A section such as `text_config` is changed key by key. A key of the decoder's finds its way into that one."""
    config, text = dict(config), config.get("text_config")
    text = text if isinstance(text, dict) else {}
    inner = {key: value for key, value in overrides.items() if text and (key in _ROPE_KEYS or key in text)}
    inner.pop("model_type", None)  # each level has its own
    if inner:
        config["text_config"] = model_config(text, inner)
    if isinstance(depth := overrides.get("num_hidden_layers"), int) and not text:
        config |= _cut_to(config, depth)
    for key, value in overrides.items():
        if key in _ROPE_KEYS or (key in inner and key not in config):
            continue
        if key == "text_config" and not text:  # an older config has the decoder's keys at its top
            config = model_config(config, checks.mapping("hf_overrides.text_config", value))
        elif key in ("text_config", "vision_config") and isinstance(config.get(key), dict):
            config[key] = model_config(config[key], checks.mapping(f"hf_overrides.{key}", value))
        else:
            if key not in config:
                log.warning("hf_overrides sets %.80r, which the model's config does not have.", key)
            config[key] = value
    return _with_rope(config, overrides) if not text and overrides.keys() & _ROPE_KEYS else config


def _cut_to(config: dict[str, Any], depth: int) -> dict[str, Any]:
    """The first entries of each list that has one for each layer. Some configs state their depth in no other way."""
    stated = config.get("num_hidden_layers") or len(config.get("layers_block_type") or ())
    lists = {key: value for key, value in config.items() if isinstance(value, list | str) and _PER_LAYER.search(key)}
    return {key: value[:depth] for key, value in lists.items() if len(value) == stated and not key.startswith("mtp")}


def _with_rope(config: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """The scaling has two spellings, and transformers would let the file's hide the user's, or lose the base."""
    rope = checks.mapping("The model's RoPE", config.get("rope_scaling") or config.get("rope_parameters") or {})
    if isinstance(rope.get(_FULL), dict):  # by layer type, where plain keys are for the layers that see everything
        given = checks.mapping(
            "hf_overrides' RoPE", overrides.get("rope_parameters") or overrides.get("rope_scaling") or {}
        )
        typed = {kind: {"rope_parameters": own} for kind, own in given.items() if kind in rope}
        plain = {key: overrides[key] for key in (["rope_theta"] if typed else _ROPE_KEYS) if key in overrides}
        typed[_FULL] = typed.get(_FULL, {}) | plain
        rope |= {kind: _changed_rope(rope[kind] or {}, own) for kind, own in typed.items()}
    else:
        rope = _changed_rope(rope, overrides)
    return {key: value for key, value in config.items() if key != "rope_scaling"} | {"rope_parameters": rope}


def _changed_rope(rope: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    for key in ("rope_scaling", "rope_parameters"):
        if key in overrides:
            kept = {name: rope[name] for name in _NOT_SCALING if name in rope}
            rope = kept | checks.mapping(f"hf_overrides.{key}", overrides[key] or {"rope_type": "default"})
    return rope | {key: overrides[key] for key in ("rope_theta",) if key in overrides}


def generation_config(checkpoint: Checkpoint, choice: str, overrides: dict[str, Any]) -> dict[str, Any]:
    """`choice` is auto, vllm for no sampling defaults, or a folder. The checkpoint's end and banned tokens stay."""
    try:
        SamplingParams(**{key.replace("_new_", "_"): value for key, value in overrides.items()})
    except SpecdecError as error:
        raise SpecdecError(f"In override_generation_config, {error}") from None
    config = checkpoint.generation_config
    if choice != "auto":
        chosen = {} if choice == "vllm" else read_json_object(Path(choice) / "generation_config.json")
        config = {key: config.get(key) for key in ("eos_token_id", "suppress_tokens")} | chosen
    return config | overrides | ({"do_sample": True} if "temperature" in overrides else {})


class _TokenizerFiles(Checkpoint):
    """A folder or a repository that need hold no model."""

    def _read_config(self) -> dict[str, Any]:
        return {}


def other_tokenizer(name: str, revision: str | None, vocabulary: int) -> Tokenizer:
    """`vocabulary` is the model's. Added tokens may lie past it, as they do in some checkpoints' own tokenizers."""
    try:
        files = _TokenizerFiles(name, revision)
    except SpecdecError as error:
        raise SpecdecError(f"The `tokenizer` cannot be opened. {error}") from error
    if (tokenizer := Tokenizer.find(files)) is None:
        raise SpecdecError(f"{name} holds no tokenizer. `tokenizer` is a folder or a hub name with a tokenizer.json.")
    if (size := tokenizer.inner.vocab_size) > vocabulary:
        raise SpecdecError(f"The tokenizer {name} is another model's: it has {size} tokens, and this one {vocabulary}.")
    return tokenizer


def set_chat_template(tokenizer: Tokenizer | None, template: str) -> None:
    if tokenizer is None:
        raise SpecdecError("chat_template needs a tokenizer, and this model has none. Name one with `tokenizer`.")
    tokenizer.inner.chat_template = template
    try:
        tokenizer.inner.apply_chat_template([{"role": "user", "content": "Hello"}], tokenize=False)
    except jinja2.TemplateSyntaxError as error:
        raise SpecdecError(f"chat_template, line {error.lineno}: {error.message}") from error
    except Exception as error:  # a template can raise anything, and may only want other messages
        log.warning("chat_template fails on a single user message: %.200s", error)
