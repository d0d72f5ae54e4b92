"""The engine's options. Each is at once an `LLM` argument, a YAML key and a flag."""

import json
import os
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, fields
from functools import partial
from pathlib import Path
from typing import Any, Self

import hal
from specdec.common import checks
from specdec.common.textfiles import read_json_object, read_text
from specdec.common.vllm.table import REFUSED_METHODS
from specdec.common.vllm.translation import Translator, respelt
from specdec.common.yamlfiles import read_yaml
from specdec.errors import SpecdecError

DTYPES = ("auto", "float64", "float32", "bfloat16", "float16")
GRAPH_MODES = ("auto", "none", "piecewise", "full_decode_only", "full")
METHODS = ("ngram", "draft_model", "eagle", "eagle3", "mtp", "dflash", "dspark", "suffix")
LOOKUPS = ("ngram", "suffix")  # the methods that have no model
MAX_DRAFT_TOKENS = 64
MAX_TREE_NODES = 128
MAX_TAPS = 64
MAX_ROPE_THETA = 1e15
MAX_TEMPLATE_MIB = 1
GENERATION_KEYS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty", "max_new_tokens")

Check = Callable[[str, Any], Any]


def _option(default: Any, check: Check) -> Any:
    return field(default=default, metadata={"check": check})


def _between(low: int, high: int) -> Check:
    return partial(checks.integer, low=low, high=high)


def _among(choices: tuple[str, ...]) -> Check:
    return partial(checks.choice, choices=choices)


def _location(name: str, value: Any) -> str:
    return checks.text(name, os.fspath(value) if isinstance(value, os.PathLike) else value)


def _revision(name: str, value: Any) -> str:
    """YAML reads a tag such as 1.10, or a short hash of digits, as a number and loses its spelling."""
    if not isinstance(value, str) or not value.isprintable() or not 0 < len(value) < 256 or ".." in value:
        raise checks.refuse(name, "a branch, a tag or a commit hash, in quotes if it looks like a number", value)
    return value


def _backend(name: str, value: Any) -> str | hal.Backend:
    return value if isinstance(value, hal.Backend) else checks.text(name, value)


def _keywords(name: str, value: Any) -> dict[str, Any]:
    return {checks.text(f"A key of {name}", key): entry for key, entry in checks.mapping(name, value).items()}


def _dtype(name: str, value: Any) -> str:
    spelt = str(value).removeprefix("torch.").lower()
    return checks.choice(name, {"half": "float16", "float": "float32"}.get(spelt, spelt), DTYPES)


def _quantization(name: str, value: Any) -> str | None:
    """None is auto. Whether another name is right depends on the checkpoint."""
    return None if checks.text(name, value).lower() == "auto" else value.lower()


def _cache_dtype(name: str, value: Any) -> str:
    return "fp8" if checks.text(name, value).lower() == "fp8_e4m3" else checks.choice(name, value, ("auto", "fp8"))


def _model_impl(name: str, value: Any) -> str:
    """vLLM calls its native families `vllm`."""
    return "native" if str(value).lower() == "vllm" else checks.choice(name, value, ("auto", "native", "transformers"))


def _method(name: str, value: Any) -> str:
    """vLLM also names MTP by family, as in `deepseek_mtp`, and has an `ngram_gpu`."""
    spelt = checks.text(name, value).lower()
    if spelt in REFUSED_METHODS:
        raise SpecdecError(f"vLLM's {name} {spelt} is not supported. Choices: {', '.join(METHODS)}.")
    return "mtp" if spelt.endswith("_mtp") else "ngram" if spelt == "ngram_gpu" else checks.choice(name, value, METHODS)


def _count_or_auto(name: str, value: Any, most: int) -> int | str:
    if not isinstance(value, str):
        return checks.integer(name, value, 0, most)
    if value.lower() != "auto":
        raise checks.refuse(name, f"auto or an unquoted integer from 0 to {most}", value)
    return "auto"


def _sizes(name: str, value: Any) -> tuple[int, ...]:
    return tuple(checks.integer("A capture size", size, 1, 2**24) for size in checks.sequence(name, value, 4096))


def _layers(name: str, value: Any) -> tuple[int, ...]:
    if not (layers := checks.sequence(name, value, MAX_TAPS)):
        raise checks.refuse(name, "a list of at least one layer", value)
    return tuple(checks.integer(f"An entry of {name}", layer, 0, 2**24) for layer in layers)


def _json_keywords(name: str, value: Any) -> dict[str, Any]:
    """Other ranks get the config as JSON."""
    try:
        return json.loads(json.dumps(_keywords(name, value)))
    except (TypeError, ValueError, RecursionError):
        raise checks.refuse(name, "a mapping of JSON values", value) from None


def _chat_template(name: str, value: Any) -> str:
    """The template's text, which is `value` itself or is in the file that it names."""
    if _is_template(given := _location(name, value)):
        return given
    try:
        if given.lower().endswith(".json"):  # a tokenizer's or a processor's config
            text = read_json_object(Path(given)).get("chat_template")
        else:
            text = read_text(given, MAX_TEMPLATE_MIB)
    except SpecdecError as error:
        raise SpecdecError(f"{name} is a Jinja template, or a file that holds one. {error}") from error
    if not _is_template(text):
        raise SpecdecError(f"{given} holds no {name}: a Jinja template has {{{{ or {{% in it.")
    return str(text)


def _is_template(text: Any) -> bool:
    return isinstance(text, str) and ("{{" in text or "{%" in text)


class _Options:
    @classmethod
    def parse(cls, name: str, given: Any) -> Self:
        """Check a mapping of options. A None stands for the default."""
        known = {option.name: option.metadata["check"] for option in fields(cls)}  # type: ignore[arg-type]
        prefix = "" if name == "config" else f"{name}."
        given = checks.mapping(name, given, known)
        return cls(**{key: known[key](prefix + key, value) for key, value in given.items() if value is not None})


@dataclass(frozen=True)
class SpeculativeConfig(_Options):
    method: str | None = _option(None, _method)
    model: str | None = _option(None, _location)
    revision: str | None = _option(None, _revision)
    quantization: str | None = _option(None, _quantization)
    num_speculative_tokens: int | str = _option("auto", partial(_count_or_auto, most=MAX_DRAFT_TOKENS))
    prompt_lookup_min: int | None = _option(None, _between(1, 32))
    prompt_lookup_max: int | None = _option(None, _between(1, 32))
    rope_theta: float | None = _option(None, partial(checks.number, low=1, high=MAX_ROPE_THETA))
    norm_output: bool | None = _option(None, checks.flag)
    feature_layers: tuple[int, ...] | None = _option(None, _layers)
    tree_nodes: int | str | None = _option(None, partial(_count_or_auto, most=MAX_TREE_NODES))
    lookup: bool | None = _option(None, checks.flag)
    share_across_requests: bool | None = _option(None, checks.flag)

    def __post_init__(self) -> None:
        if self.revision and not self.checkpoint:
            raise SpecdecError("speculative_config.revision goes with a drafter's `model` on the hub.")

    @property
    def checkpoint(self) -> str | None:
        """`model`, unless that is vLLM's other way to name the n-gram method."""
        return None if self.model in ("ngram", "[ngram]") and self.method in (None, "ngram") else self.model


@dataclass(frozen=True)
class GraphConfig(_Options):
    mode: str = _option("auto", _among(GRAPH_MODES))
    capture_sizes: tuple[int, ...] | None = _option(None, _sizes)
    max_capture_size: int | None = _option(None, _between(1, 2**24))


@dataclass(frozen=True)
class EngineConfig(_Options):
    """As the user gave it: a None is settled at load, from the model and the backend."""

    model: str = _option("", _location)
    revision: str | None = _option(None, _revision)
    backend: str | hal.Backend = _option("auto", _backend)
    backend_options: dict[str, Any] | None = _option(None, _keywords)
    dtype: str = _option("auto", _dtype)
    quantization: str | None = _option(None, _quantization)
    kv_cache_dtype: str = _option("auto", _cache_dtype)
    load_format: str = _option("auto", _among(("auto", "dummy")))
    max_model_len: int | None = _option(None, _between(2, 2**24))
    max_num_seqs: int | None = _option(None, _between(1, 4096))
    max_num_batched_tokens: int | None = _option(None, _between(1, 2**24))
    block_size: int | None = _option(None, _between(1, 1024))
    num_blocks: int | None = _option(None, _between(1, 2**31 - 2))
    memory_utilization: float = _option(0.9, partial(checks.number, low=0, high=1, above=True))
    enable_prefix_caching: bool = _option(True, checks.flag)
    speculative_config: SpeculativeConfig | None = _option(None, SpeculativeConfig.parse)
    graph_config: GraphConfig = _option(GraphConfig(), GraphConfig.parse)
    warm_up: bool | None = _option(None, checks.flag)
    exact: bool = _option(False, checks.flag)
    tensor_parallel_size: int = _option(1, _between(1, 4096))
    seed: int | None = _option(None, _between(-(2**63), 2**64 - 1))  # draws the seeds of requests that have none
    tokenizer: str | None = _option(None, _location)
    tokenizer_revision: str | None = _option(None, _revision)
    chat_template: str | None = _option(None, _chat_template)
    hf_overrides: dict[str, Any] | None = _option(None, _json_keywords)
    generation_config: str = _option("auto", _location)  # or "vllm" for no defaults, or a folder
    override_generation_config: dict[str, Any] | None = _option(None, partial(checks.mapping, keys=GENERATION_KEYS))
    language_model_only: bool = _option(False, checks.flag)
    model_impl: str = _option("auto", _model_impl)

    @classmethod
    def parse(cls, name: str, given: Any) -> Self:
        """Also takes vLLM's names."""
        return super().parse(name, merged({}, given))

    @property
    def max_new_tokens(self) -> int | None:
        """The user's own. Commands and the chat routes do not read the checkpoint's."""
        return (self.override_generation_config or {}).get("max_new_tokens")

    def __post_init__(self) -> None:
        if not self.model:
            raise SpecdecError("No model was given. Set `model` to a folder or a hub name.")
        if self.backend_options and isinstance(self.backend, hal.Backend):
            raise SpecdecError("backend_options go with a backend's name, not with a backend that already exists.")
        if self.tensor_parallel_size > 1 and isinstance(self.backend, hal.Backend):
            raise SpecdecError("With tensor_parallel_size, give the backend by name: each rank makes its own.")
        if self.kv_cache_dtype == "fp8" and self.exact:
            raise SpecdecError("exact cannot be met with kv_cache_dtype fp8. Leave out one or the other.")
        if self.tensor_parallel_size > 1 and self.exact:
            raise SpecdecError(
                "exact needs tensor_parallel_size 1: the order of a sum over ranks changes with the batch."
            )


KEYS = tuple(option.name for option in fields(EngineConfig))


def read_config(
    path: str | Path, overrides: Mapping[str, Any] | None = None, extra_keys: Collection[str] = ()
) -> dict[str, Any]:
    """A YAML file's options under `overrides`, in our names. Mappings merge key by key. A None overrides nothing."""
    path = _location("The config file", path)
    return merged(respelt(path, read_yaml(path)), overrides or {}, extra_keys, path)


def merged(
    base: Mapping[str, Any], overrides: Mapping[str, Any], extra_keys: Collection[str] = (), name: str = "config"
) -> dict[str, Any]:
    """`extra_keys` are those that the caller reads besides the engine's. `name` is the base's, for messages."""
    translator, overrides = Translator([*KEYS, *extra_keys]), respelt("config", overrides)
    # What an override replaces is not looked at: it may be refused, or the override may be a return to the default.
    kept = {key: value for key, value in base.items() if isinstance(overrides.get(key), dict | None)}
    options = translator.translate(name, kept)
    for key, value in translator.translate("config", overrides).items():
        joins = isinstance(value, dict) and isinstance(options.get(key), dict) and _same_drafter(options[key], value)
        options[key] = options[key] | value if joins else value
    translator.report()
    return options


def _same_drafter(base: dict[str, Any], override: dict[str, Any]) -> bool:
    """Naming another kind of drafter starts afresh, since the file's other keys were for its own."""
    old, new = (str(each.get("method") or "").lower() for each in (base, override))
    if old and new:
        return old == new
    return not ((old in LOOKUPS and override.get("model")) or (new in LOOKUPS and base.get("model")))
