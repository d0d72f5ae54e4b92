"""Running the trainer on tiny targets, against a clock that ticks once for each look."""

import itertools
import json
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

from safetensors.torch import load_file

from specdec.train import budget, fitting, run
from specdec.train.methods import METHODS
from specdec.train.samples import unpack

TICK = 0.1  # seconds
ENGINE = {"dtype": "float32", "max_num_seqs": 8, "memory_utilization": 0.5}


def train(target, output, backend="cpu", engine=None, passes=2, **flags):
    defaults = {"minutes": 60, "data": None, "chat": False, "max_tokens": 12, "max_disk": 1}
    options = ENGINE | {"model": target, "backend": backend} | (engine or {})
    with mock.patch.object(budget, "time", ticking(TICK)), mock.patch.object(fitting, "MOST_PASSES", passes):
        return run.train(run.Job(engine=options, output=output, **defaults | flags), started=1)


def ticking(tick):
    """A stand-in for the module `time`."""
    return SimpleNamespace(monotonic=itertools.count(1, tick).__next__)


def reshape(monkeypatch, method, **sizes):
    """New heads of `method` get these sizes."""
    usual = METHODS[method].shape_for
    monkeypatch.setattr(METHODS[method], "shape_for", staticmethod(lambda *given: replace(usual(*given), **sizes)))


def write_prompts(path, prompts):
    path.write_text("".join(json.dumps(prompt) + "\n" for prompt in prompts))
    return path


def stored_run(output):
    return json.loads((output / "training/run.json").read_text())


def stored_samples(output, kinds=("train", "held-out")):
    shards = stored_run(output)["shards"]
    paths = [output / f"training/{kind}-{at:06d}.safetensors" for kind in kinds for at in range(shards[kind])]
    return [sample for path in paths for sample in unpack(load_file(path))]


def prompt_of(sample):
    return sample.tokens[: sample.prompt_length].tolist()


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != "lock"}
