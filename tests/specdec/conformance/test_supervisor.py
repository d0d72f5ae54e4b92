"""A backend that crashes, hangs or breaks its device costs the case that did it, and leaves no process behind."""

import json
import multiprocessing
import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from specdec.conformance import supervisor, worker
from tests.support.cli import run
from tests.support.waiting import PATIENCE, until

FOUR = "-k", "swiglu/one-row"  # float64, float32, bfloat16 and float16, in that order
SHORT = "--timeout", 5


def kit(*arguments):
    done = run("conformance", "--json", *arguments)
    assert not Path("processes").exists() or all(map(ended, Path("processes").read_text().split()))
    return done, json.loads(done.out)["results"]


def statuses(results):
    return [result["status"] for result in results]


def workers():
    return len(set(Path("processes").read_text().split()))


def ended(pid):
    try:
        return psutil.Process(int(pid)).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize(
    ("fault", "ending"),
    [
        ("segfault", "was killed by SIGSEGV"),
        pytest.param("abort", "was killed by SIGABRT", marks=pytest.mark.slow),
        pytest.param("exit", "exited with status 0", marks=pytest.mark.slow),
    ],
)
def test_a_crash_fails_its_case_alone(faulty, fault, ending):
    done, results = kit(*faulty(float32=fault), *FOUR)
    assert (done.status, statuses(results), workers()) == (1, ["passed", "failed", "passed", "passed"], 2)
    assert results[1]["detail"] == f"The worker {ending}, in swiglu."
    assert f"about to {fault}" in results[1]["trace"]
    assert f"about to {fault}" in done.err
    assert fault == "exit" or "in swiglu" in results[1]["trace"]


@pytest.mark.slow
def test_a_hang_fails_its_case_alone_and_its_processes_are_ended(faulty):
    _, results = kit(*faulty(float32="hang"), *FOUR, *SHORT)
    assert statuses(results) == ["passed", "failed", "passed", "passed"]
    assert results[1]["detail"] == "The worker gave no answer in 5 s, in swiglu."
    assert "in hang" in results[1]["trace"]
    until(lambda: all(map(ended, Path("hung").read_text().split())))


@pytest.mark.slow
@pytest.mark.parametrize(("fault", "processes"), [("stick", 2), ("wrong", 1)])
def test_a_failure_brings_a_fresh_worker_only_if_it_sticks(faulty, fault, processes):
    _, results = kit(*faulty(float32=fault), *FOUR)
    assert (statuses(results), workers()) == (["passed", "failed", "passed", "passed"], processes)


@pytest.mark.slow
def test_after_the_device_dies_the_rest_is_not_run(faulty):
    done = run("conformance", *faulty(float32="die"), *FOUR)
    assert done.status == 1
    assert "Not run, 2: The device no longer works, even in a fresh process" in done.out
    assert "fell off the bus" in done.out
    assert "1 passed, 1 failed, 0 unsupported, 2 not run" in done.out


@pytest.mark.slow
@pytest.mark.parametrize(
    ("limit", "reason", "last"),
    [("HANGS_A_SUBJECT", "of ops/swiglu timed out", "passed"), ("HANGS_IN_A_ROW", "no case passing", "not run")],
)
def test_hangs_are_not_waited_for_without_end(faulty, monkeypatch, limit, reason, last):
    monkeypatch.setattr(supervisor, limit, 1)
    _, results = kit(*faulty(float32="hang"), "-k", "float32 !linear !_ !ops/conv !attention !engine", *SHORT)
    assert (results[0]["name"], results[0]["status"]) == ("ops/swiglu/odd-large-values/float32", "failed")
    assert (results[1]["status"], statuses(results)[2]) == ("not run", last)
    assert reason in results[1]["detail"]


@pytest.mark.slow
@pytest.mark.parametrize(("fault", "cause"), [("segfault", "killed by SIGSEGV"), ("hang", "no answer in 5 s")])
def test_a_backend_that_crashes_or_hangs_as_it_starts_is_unavailable(faulty, fault, cause):
    done, results = kit(*faulty(start=fault), *FOUR, *SHORT)
    assert (done.status, statuses(results)) == (2, ["not run"] * 4)
    assert cause in done.err


def test_a_worker_that_cannot_be_killed_is_not_waited_for_at_exit(monkeypatch):
    stuck = worker.Worker(worker.LastCall(), print)
    pid = stuck._process.pid
    os.kill(pid, signal.SIGSTOP)
    try:
        with monkeypatch.context() as patch:
            patch.setattr(worker, "_GRACE", 0.1)
            patch.setattr(os, "kill", lambda *_: None)
            patch.setattr(os, "killpg", lambda *_: None)
            stuck.close()
        assert not ended(pid)
        assert pid not in [child.pid for child in multiprocessing.active_children()]
    finally:
        stuck.close()


@pytest.mark.slow
@pytest.mark.parametrize(("sent", "status"), [(signal.SIGINT, 130), (signal.SIGKILL, -signal.SIGKILL)])
def test_a_run_that_is_stopped_keeps_its_report_and_leaves_no_process(faulty, sent, status):
    command = [sys.executable, "-m", "specdec", "conformance", *faulty(bfloat16="hang"), *FOUR, "--report", "r.json"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, start_new_session=True) as process:
        try:
            until(Path("hung").exists)
        finally:
            os.killpg(process.pid, sent)  # as a terminal does
        assert "Traceback" not in process.communicate(timeout=PATIENCE)[1]
    assert process.returncode == status
    until(lambda: all(map(ended, Path("hung").read_text().split())))
    report = json.loads(Path("r.json").read_text())
    assert statuses(report["results"]) == ["passed", "passed", "not run", "not run"]
    assert (report["running"], report["conforms"]) == ("ops/swiglu/one-row/bfloat16", False)
