"""`specdec inspect`."""

from collections.abc import Iterator
from dataclasses import asdict
from typing import TYPE_CHECKING

from specdec.cli import terminal
from specdec.cli.options import AsJson, Options, with_engine_flags

if TYPE_CHECKING:
    from specdec.worker.inspection import Inspection


@with_engine_flags
def inspect(engine: Options, as_json: AsJson = False) -> None:
    """Say whether and how a model would run, with which drafters, and in how much memory. No weight is read."""
    from specdec.config import EngineConfig
    from specdec.worker.inspection import inspect_model

    found = inspect_model(EngineConfig.parse("config", engine))
    if as_json:
        terminal.result(terminal.as_json(asdict(found), indent=2))
    else:
        for label, text in (*_how(found), *_memory(found)):
            terminal.result(terminal.printable(f"{label:<14}{text}"))


def _how(found: "Inspection") -> Iterator[tuple[str, str]]:
    yield "Model", f"{found.model} ({found.model_type}), {'text and images' if found.images else 'text only'}"
    why = found.why_transformers
    yield "Runs on", f"transformers' code, since {why}" if why else "a native family"
    yield "Backend", found.backend + f", {found.tensor_parallel_size} devices" * (found.tensor_parallel_size > 1)
    yield "Type", found.dtype + (f", quantized as {found.quantization}" if found.quantization else "")
    yield "Context", f"{found.max_model_len:,} tokens"
    yield "Graphs", found.graph_mode + (f"; none can hold {found.uncapturable}" if found.uncapturable else "")
    notes = {"mtp": " (if the checkpoint has kept its head)"}
    yield "Drafters", ", ".join(method + notes.get(method, "") for method in found.drafters)
    for method, reason in found.refused_drafters.items():
        yield "", f"not {method}: {reason}"
    yield "Trees", f"no: {found.why_no_trees}" if found.why_no_trees else "yes"


def _memory(found: "Inspection") -> Iterator[tuple[str, str]]:
    from specdec.worker.memory import size_text

    memory = found.memory
    state = f", and {size_text(memory.state_per_request)} of state a request" * bool(memory.state_per_request)
    yield "Weights", size_text(memory.weights) + f", with the {found.drafter} drafter's" * bool(found.drafter)
    yield "Working", size_text(memory.working)
    yield "Cache", f"{size_text(memory.cache)} for one context: {size_text(memory.cache_per_token)} a token{state}"
    yield "Total", size_text(memory.total) + " on each device" * (found.tensor_parallel_size > 1)
    if memory.available is not None:
        fits = "yes" if memory.context_that_fits else "no"
        if 0 < memory.context_that_fits < found.max_model_len:
            fits = f"with a context of {memory.context_that_fits:,} tokens"
        yield "Fits", f"{fits}; {size_text(memory.available)} is available"
