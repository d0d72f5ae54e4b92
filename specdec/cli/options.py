"""The flags that commands share. Their values are checked by the engine, as those from YAML and Python are."""

import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any, NamedTuple

import typer

from specdec.common import checks
from specdec.errors import SpecdecError

Command = Callable[..., None]
Options = dict[str, Any]
AsJson = Annotated[bool, typer.Option("--json", help="Print results as JSON, for programs.")]


class _Flag(NamedTuple):
    kind: Any
    metavar: str | None  # "JSON" also has the value parsed
    help: str


ENGINE_FLAGS = {
    "model": _Flag(str, "NAME", "A folder, a hub name or a .gguf file."),
    "revision": _Flag(str, "REV", "A branch, tag or commit of a model on the hub."),
    "config": _Flag(str, "FILE", "A YAML file of these options. Flags override it."),
    "backend": _Flag(str, "NAME", "auto, cpu, cuda, ascend, or a plugin's name."),
    "backend_options": _Flag(str, "JSON", "That backend's options."),
    "dtype": _Flag(str, "TYPE", "auto, float64, float32, bfloat16 or float16."),
    "quantization": _Flag(str, "NAME", "auto, or fp8, int8 or int4 to quantize weights as they load."),
    "kv_cache_dtype": _Flag(str, "TYPE", "auto or fp8."),
    "load_format": _Flag(str, "FORMAT", "auto, or dummy for random weights."),
    "max_model_len": _Flag(int, "N", "Most tokens in a prompt and its output."),
    "max_num_seqs": _Flag(int, "N", "Most requests that run at once."),
    "max_num_batched_tokens": _Flag(int, "N", "Most tokens in a step."),
    "block_size": _Flag(int, "N", "Tokens in a block of the KV cache."),
    "num_blocks": _Flag(int, "N", "Blocks in the KV cache."),
    "memory_utilization": _Flag(float, "X", "The share of the device's memory to use."),
    "enable_prefix_caching": _Flag(bool, None, "Reuse the cache of prompts that start alike."),
    "speculative_config": _Flag(str, "JSON", 'The drafter, as in {"method": "ngram"} or {"model": "NAME"}.'),
    "graph_config": _Flag(str, "JSON", "mode, capture_sizes and max_capture_size."),
    "warm_up": _Flag(bool, None, "Compile and capture everything at load. A CPU does so only to serve."),
    "exact": _Flag(bool, None, "Bit-identical output in 16-bit types."),
    "tensor_parallel_size": _Flag(int, "N", "Devices that share the model."),
}

SAMPLING_FLAGS = {
    "temperature": _Flag(float, "X", "0 is greedy."),
    "top_k": _Flag(int, "N", "Sample among this many tokens. 0 is off."),
    "top_p": _Flag(float, "X", "Sample among the tokens that make up this probability."),
    "min_p": _Flag(float, "X", "Drop tokens under this share of the likeliest one's probability."),
    "seed": _Flag(int, "N", "Makes sampled text repeatable, whatever the drafter."),
    "max_tokens": _Flag(int, "N", "Most tokens to generate."),
    "min_tokens": _Flag(int, "N", "Do not stop before this many."),
    "stop": _Flag(list[str], "TEXT", "Stop at this text. May be repeated."),
    "stop_token_ids": _Flag(str, "N,N", "Stop at these tokens."),
    "ignore_eos": _Flag(bool, None, "Go on past the end-of-sequence token."),
    "repetition_penalty": _Flag(float, "X", "Over 1 discourages tokens of the prompt and the output."),
    "frequency_penalty": _Flag(float, "X", "Taken from a logit for each use in the output."),
    "presence_penalty": _Flag(float, "X", "Taken from a logit once it is in the output."),
    "logit_bias": _Flag(str, "JSON", 'Added to logits, as in {"42": -100}.'),
    "logprobs": _Flag(int, "N", "With --json: log-probabilities, and this many alternatives."),
    "n": _Flag(int, "N", "Samples for each prompt."),
}


def with_engine_flags(command: Command) -> Command:
    """Gives `command` the engine's flags. Its parameter `engine` gets them over `--config`, for `LLM(**engine)`."""
    return _with_flags(command, "engine", ENGINE_FLAGS, _under_config)


def with_sampling_flags(command: Command) -> Command:
    """Gives `command` the sampling flags. Its parameter `sampling` gets those that the user gave."""
    return _with_flags(command, "sampling", SAMPLING_FLAGS, _with_stop_ids)


def parse_integers(flag: str, text: str) -> list[int]:
    """`1,2`, `1 2` or `[1, 2]`, without repeats."""
    try:
        return list(dict.fromkeys(map(int, text.strip("[] ").replace(",", " ").split() or [""])))
    except ValueError:
        raise SpecdecError(f"{flag} must be integers with commas between them, not {text!r:.80}.") from None


def _with_flags(command: Command, group: str, flags: dict[str, _Flag], finish: Callable[[Options], Options]) -> Command:
    @functools.wraps(command)
    def run(**arguments: Any) -> None:
        given = {name: value for name in flags if (value := arguments.pop(name)) not in (None, [])}
        parsed = {
            name: checks.json_object(_spelt(name), given[name]) for name in given if flags[name].metavar == "JSON"
        }
        command(**arguments, **{group: finish(given | parsed)})

    own = [parameter for parameter in inspect.signature(command).parameters.values() if parameter.name != group]
    parameters = own + [_parameter(name, flag) for name, flag in flags.items()]
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run


def _parameter(name: str, flag: _Flag) -> inspect.Parameter:
    spelling = f"{_spelt(name)}/{_spelt(f'no_{name}')}" if flag.kind is bool else _spelt(name)
    option = typer.Option(spelling, metavar=flag.metavar, help=flag.help, show_default=False)
    annotation = Annotated[flag.kind | None, option]  # type: ignore[name-defined]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


def _spelt(name: str) -> str:
    return "--" + name.replace("_", "-")


def _under_config(given: Options) -> Options:
    if "config" not in given:
        return given
    from specdec.config import read_config

    return read_config(given.pop("config"), given)


def _with_stop_ids(given: Options) -> Options:
    if "stop_token_ids" in given:
        given["stop_token_ids"] = parse_integers("--stop-token-ids", given["stop_token_ids"])
    return given
