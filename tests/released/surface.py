"""What programs can be written against, as one line for each fact. A later release may only add lines."""

import dataclasses
import enum
import inspect
from importlib import import_module, metadata

import typer

from specdec.cli.app import app
from specdec.config import EngineConfig, GraphConfig, SpeculativeConfig

EXPORTING = ("hal", "hal.conformance", "hal.sanitizer", "specdec")
RETURNED = {
    "specdec.outputs": ("CompletionOutput", "Delta", "Logprob", "RequestOutput"),
    "hal.graphs.buffers": ("BufferSpec", "StaticBuffer"),
    "hal.plugins": ("BackendStatus",),
}
SPECIAL = ("__init__", "__call__", "__enter__", "__exit__")


def exports():
    names = {module: import_module(module).__all__ for module in EXPORTING} | RETURNED
    for module, exported in names.items():
        for name in exported:
            yield from _describe(f"{module}.{name}", getattr(import_module(module), name))
    for entry in metadata.distribution("specdec-hal").entry_points:
        yield f"entry point {entry.group}: {entry.name}"


def flags():
    root = typer.main.get_command(app)
    for name, command in {"": root, **root.commands}.items():
        words = f"specdec {name}".strip()
        yield f"{words} needs ({', '.join(each.opts[0] for each in command.params if each.required)})"
        for parameter in command.params:
            for flag in (*parameter.opts, *parameter.secondary_opts):
                yield f"{words} {flag}"


def config_keys():
    for prefix, kind in (
        ("", EngineConfig),
        ("speculative_config.", SpeculativeConfig),
        ("graph_config.", GraphConfig),
    ):
        yield from (prefix + field.name for field in dataclasses.fields(kind))


def counters(llm):
    return _paths("stats", llm.stats())


def server(live):
    """Routes, the fields of their requests and answers, and metrics."""
    from prometheus_client.parser import text_string_to_metric_families

    schema = live.send("/openapi.json")[1]
    for path, methods in schema["paths"].items():
        yield from (f"{method.upper()} {path}" for method in methods)
    for path, name, body in (
        ("/v1/completions", "CompletionBody", {"prompt": "abc", "logprobs": 0, "logit_bias": {"97": 100}}),
        ("/v1/chat/completions", "ChatBody", {"messages": [{"role": "user", "content": "abc"}], "logprobs": True}),
    ):
        yield from (f"{path} takes {field}" for field in schema["components"]["schemas"][name]["properties"])
        yield from _paths(f"{path} gives ", live.send(path, body | {"max_tokens": 6, "temperature": 0})[1])
    yield from _paths("/v1/models gives ", live.send("/v1/models")[1])
    yield from _paths("an error gives ", live.send("/v1/models/other")[1])
    for family in text_string_to_metric_families(live.send("/metrics")[1]):
        for sample in family.samples:
            yield f"{family.type} {sample.name}({', '.join(sample.labels)})"


def _describe(name, value):
    yield name
    if isinstance(value, enum.EnumMeta):
        yield from (f"{name}.{each.name} = {each.value!r}" for each in value)
    elif inspect.isclass(value):
        yield from (f"{name} is {base.__name__}" for base in value.__mro__[1:-1])
        if dataclasses.is_dataclass(value):
            yield from (f"{name}.{field.name}" for field in dataclasses.fields(value) if field.name[0] != "_")
        own = {member for base in value.__mro__ if base.__module__ != "builtins" for member in vars(base)}
        for member in own:
            if member[0] != "_" or member in SPECIAL:
                yield from _describe(f"{name}.{member}", getattr(value, member))
    elif inspect.isfunction(value):
        yield from _arguments(name, inspect.signature(value).parameters.values())


def _arguments(name, parameters):
    """A new argument with a default adds a line. A new one without changes the first."""
    named = [each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
    yield f"{name} needs ({', '.join(each.name for each in named if each.default is each.empty)})"
    for place, each in enumerate(named):
        where = "keyword" if each.kind is each.KEYWORD_ONLY else f"argument {place}"
        plain = isinstance(each.default, bool | int | float | str | None)
        yield f"{name} {where}: {each.name}" + (f" = {each.default!r}" if plain else "")


def _paths(path, value):
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from _paths(f"{path}.{key}", inner)
    elif isinstance(value, list) and value:
        yield from _paths(f"{path}[]", value[0])
    else:
        yield path
