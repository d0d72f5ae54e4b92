"""Two ranks under torchrun, which runs this file as its program."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from specdec.cli import main
from specdec.cli import train as command
from specdec.train import budget, collecting, distil, fitting
from tests.support import models, training
from tests.support.parallel import running

TINY_DISK = 6000 / 2**30  # GiB: a few answers


def on_two_ranks(work, passes, *flags):
    """The command's report, and each rank's parameters and batches after its last step."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        place = "--master-addr=127.0.0.1", f"--master-port={free.getsockname()[1]}", "--nproc-per-node=2"
    torchrun = sys.executable, "-m", "torch.distributed.run", *place, "-m", "tests.specdec.train.test_ranks", work
    with running(*torchrun, passes, *flags, stdout=subprocess.PIPE, cwd=Path(__file__).parents[3]) as ranks:
        printed = ranks.communicate(timeout=300)[0]
        assert ranks.returncode == 0
    return json.loads(printed), [torch.load(work / f"rank-{rank}.pt") for rank in range(2)]


@pytest.mark.slow
def test_ranks_share_the_work_and_any_number_of_them_resumes(tiny, tmp_path):
    wanted, output = models.random_prompts(range(5, 36)), tmp_path / "head"
    data = training.write_prompts(tmp_path / "prompts.jsonl", wanted)
    alone = {"method": "dspark", "data": data, "max_tokens": 4, "engine": {"max_num_seqs": 3}}
    first = training.train(tiny, output, minutes=10, max_disk=TINY_DISK, **alone)

    flags = ["--model", tiny, "--output", output, "--method=dspark", "--data", data, "--json", "--max-tokens=4"]
    flags += ["--backend=cpu", "--dtype=float32", "--max-num-seqs=3", "--minutes=20", f"--max-disk={14 * TINY_DISK}"]
    second, ranks = on_two_ranks(tmp_path, 20, *flags)
    assert (first["ranks"], second["ranks"]) == (1, 2)
    assert first["answers"] < second["answers"] < len(wanted)
    assert ranks[0]["steps"] == ranks[1]["steps"] == second["training_steps"] > first["training_steps"]
    assert ranks[0]["tokens"] != ranks[1]["tokens"]
    assert all(rank["answered"] for rank in ranks)
    torch.testing.assert_close(ranks[0]["parameters"], ranks[1]["parameters"], atol=0, rtol=0)

    third = training.train(tiny, output, minutes=30, passes=25, **alone)
    assert third["training_steps"] > second["training_steps"]
    answered = sorted(map(training.prompt_of, training.stored_samples(output)))
    assert answered == sorted(prompt["prompt_token_ids"] for prompt in wanted)


@pytest.mark.slow
def test_ranks_start_a_run_and_end_it_by_the_leaders_clock(tiny, tmp_path):
    """One rank has a prompt more than the other, and there is one held-out shard for the two."""
    data = training.write_prompts(tmp_path / "prompts.jsonl", models.random_prompts([5, 6, 7]))
    flags = ["--model", tiny, "--output", tmp_path / "head", "--data", data, "--json", "--max-tokens=4"]
    report, ranks = on_two_ranks(tmp_path, 10**6, *flags, "--backend=cpu", "--max-num-seqs=1", "--minutes=0.07")
    assert [rank["answered"] for rank in ranks] == [1, 2]
    assert report["held_out"]["steps"] > 0
    assert report["seconds"] == pytest.approx(0.07 * 60, abs=3 * training.TICK)
    assert ranks[0]["steps"] == ranks[1]["steps"] == report["training_steps"] > 1
    torch.testing.assert_close(ranks[0]["parameters"], ranks[1]["parameters"], atol=0, rtol=0)


def as_a_rank(work, passes, *flags):
    """Each rank's clock ticks at its own rate."""
    rank, seen, learn, add = int(os.environ["RANK"]), {"answered": 0}, distil.Distiller.learn, collecting.Shards.add

    def watched_learn(self, batch, done):
        learn(self, batch, done)
        seen.update(steps=self.tally.steps, tokens=batch.tokens.tolist(), parameters=self.student.parameters)

    def watched_add(self, sample):
        add(self, sample)
        seen["answered"] += 1

    distil.Distiller.learn, collecting.Shards.add = watched_learn, watched_add
    budget.time = command.time = training.ticking(training.TICK * (1 + 50 * rank))
    collecting.SHARD_BYTES, fitting.MOST_PASSES = 8000, int(passes)
    status = main(["train", *flags])
    torch.save(seen, Path(work) / f"rank-{rank}.pt")
    return status


if __name__ == "__main__":
    sys.exit(as_a_rank(*sys.argv[1:]))
