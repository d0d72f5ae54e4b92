"""The kit through its two front doors: the command and the pytest plugin."""

import json
import subprocess
import sys

import pytest

from specdec.cli import main
from specdec.conformance.suite import CASES

PLUGIN = "specdec.conformance.pytest_plugin"


def command(capsys, *arguments):
    status = main(["conformance", *arguments])
    return status, *capsys.readouterr()


@pytest.mark.slow
def test_the_table_tells_passed_from_unsupported(capsys):
    status, out, _ = command(capsys, "--backend", "cpu", "-k", "graphs/interleaved")
    assert status == 0
    assert ["graphs/interleaved", "3", "1"] in [line.split() for line in out.splitlines()]
    assert "Unsupported (declared), 1: the backend does not declare overlap" in out
    assert "passes the cases that match 'graphs/interleaved': 3 passed, 0 failed, 1 unsupported, 0 not run." in out


def test_json_lists_each_case_and_options_reach_the_backend(capsys):
    options = '{"sanitize": true}'
    status, out, _ = command(
        capsys, "--backend", "cpu", "--backend-options", options, "-k", "graphs/replay !real-", "--json"
    )
    report = json.loads(out)
    assert (status, report["conforms"], report["options"]) == (0, True, {"sanitize": True})
    assert list(report) == ["backend", "options", "selection", "results", "unavailable", "conforms", "counts"]
    assert list(report["results"][0]) == ["name", "status", "detail", "trace", "seconds"]
    statuses = {result["name"]: result["status"] for result in report["results"]}
    assert (statuses["graphs/replay/plain-torch"], statuses["graphs/replay/no-python"]) == ("passed", "unsupported")
    assert report["counts"] == {"passed": len(statuses) - 1, "failed": 0, "unsupported": 1, "not run": 0}


def test_failures_exit_1_and_are_named(capsys, monkeypatch, faulty):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    status, out, _ = command(capsys, *faulty(float32="wrong", float16="tell"), "-k", "swiglu/one-row")
    assert status == 1
    assert "Failed ops/swiglu/one-row/float32: The activation differs in" in out
    assert r"kernels \x1b[2J[bold]" in out
    assert "Backend 'faulty' does not conform" in out


def test_a_run_in_which_nothing_passed_is_no_pass(capsys):
    status, out, _ = command(capsys, "--backend", "cpu", "-k", "overlapped")
    assert status == 1
    assert "was not checked" in out


@pytest.mark.slow
@pytest.mark.parametrize(("name", "cause"), [("cppu", "Did you mean 'cpu'?"), ("ascend", "is not available")])
def test_a_backend_that_cannot_be_loaded_exits_2_with_every_case_not_run(capsys, name, cause):
    status, out, error = command(capsys, "--backend", name, "--json")
    report = json.loads(out)
    assert (status, report["conforms"], report["counts"]["not run"]) == (2, False, len(CASES))
    assert cause in error
    assert cause in report["unavailable"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["-k", "conv2d"], "No case matches 'conv2d'"),
        *((["--timeout", seconds], "--timeout must be a number above 0") for seconds in ("0", "-1", "nan", "inf")),
        (["--backend-options", "[1]"], "must be a JSON object"),
        (["--backend-options", '{"sanitise": true}'], "Did you mean 'sanitize'?"),
    ],
)
def test_mistakes_exit_2(capsys, arguments, cause):
    status, _, error = command(capsys, "--backend", "cpu", *arguments)
    assert status == 2
    assert cause in error


@pytest.fixture
def vendor_pytest(tmp_path, monkeypatch, capsys):
    """Runs pytest in an empty folder, with this plugin alone."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")

    def run(*arguments):
        status = pytest.main(["-p", PLUGIN, "-rsf", *arguments])
        return status, "".join(capsys.readouterr())

    return run


def test_the_plugin_adds_every_case(vendor_pytest):
    status, out = vendor_pytest("--hal-backend", "cpu", "--collect-only", "-q")
    assert status == 0
    assert [line for line in out.splitlines() if "::" in line] == [f"hal-cpu::{case.name}" for case in CASES]


def test_the_plugin_skips_what_is_unsupported(vendor_pytest):
    status, out = vendor_pytest(
        "--hal-backend=cpu", '--hal-backend-options={"sanitize": true}', "-k", "no-python or memory"
    )
    assert status == 0
    assert "1 passed, 1 skipped" in out
    assert "unsupported (declared): a sanitizing backend" in out


@pytest.mark.usefixtures("faulty")
def test_the_plugin_fails_what_is_wrong(vendor_pytest):
    options = '--hal-backend-options={"folder": ".", "float32": "wrong"}'
    status, out = vendor_pytest("--hal-backend", "faulty", options, "-k", "swiglu/one-row/float32")
    assert status == pytest.ExitCode.TESTS_FAILED
    assert "The activation differs in" in out


def test_the_plugin_refuses_a_backend_that_cannot_be_loaded(vendor_pytest):
    status, out = vendor_pytest("--hal-backend", "cppu")
    assert status == pytest.ExitCode.USAGE_ERROR
    assert "Unknown backend 'cppu'" in out


@pytest.mark.usefixtures("vendor_pytest")
def test_unasked_the_plugin_adds_nothing_and_imports_no_torch(tmp_path):
    (tmp_path / "test_own.py").write_text("import sys\ndef test_light(): assert 'torch' not in sys.modules\n")
    done = subprocess.run([sys.executable, "-m", "pytest", "-p", PLUGIN], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
    assert "collected 1 item" in done.stdout
