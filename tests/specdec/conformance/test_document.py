"""The file that `--report` writes."""

import getpass
import json
import os
import platform
import re
from pathlib import Path

import pytest
import torch

from hal.ops.reference import KERNELS
from specdec.conformance import document, tasks
from tests.support.cli import run


@pytest.fixture(autouse=True)
def _plugins_are_listed_anew():
    document._versions.cache_clear()
    document._private_words.cache_clear()


def reported(*arguments):
    done = run("conformance", *arguments, "--report", "r.json")
    return done, json.loads(Path("r.json").read_text())


def test_it_has_versions_the_device_failures_and_times_and_names_nobody(faulty):
    done, report = reported(*faulty(float32="wrong", bfloat16="tell"), "-k", "swiglu/one-row", "--json")
    assert (done.status, report["running"]) == (1, None)
    assert report.keys() > json.loads(done.out).keys()
    versions = report["versions"]
    assert (versions["python"], versions["torch"]) == (platform.python_version(), torch.__version__)
    assert versions["plugins"]["faulty"] == "hal-faulty 2.5"
    assert report["device"] == {"chip": "Faulty 9", "driver": "1.2"}

    wrong, raised = report["failures"]
    assert (wrong["call"], wrong["call_returned"]) == ("swiglu(x=float32[1, 2304])", True)
    assert (raised["call"], raised["call_returned"]) == ("swiglu(x=bfloat16[1, 2304])", False)
    assert "The activation differs" in wrong["detail"]
    assert 'File ".../hal_faulty.py"' in raised["trace"]
    assert raised["detail"].startswith("RuntimeError: <user>@<host>:~/kernels")
    private = (getpass.getuser(), platform.node(), os.getcwd())
    assert not [word for word in private if re.search(rf"\b{re.escape(word)}\b", json.dumps(report["failures"]))]

    (timed,) = report["op_times"]
    assert (timed["call"], type(timed["microseconds"])) == ("swiglu(x=float64[1, 2304])", float)


@pytest.mark.slow
def test_it_has_the_call_that_crashed_and_outlives_a_describe_that_crashes(faulty):
    _, report = reported(*faulty(describe="aborts", float64="segfault"), "-k", "swiglu/one-row")
    (failure,) = report["failures"]
    assert (failure["call"], failure["call_returned"]) == ("swiglu(x=float64[1, 2304])", False)
    assert report["device"] == {"error": "The worker was killed by SIGABRT."}
    assert [timed["case"] for timed in report["op_times"]] == ["ops/swiglu/one-row/float32"]


@pytest.mark.slow
def test_every_op_of_the_cpu_is_timed_at_real_sizes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    done, report = reported("--backend", "cpu", "-k", "ops/ !float")
    assert done.status == 0
    assert {timed["call"].partition("(")[0] for timed in report["op_times"]} == set(KERNELS) - {"prepare_rope"}
    assert all("/real-" in timed["case"] and not timed["error"] for timed in report["op_times"])
    assert report["device"]["chip"]


@pytest.mark.parametrize(
    ("describe", "error"), [("text", "not callable"), ("list", "gave a list"), ("raises", "ZeroDivisionError")]
)
def test_a_describe_that_means_something_else_gives_way_to_the_default(faulty, describe, error):
    facts = tasks.describe(None, tasks.Target("faulty", {"folder": ".", "describe": describe}))
    assert facts["device"] == "cpu"
    assert error in facts["error"]


@pytest.mark.parametrize("name", [".", "missing/r.json", "", "/proc/r.json"])
def test_a_file_that_cannot_be_written_is_refused_before_the_backend_is_made(faulty, name):
    done = run("conformance", *faulty(), "--report", name)
    assert (done.status, done.out, os.path.exists("processes")) == (2, "", False)
    assert "Cannot write" in done.err


@pytest.mark.slow
@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_a_full_disk_does_not_cost_the_printed_results(faulty):
    done = run("conformance", *faulty(), "-k", "swiglu/one-row", "--report", "/dev/full")
    assert done.status == 2
    assert "4 passed" in done.out
    assert "No space left on device" in done.err
