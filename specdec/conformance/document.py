"""The file that `--report` writes: what it takes to mend a failure on a machine that one does not have."""

import getpass
import os
import platform
import re
import sys
from contextlib import suppress
from functools import cache
from importlib import metadata
from typing import Any

import torch

from hal.conformance import Status
from specdec.conformance.report import Report
from specdec.conformance.worker import Call


def document(report: Report) -> dict[str, Any]:
    """The keys of `--json` and more, with nothing that names the machine or its user."""
    results = [_anonymous(vars(result), "detail", "trace") for result in report.results]
    failures = [
        {**result, **_call(report.calls.get(result["name"]))} for result in results if result["status"] is Status.FAILED
    ]
    summary = _anonymous(report.as_json(), "options", "unavailable")
    del summary["results"]  # They go last, being long.
    return {
        **summary,
        "running": report.running,
        "versions": _versions(),
        "device": _anonymous(report.device, *report.device),
        "failures": failures,
        "op_times": [_anonymous(vars(timing), "error") for timing in report.timings],
        "results": results,
    }


def _call(call: Call | None) -> dict[str, Any]:
    return {"call": call and call.text, "call_returned": call and call.returned}


@cache
def _versions() -> dict[str, Any]:
    plugins = metadata.entry_points(group="specdec_hal")
    return {
        "python": platform.python_version(),
        "os": platform.platform(),
        "machine": platform.machine(),
        "torch": str(torch.__version__),
        "specdec-hal": metadata.version("specdec-hal"),
        "plugins": {entry.name: f"{entry.dist.name} {entry.dist.version}" for entry in plugins if entry.dist},
    }


def _anonymous(record: dict[str, Any], *keys: str) -> dict[str, Any]:
    """`record` with private words taken out of the text under `keys`."""
    return {**record, **{key: _scrubbed(record[key]) for key in keys}}


def _scrubbed(value: Any) -> Any:
    if isinstance(value, dict):
        return _anonymous(value, *value)
    if isinstance(value, list):
        return [_scrubbed(each) for each in value]
    if isinstance(value, str) and value:
        for pattern, stand_in in _private_words():
            value = pattern.sub(stand_in, value)
    return value


@cache
def _private_words() -> list[tuple[re.Pattern[str], str]]:
    host = platform.node()
    words = {os.path.expanduser("~").rstrip("/"): "~", host: "<host>", host.partition(".")[0]: "<host>"}
    with suppress(KeyError, OSError):  # A container's user may have no name.
        words[getpass.getuser()] = "<user>"
    words |= {folder.rstrip("/"): "..." for folder in sys.path if os.path.isabs(folder)}
    longest_first = sorted(filter(None, words), key=len, reverse=True)
    return [(re.compile(rf"(?<![^\W_]){re.escape(word)}(?![^\W_])"), words[word]) for word in longest_first]
