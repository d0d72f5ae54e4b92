"""Finding backends through the `specdec_hal` entry-point group, and creating the one asked for."""

import inspect
import logging
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from importlib import metadata
from typing import Any

import pluggy

from hal.backend import Backend
from hal.errors import HalError, unknown

API_VERSION = 1
GROUP = "specdec_hal"
DISTRIBUTION = "specdec-hal"

hookimpl = pluggy.HookimplMarker(GROUP)
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class BackendInfo:
    """A plugin's offer of one backend. Import vendor libraries inside `probe` and `create`, not before."""

    name: str
    api_version: int
    priority: int
    probe: Callable[[], str | None]  # None if the device is usable, else the reason
    create: Callable[..., Backend]  # its keywords are the backend's options
    note: str = ""  # shown beside the backend in listings
    # Given (index, count), of the processes on this machine: inside it, `create` uses that process's own device.
    # It raises `HalError` if there are too few.
    claim: Callable[[int, int], AbstractContextManager[object]] = lambda index, count: nullcontext()


@dataclass(frozen=True)
class BackendStatus:
    name: str
    available: bool
    reason: str | None
    note: str = ""


class _Hooks:
    @pluggy.HookspecMarker(GROUP)
    def hal_backends(self) -> list[BackendInfo]:
        """The backends that this plugin offers."""
        raise NotImplementedError


@dataclass(frozen=True)
class _Fault:
    """A plugin that cannot be used, under its entry point's name."""

    entry_point: str
    cause: str
    backend: str | None = None


def list_backends() -> list[BackendStatus]:
    """Every installed backend in the order that `auto` tries them, then the plugins that failed to load."""
    offers, faults = _discover()
    reasons = [_probe(info)[0] for info in offers]
    return [
        *(BackendStatus(info.name, why is None, why, info.note) for info, why in zip(offers, reasons, strict=True)),
        *(BackendStatus(fault.entry_point, False, fault.cause) for fault in faults),
    ]


def load_backend(name: str = "auto", /, **options: Any) -> Backend:
    """Create the backend called `name`, or raise `HalError`. `auto` takes the usable one of highest priority."""
    info = _choose(name)
    try:
        _check_options(info, options)
        backend = info.create(**options)
    except HalError:
        raise
    except Exception as error:
        raise HalError(f"Backend {info.name!r} failed to start: {_describe(error)}") from error
    if not isinstance(backend, Backend):
        raise HalError(f"Backend {info.name!r} is broken: `create` returned {backend!r}, not a hal.Backend.")
    backend.name = info.name
    return backend


@contextmanager
def claim_device(name: str, index: int, count: int) -> Iterator[str]:
    """Take the device of one of `count` processes on this machine. Gives the name of the backend to load meanwhile."""
    info = _choose(name)
    with info.claim(index, count):
        yield info.name


def _choose(name: str) -> BackendInfo:
    offers, faults = _discover()
    return _best(offers, faults) if name == "auto" else _named(name, offers, faults)


def _named(name: str, offers: list[BackendInfo], faults: list[_Fault]) -> BackendInfo:
    for info in offers:
        if info.name == name:
            if (reason := _probe(info)[0]) is not None:
                raise HalError(f"Backend {name!r} is not available: {reason}")
            return info
    for fault in faults:
        if name in (fault.entry_point, fault.backend):
            raise HalError(f"Backend {name!r} is not available: {fault.cause}")
    raise HalError(unknown("backend", name, ["auto", *(info.name for info in offers)]))


def _best(offers: list[BackendInfo], faults: list[_Fault]) -> BackendInfo:
    broken = [(fault.entry_point, fault.cause) for fault in faults]
    absent: list[tuple[str, str]] = []
    for info in offers:
        reason, raised = _probe(info)
        if reason is None:
            for plugin, cause in broken:
                log.warning("Skipped plugin %r and chose backend %r: %s", plugin, info.name, cause)
            log.info("Chose backend %r, the best available.", info.name)
            return info
        (broken if raised else absent).append((info.name, reason))
    causes = "; ".join(f"{plugin}: {cause}" for plugin, cause in absent + broken)
    raise HalError(f"No backend is available ({causes or f'none is registered: install {DISTRIBUTION} with pip'}).")


def _discover() -> tuple[list[BackendInfo], list[_Fault]]:
    """The usable offers by falling priority, then name. Nothing depends on the order of installation."""
    offers: dict[str, tuple[str, BackendInfo]] = {}
    faults = []
    for entry in sorted(metadata.entry_points(group=GROUP), key=_precedence):
        try:
            infos = list(_offers_of(entry))
        except (Exception, SystemExit) as error:
            faults.append(_Fault(entry.name, f"plugin {entry.value} failed to load: {_describe(error)}"))
            continue
        for info in infos:
            if info.api_version != API_VERSION:
                cause = f"it was written for HAL API version {info.api_version}, and this is version {API_VERSION}"
                faults.append(_Fault(entry.name, f"{cause}; install releases that match", info.name))
            elif info.name in offers:
                cause = f"duplicate of backend {info.name!r}, which entry point {offers[info.name][0]!r} provides"
                faults.append(_Fault(entry.name, f"{cause}; uninstall or rename one", info.name))
            else:
                offers[info.name] = entry.name, info
    return sorted((info for _, info in offers.values()), key=lambda info: (-info.priority, info.name)), faults


def _precedence(entry: metadata.EntryPoint) -> tuple[bool, str, str]:
    return entry.dist is None or entry.dist.name != DISTRIBUTION, entry.name, entry.value


def _offers_of(entry: metadata.EntryPoint) -> Iterator[BackendInfo]:
    # A manager for each plugin, because one hook that raises would end a shared call for all.
    manager = pluggy.PluginManager(GROUP)
    manager.add_hookspecs(_Hooks)
    manager.register(entry.load(), entry.name)
    manager.check_pending()
    results = manager.hook.hal_backends()
    if not results or not results[0]:
        raise HalError("it offers no backend through a `hal_backends` function marked @hal.hookimpl")
    for info in results[0]:
        if not (
            isinstance(info, BackendInfo) and isinstance(info.name, str) and isinstance(info.priority, int | float)
        ):
            raise HalError(f"`hal_backends` gave {info!r}, not a hal.BackendInfo with a name and a numeric priority")
        yield info


def _probe(info: BackendInfo) -> tuple[str | None, bool]:
    """Why the device is unusable, if it is, and whether the probe itself broke."""
    try:
        reason = info.probe()
    except (Exception, SystemExit) as error:
        return f"its probe raised {_describe(error)}", True
    if reason is None or isinstance(reason, str):
        return reason, False
    return f"its probe returned {reason!r}, not None or a reason", True


def _check_options(info: BackendInfo, options: dict[str, Any]) -> None:
    parameters = inspect.signature(info.create).parameters
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        return
    for option in options:
        if option not in parameters:
            raise HalError(unknown(f"{info.name} backend option", option, parameters))


def _describe(error: BaseException) -> str:
    return str(error) if isinstance(error, HalError) else f"{type(error).__name__}: {error}"
