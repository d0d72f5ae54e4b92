"""A full disk gives one message, and spoils nothing that was stored."""

import json
import os
import subprocess
import sys
from contextlib import redirect_stderr

import pytest

from specdec.bench import sweep
from specdec.cli import files, main
from specdec.errors import SpecdecError
from tests.support.cli import run
from tests.support.faults import files_limited_to

pytestmark = pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")

BENCH = "bench", "--prompt-tokens", 4, "--max-tokens", 3, "--repeats", 1
MESSAGE = "Error: Cannot write to standard output: No space left on device."


@pytest.fixture(autouse=True)
def _one_gigabyte_a_second(monkeypatch):
    monkeypatch.setattr(sweep, "read_bandwidth", lambda backend: 1e9)


@pytest.fixture
def full():
    with open("/dev/full", "w") as file:
        yield file


def errors(done):
    return [line for line in done.err.splitlines() if "Error" in line]


@pytest.mark.parametrize("flag", ["--version", "--help"])
def test_python_adds_nothing_as_it_exits(full, flag):
    done = subprocess.run([sys.executable, "-m", "specdec", flag], stdout=full, stderr=subprocess.PIPE, text=True)
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
    assert "No space left on device" in done.stderr


@pytest.mark.parametrize(
    "arguments", [["backends"], ["backends", "--json"], ["conformance", "-k", "ops/attention/window/float32"]]
)
def test_standard_output_of_a_command_without_a_model(full, arguments):
    done = run(*arguments, stdout=full)
    assert (done.status, errors(done)) == (2, [MESSAGE])


@pytest.mark.parametrize("arguments", [["generate", "--prompt", "a"], ["generate", "--input", "p.txt"], ["chat"]])
def test_standard_output_of_a_command_with_a_model(on_tiny, full, arguments, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "p.txt").write_text("a\nb\n")
    done = on_tiny(*arguments, "--max-tokens", 2, stdin="a\nb\n", stdout=full)
    assert (done.status, errors(done)) == (2, [MESSAGE])


def test_a_report_that_cannot_be_printed_is_still_written(on_tiny, full, tmp_path):
    done = on_tiny(*BENCH, "--output", tmp_path / "r.json", stdout=full)
    assert (done.status, errors(done)) == (2, [MESSAGE])
    assert json.loads((tmp_path / "r.json").read_text())["cells"]


@pytest.mark.slow
@pytest.mark.parametrize("flag", ["--output", "--plot"])
def test_a_report_that_cannot_be_written_is_still_printed(on_tiny, tmp_path, flag):
    (tmp_path / "r.svg").symlink_to("/dev/full")
    done = on_tiny(*BENCH, "--json", flag, tmp_path / "r.svg")
    assert (done.status, errors(done)) == (2, [f"Error: Cannot write {tmp_path / 'r.svg'}: No space left on device."])
    assert json.loads(done.out)["cells"]


def test_a_log_that_cannot_be_written_costs_no_result(tiny, backend_name, capsys):
    flags = ["--model", str(tiny), "--backend", backend_name, "--max-num-seqs", "1", "--max-tokens", "2"]
    with open("/dev/full", "w", buffering=1) as log, redirect_stderr(log):
        assert main(["generate", *flags, "--prompt", "a", "--json"]) == 0
    assert len(json.loads(capsys.readouterr().out)["token_ids"]) == 2


def test_a_file_is_replaced_whole_or_not_at_all(tmp_path):
    stored, link = tmp_path / "stored", tmp_path / "link"
    stored.write_bytes(b"earlier")
    stored.chmod(0o600)
    link.symlink_to(stored)
    with pytest.raises(SpecdecError, match="Cannot write"), files_limited_to(10):
        files.write(link, b"x" * 20)
    assert (sorted(tmp_path.iterdir()), stored.read_bytes()) == ([link, stored], b"earlier")
    files.write(link, b"later")
    assert (link.is_symlink(), stored.read_bytes(), stored.stat().st_mode & 0o777) == (True, b"later", 0o600)
