"""Slow and vanished clients, a full queue, draining, and the engine's death."""

import re
import shutil
import signal
import subprocess
import sys
import threading

import pytest

from specdec import SamplingParams, SpecdecError
from specdec.cli import main
from specdec.server.options import ServerOptions
from specdec.server.runner import Server
from tests.support.engine import worker_of
from tests.support.server import PATIENCE, TEXT, connect, listen, openai, ration_steps, read, until

LONG = {"prompt": "Once", "max_tokens": 100, "seed": 1}


def fail(*_):
    raise RuntimeError("device lost")


@pytest.mark.parametrize("stream", [False, True])
def test_a_disconnect_frees_blocks_without_another_step(make_site, stream, caplog):
    site = make_site(engine={"max_num_seqs": 2})
    ration_steps(site.llm, 3)
    connection = site.open(TEXT, LONG | {"n": 3, "stream": stream})
    held = until(lambda: (metrics := site.metrics())["cache_usage_ratio"] and metrics)
    assert (held["samples_running"], held["samples_waiting"]) == (2, 1)
    connection.close()
    site.until_holding(0)
    assert (site.metrics()["cache_usage_ratio"], site.metrics()["disconnects_total"]) == (0, 1)
    assert not caplog.records


def test_a_client_that_stops_reading_holds_up_nobody_and_loses_nothing(make_site):
    site = make_site(send_buffer=4096, max_queue=0)
    body = LONG | {"n": 8, "logprobs": 20, "stream": True}
    stalled = site.open(TEXT, body, receive_buffer=4096)
    until(lambda: site.metrics()["generated_tokens_total"] == 800)
    until(lambda: any(each.flow.write_paused for each in list(site.server.server_state.connections)))
    assert site.metrics()["cache_usage_ratio"] == 0
    assert site.send(TEXT, {"prompt": "a"})[0] == 200
    _, text = read(stalled)
    assert text.count('"finish_reason":"length"') == 8
    assert text.endswith("data: [DONE]\n\n")


def test_a_slow_tokenizer_holds_up_nobody(make_site):
    site, entered, go = make_site(), threading.Event(), threading.Event()
    tokenizer = worker_of(site.llm).source.tokenizer
    tokenizer.encode = lambda *_: (entered.set(), go.wait(PATIENCE)) and [1]
    slow = site.open(TEXT, {"prompt": "a"})
    assert entered.wait(PATIENCE)
    assert site.send(TEXT, {"prompt": [1]})[0] == 200
    go.set()
    assert read(slow)[0] == 200


def test_a_full_queue_answers_429_and_then_recovers(make_site):
    site = make_site(engine={"max_num_seqs": 2}, max_queue=1)
    steps = ration_steps(site.llm, 0)
    held = [site.open(TEXT, {"prompt": "a", "n": 2})]
    site.until_holding(2)
    assert site.send(TEXT, {"prompt": "a", "n": 2, "stream": True})[0] == 429
    held.append(site.open(TEXT, {"prompt": "a"}))
    site.until_holding(3)
    with pytest.raises(openai.RateLimitError, match="queue is full") as caught:
        site.client.completions.create(model="tiny", prompt="a")
    assert caught.value.response.headers["retry-after"] == "1"
    steps.release(10**4)
    assert [read(connection)[0] for connection in held] == [200, 200]
    assert site.send(TEXT, {"prompt": "a", "n": 5})[0] == 200


def test_stopping_lets_running_requests_finish(make_site):
    site = make_site(drain_seconds=PATIENCE)
    expected = site.llm.generate("Once", SamplingParams(max_tokens=100, seed=1))[0].outputs[0].text
    steps, running = ration_steps(site.llm, 2), site.open(TEXT, LONG)
    site.until_holding(1)
    site.server.stop()
    until(lambda: not site.server.servers[0].is_serving())
    steps.release(10**4)
    assert read(running)[1]["choices"][0]["text"] == expected


def test_requests_that_outlast_the_drain_get_an_error(make_site):
    site = make_site(drain_seconds=0)
    ration_steps(site.llm, 2)
    running = site.open(TEXT, LONG)
    site.until_holding(1)
    site.server.stop()
    status, body = read(running)
    assert (status, body["error"]["code"]) == (503, "shutting_down")


def test_a_failed_engine_fails_every_request_and_ends_the_server(make_site, monkeypatch, caplog):
    monkeypatch.setattr("specdec.server.runner.LAST_WORDS_SECONDS", PATIENCE)
    site = make_site(engine={"max_num_seqs": 1})
    steps = ration_steps(site.llm, 2)
    chunks = site.client.completions.create(model="tiny", stream=True, **LONG)
    next(chunks)
    waiting = site.open(TEXT, LONG)
    site.until_holding(2)
    worker_of(site.llm).runner.submit = fail
    steps.release()
    with pytest.raises(openai.APIError, match="engine has failed"):
        list(chunks)
    for status, body in (read(waiting), site.send("/health"), site.send(TEXT, LONG)):
        assert (status, body["error"]["code"]) == (503, "engine_failed")
    assert "device lost" in caplog.text


@pytest.fixture
def command(tiny, tmp_path, backend_name, monkeypatch):
    """Starts `specdec serve` after `patch` has run in its process. Gives the process and a client."""
    processes = []

    def start(patch):
        config = tmp_path / "config.yaml"
        config.write_text(f"model: {tiny}\nbackend: {backend_name}\nmemory_utilization: 0.3\nmax_num_seqs: 2")
        monkeypatch.setenv("SPECDEC_API_KEY", "sesame")
        code = (
            f"from specdec.engine.core import Engine\n{patch}\nfrom specdec.cli import main\nraise SystemExit(main())"
        )
        arguments = ["serve", "--config", config, "--port", "0", "--served-model-name", "tiny"]
        process = subprocess.Popen([sys.executable, "-c", code, *arguments], stderr=subprocess.PIPE, text=True)
        processes.append(process)
        found = next(filter(None, (re.search(r"(http://127\.0\.0\.1:\d+)/v1", line) for line in process.stderr)))
        return process, connect(found[1], "sesame")

    yield start
    for process in processes:
        process.kill()
        process.communicate()


@pytest.mark.slow
def test_sigterm_drains_and_exits_0(command, tmp_path):
    go = tmp_path / "go"
    process, client = command(
        f"import os, time; step = Engine.step\nEngine.step = lambda self: step(self) if os.path.exists({str(go)!r}) "
        "else time.sleep(0.002)"
    )
    with pytest.raises(openai.AuthenticationError):
        client.with_options(api_key="wrong").models.list()
    chunks = client.completions.create(model="tiny", stream=True, **LONG)
    process.send_signal(signal.SIGTERM)
    assert any("Stopping" in line for line in process.stderr)
    go.touch()
    assert sum(len(chunk.choices[0].text) for chunk in chunks) == 100
    assert process.wait(PATIENCE) == 0


@pytest.mark.slow
def test_the_process_exits_1_when_the_engine_fails(command):
    process, client = command("Engine.step = lambda self: 1 / 0")
    with pytest.raises(openai.InternalServerError, match="engine has failed"):
        client.completions.create(model="tiny", **LONG)
    assert process.wait(PATIENCE) == 1
    assert "ZeroDivisionError" in process.stderr.read()


def test_a_busy_port_is_reported_before_the_model_is_looked_for(capsys, tmp_path):
    with listen("127.0.0.1", 0) as taken:
        assert main(["serve", "--model", str(tmp_path), "--port", str(taken.getsockname()[1])]) == 2
    assert "another --host or --port" in capsys.readouterr().err


def test_without_the_extra_the_command_says_what_to_install(capsys, monkeypatch, tiny):
    monkeypatch.setitem(sys.modules, "fastapi", None)
    assert main(["serve", "--model", str(tiny)]) == 2
    assert "pip install 'specdec-hal[server]'" in capsys.readouterr().err


def test_a_bad_generation_default_stops_the_server_from_starting(make_llm, tiny, tmp_path):
    shutil.copytree(tiny, tmp_path, dirs_exist_ok=True)
    (tmp_path / "generation_config.json").write_text('{"top_p": 2}')
    with pytest.raises(SpecdecError, match=r"generation_config\.json .* top_p"):
        Server(make_llm(tmp_path)._frontend, ServerOptions(model_name="tiny"))
