"""The flags that commands share. Their values are checked by the engine, as those from YAML and Python are."""

import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any, NamedTuple

import typer

from specdec.cli.arguments import GATHERED, spelt
from specdec.common import checks
from specdec.errors import SpecdecError

Command = Callable[..., None]
Options = dict[str, Any]
AsJson = Annotated[bool, typer.Option("--json", help="Print results as JSON, for programs.")]


class Flag(NamedTuple):
    kind: Any
    metavar: str | None  # "JSON" also has the value parsed
    help: str


ENGINE_FLAGS = {
    "model": Flag(str, "NAME", "A folder, a hub name or a .gguf file. The same as the argument MODEL."),
    "revision": Flag(str, "REV", "A branch, tag or commit of a model on the hub."),
    "config": Flag(str, "FILE", "A YAML file of these options. Flags override it."),
    "backend": Flag(str, "NAME", "auto, cpu, cuda, ascend, or a plugin's name."),
    "backend_options": Flag(str, "JSON", "That backend's options."),
    "model_impl": Flag(str, "WHICH", "auto, native, or transformers to run its code for the model."),
    "dtype": Flag(str, "TYPE", "auto, float64, float32, bfloat16 or float16."),
    "quantization": Flag(str, "NAME", "auto, or fp8, int8 or int4 to quantize weights as they load."),
    "kv_cache_dtype": Flag(str, "TYPE", "auto or fp8."),
    "load_format": Flag(str, "FORMAT", "auto, or dummy for random weights."),
    "max_model_len": Flag(str, "SIZE", "Most tokens in a prompt and its output: 4096, 32k, 32K or auto."),
    "max_num_seqs": Flag(int, "N", "Most requests that run at once."),
    "max_num_batched_tokens": Flag(str, "SIZE", "Most tokens in a step."),
    "block_size": Flag(int, "N", "Tokens in a block of the KV cache."),
    "num_blocks": Flag(int, "N", "Blocks in the KV cache."),
    "memory_utilization": Flag(float, "X", "The share of the device's memory to use."),
    "enable_prefix_caching": Flag(bool, None, "Reuse the cache of prompts that start alike."),
    "speculative_config": Flag(str, "JSON", 'The drafter, as in {"method": "ngram"} or {"model": "NAME"}.'),
    "graph_config": Flag(str, "JSON", "mode, capture_sizes and max_capture_size."),
    "warm_up": Flag(bool, None, "Compile and capture everything at load. A CPU does so only to serve."),
    "exact": Flag(bool, None, "Bit-identical output in 16-bit types."),
    "tensor_parallel_size": Flag(int, "N", "Devices that share the model. Also -tp."),
    "tokenizer": Flag(str, "NAME", "A folder or a hub name, in place of the model's own tokenizer."),
    "tokenizer_revision": Flag(str, "REV", "A branch, tag or commit of the tokenizer."),
    "chat_template": Flag(str, "FILE", "A Jinja template in place of the model's, or its text."),
    "hf_overrides": Flag(str, "JSON", "Changes to the model's config.json, such as its rope_parameters."),
    "generation_config": Flag(
        str, "WHICH", "Sampling defaults: auto for the checkpoint's, vllm for none, or a folder."
    ),
    "override_generation_config": Flag(str, "JSON", 'Changes to those defaults, as in {"temperature": 0.6}.'),
    "language_model_only": Flag(bool, None, "Leave out a vision model's tower, and take no images."),
}

SAMPLING_FLAGS = {
    "temperature": Flag(float, "X", "0 is greedy."),
    "top_k": Flag(int, "N", "Sample among this many tokens. 0 is off."),
    "top_p": Flag(float, "X", "Sample among the tokens that make up this probability."),
    "min_p": Flag(float, "X", "Drop tokens under this share of the likeliest one's probability."),
    "seed": Flag(int, "N", "Makes sampled text repeatable, whatever the drafter."),
    "max_tokens": Flag(int, "N", "Most tokens to generate."),
    "min_tokens": Flag(int, "N", "Do not stop before this many."),
    "stop": Flag(list[str], "TEXT", "Stop at this text. May be repeated."),
    "stop_token_ids": Flag(str, "N,N", "Stop at these tokens."),
    "ignore_eos": Flag(bool, None, "Go on past the end-of-sequence token."),
    "repetition_penalty": Flag(float, "X", "Over 1 discourages tokens of the prompt and the output."),
    "frequency_penalty": Flag(float, "X", "Taken from a logit for each use in the output."),
    "presence_penalty": Flag(float, "X", "Taken from a logit once it is in the output."),
    "logit_bias": Flag(str, "JSON", 'Added to logits, as in {"42": -100}.'),
    "logprobs": Flag(int, "N", "With --json: log-probabilities, and this many alternatives."),
    "prompt_logprobs": Flag(int, "N", "With --json: the same for the prompt's tokens."),
    "structured_outputs": Flag(str, "JSON", 'One of json, json_object, regex, choice or grammar: {"regex": "[0-9]+"}.'),
    "skip_special_tokens": Flag(bool, None, "Leave special tokens out of the text. On by default."),
    "include_stop_str_in_output": Flag(bool, None, "Keep the stop text in the output."),
    "n": Flag(int, "N", "Samples for each prompt."),
}


def with_engine_flags(command: Command) -> Command:
    """Gives `command` the engine's flags. Its parameter `engine` gets them over `--config`, for `LLM(**engine)`."""
    return with_config_flags({})(command)


def with_config_flags(more: dict[str, Flag]) -> Callable[[Command], Command]:
    """`with_engine_flags`, for a command with `more` options that `--config` may hold. They arrive in `engine` too."""

    def finish(given: Options, context: typer.Context) -> Options:
        from specdec.config import merged, read_config

        path = given.pop("config", None)
        given |= context.meta[GATHERED]
        return merged({}, given, more) if path is None else read_config(path, given, more)

    return lambda command: _with_flags(command, "engine", ENGINE_FLAGS | more, finish)


def with_sampling_flags(command: Command) -> Command:
    """Gives `command` the sampling flags. Its parameter `sampling` gets those that the user gave."""
    return _with_flags(command, "sampling", SAMPLING_FLAGS, _with_stop_ids)


def parse_integers(flag: str, text: str) -> list[int]:
    """`1,2`, `1 2` or `[1, 2]`, without repeats."""
    try:
        return list(dict.fromkeys(map(int, text.strip("[] ").replace(",", " ").split() or [""])))
    except ValueError:
        raise SpecdecError(f"{flag} must be integers with commas between them, not {text!r:.80}.") from None


def _with_flags(
    command: Command, group: str, flags: dict[str, Flag], finish: Callable[[Options, typer.Context], Options]
) -> Command:
    parameters = dict(inspect.signature(command).parameters)
    passes_context = "context" in parameters  # typer fills only one parameter of that type

    @functools.wraps(command)
    def run(**arguments: Any) -> None:
        context = arguments["context"] if passes_context else arguments.pop("context")
        given = {name: value for name in flags if (value := arguments.pop(name)) not in (None, [])}
        parsed = {name: checks.json_object(spelt(name), given[name]) for name in given if flags[name].metavar == "JSON"}
        command(**arguments, **{group: finish(given | parsed, context)})

    del parameters[group]
    parameters["context"] = inspect.Parameter("context", inspect.Parameter.KEYWORD_ONLY, annotation=typer.Context)
    parameters |= {name: _parameter(name, flag) for name, flag in flags.items()}
    run.__signature__ = inspect.Signature(list(parameters.values()))  # type: ignore[attr-defined]
    run.__annotations__ = {name: parameter.annotation for name, parameter in parameters.items()}
    return run


def _parameter(name: str, flag: Flag) -> inspect.Parameter:
    spelling = f"{spelt(name)}/{spelt(f'no_{name}')}" if flag.kind is bool else spelt(name)
    option = typer.Option(spelling, metavar=flag.metavar, help=flag.help, show_default=False)
    annotation = Annotated[flag.kind | None, option]  # type: ignore[name-defined]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


def _with_stop_ids(given: Options, _: typer.Context) -> Options:
    if "stop_token_ids" in given:
        given["stop_token_ids"] = parse_integers("--stop-token-ids", given["stop_token_ids"])
    return given
