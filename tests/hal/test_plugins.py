"""Real little plugins, installed in a temporary folder."""

import itertools
import logging
import os
import re
import subprocess
import sys
from importlib import metadata

import pytest

import hal

OFFER = """
import hal

created = []

class Device(hal.Backend):
    def __init__(self, cores=1):
        self.cores = cores
        created.append(self)

def fail():
    raise ImportError("libacme.so is missing")

@hal.hookimpl
def hal_backends():
    return [hal.BackendInfo({name!r}, {api_version}, {priority}, {probe}, {create})]
"""


def offer(name, api_version=1, priority=50, probe="lambda: None", create="Device"):
    return OFFER.format(name=name, api_version=api_version, priority=priority, probe=probe, create=create)


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Installs plugins. Of those already on the machine only `cpu` stays in sight."""
    modules, entry_points = [], metadata.entry_points

    def visible(group):
        return [entry for entry in entry_points(group=group) if entry.value in ("hal_cpu", *modules)]

    def install(entry_point, source):
        module = f"plugin_{entry_point}"
        info = tmp_path / module / f"{module}-1.0.dist-info"
        info.mkdir(parents=True)
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {module}\nVersion: 1.0\n")
        (info / "entry_points.txt").write_text(f"[specdec_hal]\n{entry_point} = {module}\n")
        (info.parent / f"{module}.py").write_text(source)
        monkeypatch.syspath_prepend(info.parent)
        modules.append(module)
        return info.parent

    monkeypatch.setattr(metadata, "entry_points", visible)
    yield install
    for module in modules:
        sys.modules.pop(module, None)


def reasons():
    return {status.name: status.reason for status in hal.list_backends()}


@pytest.mark.parametrize("order", list(itertools.permutations([("bolt", 50), ("acme", 50), ("aaa", 20)])))
def test_auto_goes_by_priority_then_name_whatever_the_order(install, order, caplog):
    for name, priority in order:
        install(name, offer(name, priority=priority))
    with caplog.at_level(logging.INFO):
        assert hal.load_backend("auto").name == "acme"
    assert "'acme'" in caplog.text
    assert list(reasons()) == ["acme", "bolt", "aaa", "cpu"]


def test_auto_prefers_the_cpu_to_a_plugin_of_priority_zero(install):
    install("acme", offer("acme", priority=0))
    assert (hal.load_backend().name, hal.load_backend("acme").name) == ("cpu", "acme")


def test_naming_the_cpu_touches_no_accelerator(install):
    install("acme", offer("acme", probe="lambda: created.append('probed')"))
    assert hal.load_backend("cpu").name == "cpu"
    assert sys.modules["plugin_acme"].created == []


def test_an_absent_device_is_passed_over_quietly_unless_named(install, caplog):
    install("acme", offer("acme", probe="lambda: 'no card found'"))
    assert hal.load_backend().name == "cpu"
    assert not caplog.records
    assert reasons()["acme"] == "no card found"
    with pytest.raises(hal.HalError, match="'acme' is not available: no card found"):
        hal.load_backend("acme")


BROKEN = {
    "import fails": ("import no_such_driver", "ModuleNotFoundError.*no_such_driver"),
    "syntax": ("def (", "SyntaxError"),
    "exits": ("raise SystemExit('no licence')", "no licence"),
    "no hook": ("def hal_backends(): pass", "offers no backend"),
    "misspelt hook": (offer("acme").replace("hal_backends", "hal_backend"), "hal_backend"),
    "hook arguments": (offer("acme").replace("hal_backends()", "hal_backends(config)"), "config"),
    "hook raises": (offer("acme", priority="fail()"), "libacme.so"),
    "no BackendInfo": (offer("acme").replace("hal.BackendInfo", ""), "not a hal.BackendInfo"),
    "probe raises": (offer("acme", probe="fail"), "ImportError: libacme.so"),
    "probe returns a flag": (offer("acme", probe="lambda: True"), "returned True"),
    "outdated": (offer("acme", api_version=0), "version 0, and this is version 1"),
    "duplicate": (offer("cpu"), "duplicate of backend 'cpu'"),
}


@pytest.mark.parametrize(("source", "cause"), BROKEN.values(), ids=BROKEN)
def test_a_broken_plugin_is_named_with_its_cause_and_spares_the_rest(install, caplog, source, cause):
    install("acme", source)
    install("bolt", offer("bolt", priority=20))
    assert {status.name: status.available for status in hal.list_backends()} == {
        "acme": False,
        "bolt": True,
        "cpu": True,
    }
    assert hal.load_backend().name == "bolt"
    (warning,) = caplog.messages
    assert re.search(f"'acme'.*'bolt'.*{cause}", warning, re.DOTALL)
    assert re.search(cause, reasons()["acme"])
    assert hal.load_backend("cpu").capabilities.free_reads
    with pytest.raises(hal.HalError, match=cause):
        hal.load_backend("acme")


@pytest.mark.parametrize(
    ("create", "message"),
    [("fail", "failed to start: ImportError"), ("lambda: 3", "returned 3"), ("None", "failed to start: TypeError")],
)
def test_a_backend_that_fails_to_start_is_an_error_not_a_cpu_run(install, create, message):
    install("acme", offer("acme", create=create))
    with pytest.raises(hal.HalError, match=message):
        hal.load_backend()


def test_options_reach_the_backend_and_misspelt_names_get_a_hint(install):
    install("acme", offer("acme"))
    assert hal.load_backend("acme", cores=4).cores == 4
    with pytest.raises(hal.HalError, match=r"option 'core'\. Did you mean 'cores'"):
        hal.load_backend("acme", core=4)
    with pytest.raises(hal.HalError, match=r"Did you mean 'acme'\? Choices: acme, auto, cpu"):
        hal.load_backend("ACME")


def test_no_backend_at_all(monkeypatch):
    monkeypatch.setattr(metadata, "entry_points", lambda group: [])
    with pytest.raises(hal.HalError, match="none is registered"):
        hal.load_backend()


@pytest.mark.slow
@pytest.mark.parametrize("first", ["specdec", "plugin_acme"])
def test_a_plugin_that_imports_the_engine_loads_in_either_order(install, first):
    folder = install("acme", "import specdec\n" + offer("acme"))
    program = f"import {first}, hal; print(hal.load_backend('acme').name)"
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(folder), *filter(None, sys.path)])}
    done = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, text=True)
    assert done.stdout == "acme\n", done.stderr
