"""What a worker is asked to do. Only these run a backend's code."""

from contextlib import ExitStack, closing
from typing import Any, NamedTuple

import torch

import hal
import hal.conformance
from hal.conformance import Case, Result, Status, timing
from hal.conformance.calls import Watcher
from hal.conformance.rig import Rig
from specdec.conformance.worker import LastCall


class Target(NamedTuple):
    """The backend under test."""

    name: str
    options: dict[str, Any]

    def create(self) -> hal.Backend:
        return hal.load_backend(self.name, **self.options)

    def resolved(self) -> "Target":
        """With `auto` replaced by its choice. Raises `HalError` if the backend cannot be made."""
        with closing(self.create()) as backend:
            return self._replace(name=backend.name)


def start(last_call: LastCall) -> None:
    """Receiving this task imports this module, and so torch."""


def load(last_call: LastCall, target: Target) -> Target | str:
    """The resolved target, or why it cannot be loaded."""
    try:
        return target.resolved()
    except hal.HalError as error:
        return str(error)


def run_case(last_call: LastCall, target: Target, name: str) -> Result:
    watcher = Watcher(last_call.began, last_call.returned)
    with ExitStack() as watches:

        def create() -> hal.Backend:
            backend = target.create()
            watches.enter_context(watcher.watching(backend.ops))
            return backend

        return _case(name).run(create)


def time_op(last_call: LastCall, target: Target, name: str) -> timing.Timing:
    return timing.time_op(_case(name), target.create)


def check_device(last_call: LastCall, target: Target, passed_before: str | None) -> str | None:
    """What is wrong with the device, if it cannot add or now fails the case that `passed_before`."""

    def add(rig: Rig) -> None:
        rig.same("A sum", rig.put(torch.arange(4)) + 1, torch.arange(1, 5))

    for case in (Case("backend/arithmetic", add), *([_case(passed_before)] if passed_before else [])):
        if (result := case.run(target.create)).status is Status.FAILED:
            return f"{case.name}: {result.detail}"
    return None


def describe(last_call: LastCall, target: Target) -> dict[str, str]:
    """The chip and driver. A plugin may use the name `describe` for something else, and then gets the default."""
    with closing(target.create()) as backend:
        try:
            facts = backend.describe()
            if isinstance(facts, dict) and all(isinstance(each, str) for pair in facts.items() for each in pair):
                return {str(key): str(value) for key, value in facts.items()}
            fault = f"describe() gave a {type(facts).__name__}, not a dict of strings"
        except Exception as error:
            fault = f"describe() raised {type(error).__name__}: {error}"
        return {**hal.Backend.describe(backend), "error": fault}


def _case(name: str) -> Case:
    cases = list(hal.conformance.CASES)
    if name.startswith("engine/"):  # Importing the engine takes as long as torch, and a fresh worker may not need it.
        from specdec.conformance.engine import CASES

        cases = CASES
    return next(case for case in cases if case.name == name)
