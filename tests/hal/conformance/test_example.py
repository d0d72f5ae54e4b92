"""The example vendor stays what the guide says it is."""

import ast
from pathlib import Path

import hal
import hal_cpu
from examples.acme import hal_acme

SOURCE = Path(hal_acme.__file__).read_text()


def test_it_is_short_and_uses_only_hals_public_names():
    nodes = list(ast.walk(ast.parse(SOURCE)))
    modules = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    modules += [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
    used = {node.attr for node in nodes if isinstance(node, ast.Attribute) and ast.unparse(node.value) == "hal"}
    assert {module for module in modules if not module.startswith("torch")} == {"collections.abc", "typing", "hal"}
    assert used <= set(hal.__all__)
    assert len(SOURCE.splitlines()) < 150


def test_auto_prefers_the_cpu_to_it():
    assert hal_acme.hal_backends()[0].priority < hal_cpu.hal_backends()[0].priority
