"""Slow machines, numbers that are not finite, and full disks."""

import json
from functools import partial
from types import SimpleNamespace

import pytest
import torch

from specdec import SpecdecError
from specdec.cli import train as command
from specdec.engine.core import Engine
from specdec.train import budget, distil, fitting, folder
from tests.support import cli
from tests.support.faults import files_limited_to, with_nan
from tests.support.training import contents, stored_run, stored_samples, train


@pytest.fixture
def slowly(tiny, tmp_path, monkeypatch):
    """Runs the command on a clock that moves only by the seconds that the returned `costs` gives each kind of work."""
    clock, costs = SimpleNamespace(now=1), {"request in a step": 0, "initialising": 0, "learning": 1}

    def charge(owner, name, seconds):
        work = getattr(owner, name)

        def charged(*arguments):
            clock.now += seconds(*arguments)
            return work(*arguments)

        monkeypatch.setattr(owner, name, charged)

    charge(Engine, "step", lambda engine: costs["request in a step"] * len(engine._live))
    charge(fitting.Fitting, "_new_distiller", lambda *_: costs["initialising"])
    charge(distil.Distiller, "learn", lambda *_: costs["learning"])
    for module in (budget, command):
        monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: clock.now))
    monkeypatch.setattr(fitting, "MOST_PASSES", 2)
    flags = "--model", tiny, "--backend", "cpu", "--output", tmp_path / "head", "--max-num-seqs", 16
    return costs, partial(cli.run, "train", *flags)


def has_head(output):
    return any((output / name).exists() for name in (folder.WEIGHTS, folder.CONFIG, folder.CHECKPOINT))


def test_slow_answers_are_cut_short_to_leave_time_for_training(slowly, prompts, tmp_path):
    costs, command = slowly
    costs["request in a step"] = 0.3  # whole answers would take 192 s
    done = command("--minutes", 1, "--data", prompts)
    state = stored_run(tmp_path / "head")
    assert (done.status, state["answers"]) == (0, 10), done.err
    assert state["answering_seconds"] <= 0.55 * 60 + 3
    assert f"after {state['report']['training_steps']} training step" in done.out
    assert "little training" in done.err


def test_prompts_that_are_slow_to_write_are_put_off(slowly, tmp_path):
    costs, command = slowly
    costs["request in a step"] = 0.08
    done = command("--minutes", 1)
    state = stored_run(tmp_path / "head")
    assert done.status == 0, done.err
    assert state["answering_seconds"] < 50
    assert state["answers"] + len(state["unanswered"]) == state["asked"]
    assert not state["exhausted"]


@pytest.mark.parametrize("slow", [{"request in a step": 4}, {"request in a step": 1, "initialising": 50}])
def test_a_run_with_no_training_step_says_so_and_can_go_on(slowly, prompts, tmp_path, slow):
    (costs, command), output = slowly, tmp_path / "head"
    costs |= slow
    for _ in range(2):
        status, out, err = command("--minutes", 1, "--data", prompts)
        assert (status, out, has_head(output)) == (2, "", False)
        assert "before the first training step" in err
    answers = [each.tokens.tolist() for each in stored_samples(output)]
    assert f"({len(answers)}) are kept" in err
    assert len(answers) == 10

    done = command("--minutes", err.split()[-1].rstrip("."), "--data", prompts, "--json")
    assert json.loads(done.out)["training_steps"]
    assert [each.tokens.tolist() for each in stored_samples(output)] == answers


def test_a_stored_report_of_no_steps_is_not_a_finished_run(tiny, prompts, tmp_path):
    report = train(tiny, tmp_path / "head", data=prompts, max_tokens=4)
    (tmp_path / "head" / folder.CHECKPOINT).unlink()
    spent = {"seconds": 3600, "report": report | {"training_steps": 0}}
    (tmp_path / "head" / folder.RUN).write_text(json.dumps(stored_run(tmp_path / "head") | spent))
    with pytest.raises(SpecdecError, match="before the first training step"):
        train(tiny, tmp_path / "head", data=prompts, max_tokens=4)


def test_a_resumed_run_leaves_training_a_share_of_what_is_left(tiny, tmp_path):
    small = {"engine": {"max_num_seqs": 2, "max_model_len": 32}}
    before = train(tiny, tmp_path, max_disk=1e-5, **small)
    (tmp_path / folder.RUN).write_text(json.dumps(stored_run(tmp_path) | {"seconds": 594, "report": None}))
    after = train(tiny, tmp_path, minutes=10, passes=10**6, **small)
    assert after["answers"] > before["answers"]
    assert after["training_steps"] > before["training_steps"]


@pytest.mark.parametrize(
    ("tensor", "at", "words"),
    [
        ("lm_head.weight", (3, 0), "logits are not finite"),
        ("model.layers.0.mlp.up_proj.weight", (0, 0), "logits are not finite"),
        ("model.embed_tokens.weight", 127, "embedding.* not finite"),  # a token that no answer holds
    ],
)
def test_a_target_with_a_nan_trains_nothing(tiny, tmp_path, tensor, at, words):
    (tmp_path / "p.txt").write_text("ab\ncd\n")
    with pytest.raises(SpecdecError, match=words):
        train(with_nan(tiny, tmp_path / "bad", tensor, at), tmp_path / "head", data=tmp_path / "p.txt", max_tokens=4)
    assert not has_head(tmp_path / "head")


@pytest.mark.parametrize("step", [1, 3])
def test_a_loss_that_is_not_finite_is_not_saved(tiny, prompts, tmp_path, monkeypatch, step):
    loss, output, saved = distil.Loss.forward, tmp_path / "head", {}

    def diverging(self, batch, at):
        saved.update(contents(output))
        return loss(self, batch, at) * (torch.nan if at == step else 1)

    monkeypatch.setattr(distil.Loss, "forward", diverging)
    with pytest.raises(SpecdecError, match=f"not finite at step {step}"):
        train(tiny, output, data=prompts, max_tokens=4, passes=100)
    assert (contents(output), has_head(output)) == (saved, step > 1)


@pytest.mark.slow
@pytest.mark.parametrize(("room", "name"), [(100, "run.json"), (100_000, "checkpoint.safetensors")])
def test_a_full_disk_loses_nothing_that_was_stored(tiny, prompts, tmp_path, room, name):
    again = partial(train, tiny, tmp_path / "head", data=prompts, max_tokens=4)
    first, before = again(), contents(tmp_path / "head")
    with pytest.raises(SpecdecError, match=f"Cannot write .*{name}.*Make room"), files_limited_to(room):
        again(minutes=61, passes=30)
    assert contents(tmp_path / "head") == before
    assert again(minutes=61, passes=30)["training_steps"] > first["training_steps"]
