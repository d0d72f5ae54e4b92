"""Budgets, resuming, and what is refused."""

import json
import shutil
import weakref

import pytest
import torch
from filelock import FileLock
from safetensors.torch import load_file, save_file

from specdec import SamplingParams, SpecdecError
from specdec.models.checkpoint.files import Checkpoint
from specdec.train import collecting, fitting, folder, run, shards
from specdec.train.samples import Sample, grouped
from specdec.train.world import World
from tests.support import cli, models, training
from tests.support.training import contents, stored_run, stored_samples, train


class Killed(BaseException):
    pass


@pytest.fixture(scope="module")
def finished(tiny, tmp_path_factory):
    output = tmp_path_factory.mktemp("finished")
    return output, train(tiny, output, minutes=0.3)


@pytest.fixture
def copy(finished, tmp_path):
    return shutil.copytree(finished[0], tmp_path / "copy")


def test_the_command_trains_a_head_that_the_engine_loads(
    target, prompts, tmp_path, backend_name, make_llm, monkeypatch
):
    monkeypatch.setattr(fitting, "MOST_PASSES", 1)
    flags = "--model", target, "--backend", backend_name, "--max-num-seqs", 4, "--max-tokens", 8, "--data", prompts
    result = cli.run("train", *flags, "--method", "eagle3", "--output", tmp_path / "new/head", "--json")
    assert result.status == 0
    assert json.loads(result.out)["answers"] == len(stored_samples(tmp_path / "new/head")) >= 8
    assert "by position" in result.err
    llm = make_llm(target, speculative_config={"model": tmp_path / "new/head", "num_speculative_tokens": 3})
    (output,) = llm.generate("Hello", SamplingParams(temperature=0, max_tokens=6, ignore_eos=True))
    models.assert_greedy(models.oracle(target), output.prompt_token_ids, output.outputs[0].token_ids)


def test_a_target_without_a_tokenizer_writes_prompts_too(tmp_path):
    target = models.make_model(tmp_path / "target", "qwen3", num_hidden_layers=1, tie_word_embeddings=True)
    report = train(target, tmp_path / "head", engine={"max_model_len": 24}, minutes=0.1)
    assert report["answers"] >= 8
    assert report["training_steps"]


@pytest.mark.slow
def test_the_budget_covers_both_phases_and_a_larger_one_continues(tiny, copy, finished):
    first, before = finished[1], contents(copy)
    assert first["seconds"] <= 18
    assert stored_run(copy)["answering_seconds"] == pytest.approx(18 * collecting.ANSWERING_SHARE, abs=0.5)
    assert train(tiny, copy, minutes=0.3) == first
    assert contents(copy) == before

    second = train(tiny, copy, minutes=0.33, passes=10**6)
    assert 0.33 * 60 - 1 < second["seconds"] <= 0.33 * 60
    assert second["training_steps"] > first["training_steps"]


def test_answering_stops_at_the_disk_limit(tiny, tmp_path):
    train(tiny, tmp_path, engine={"max_num_seqs": 2, "max_model_len": 32}, max_disk=100_000 / 2**30, passes=1)
    stored = sum(sample.states.nbytes for sample in stored_samples(tmp_path))
    assert 95_000 < stored < 100_000 + 2 * 32 * 2 * 32 * 4  # and the two answers that were under way


def test_memory_holds_only_a_few_shards(tmp_path, monkeypatch):
    alive, most, unpack = weakref.WeakSet(), 0, shards.unpack

    def watched(tensors):
        samples = unpack(tensors)
        alive.update(sample.states for sample in samples)
        return samples

    monkeypatch.setattr(shards, "unpack", watched)
    with folder.open_folder(tmp_path, folder.Run("model", "target", None, [0]), World()) as opened:
        store, seen = shards.Shards(opened, World()), []
        for at in range(40):
            store.add(Sample(torch.tensor([at] * 4), torch.zeros(4, 2, 2), 1, 0))
            store.flush()
        for sample in store.shuffled(0):
            seen.append(int(sample.tokens[0]))
            most = max(most, len(alive))
    assert sorted(seen) == [at for at in range(40) if at not in (1, 17, 33)] != seen
    assert most <= 9


@pytest.mark.slow
def test_a_kill_in_any_write_loses_no_prompt_and_no_checkpoint(tiny, prompts, tmp_path, monkeypatch):
    """Attempt after attempt dies halfway through a file: the first at its first write, the next at its second..."""
    monkeypatch.setattr(collecting, "SHARD_BYTES", 8000)
    monkeypatch.setattr(fitting, "_SAVE_EVERY", 0)
    monkeypatch.setattr(fitting, "_SAVE_RATIO", 0)
    replace, output, left, torn, steps = folder.Folder._replace, tmp_path / "head", 0, set(), [0]

    def dying(self, name, write):
        nonlocal left

        def tear(path):
            write(path)
            path.write_bytes(path.read_bytes()[:20])
            torn.add(name.split("/")[-1].split("-")[0])
            raise Killed

        left -= 1
        replace(self, name, write if left else tear)

    monkeypatch.setattr(folder.Folder, "_replace", dying)
    for left in [1, 2, 3, 4, 5, 6, 2, 3, 4, 5, 6, 7, 2, 3, 4, 5, 6, 7]:  # noqa: B007 (`dying` counts it down)
        with pytest.raises(Killed):
            train(tiny, output, engine={"max_num_seqs": 3}, data=prompts, max_tokens=4, passes=50)
        for path in output.rglob("*.safetensors"):
            assert load_file(path)
        if (output / folder.CHECKPOINT).exists():
            header = folder.Folder(output, None).read_tensors(folder.CHECKPOINT)[1]["specdec"]
            steps.append(json.loads(header)["tally"]["steps"])
    report = train(tiny, output, data=prompts, max_tokens=4, passes=50)

    assert torn == {"run.json", "train", "held", "checkpoint.safetensors", "model.safetensors", "config.json"}
    assert steps == sorted(steps)
    assert 0 < steps[-1] < report["training_steps"]
    wanted = [json.loads(line)["prompt_token_ids"] for line in prompts.read_text().splitlines()]
    assert sorted(map(training.prompt_of, stored_samples(output))) == sorted(wanted)
    assert not any((output / "training/partial").iterdir())


def test_a_run_in_format_1_resumes(tiny, prompts, tmp_path):
    """Every name and shape of the format is spelt out here. Add a test for a later format, and leave this one."""
    torch.manual_seed(0)
    (work := tmp_path / "head/training").mkdir(parents=True)
    state = {
        "format_version": 1, "model": "tiny", "target": "fingerprint", "data": None, "taps": [0, 1], "seconds": 50.0,
        "answering_seconds": 40.0, "asked": 2, "unanswered": [], "exhausted": False, "answers": 2, "tokens": 16,
        "shard_bytes": 6272, "shards": {"train": 1, "held-out": 1}, "report": None,
    }  # fmt: skip
    (work / "run.json").write_text(
        json.dumps(state | {"target": run._fingerprint(run.ModelSource(Checkpoint(str(tiny))))})
    )
    for kind in ("train", "held-out"):
        shard = {"tokens": torch.arange(8), "states": torch.randn(8, 3, 32), "spans": torch.tensor([[8, 3, 0]])}
        save_file(shard, work / f"{kind}-000000.safetensors")
    shapes = {
        "fc": (32, 64), "q_proj": (16, 64), "k_proj": (16, 64), "v_proj": (16, 64), "o_proj": (32, 16),
        "gate_proj": (5, 32), "up_proj": (5, 32), "down_proj": (32, 5),
        "hidden_norm": (32,), "post_attention_layernorm": (32,), "norm": (32,),
    }  # fmt: skip
    fixed = {"taps": (2, 32, 32), "embedding": (32, 32), "head": (32, 32), "head_mean": (32,)}
    tensors = {f"fixed.{name}": torch.randn(shape) for name, shape in fixed.items()}
    tensors |= {"fixed.vocabulary": torch.arange(0, 100, 2), "fixed.counts": torch.ones(50, dtype=torch.int64)}
    for name, shape in shapes.items():
        tensors[f"parameters.{name}"] = torch.randn(shape)
        tensors |= {f"exp_avg.{name}": torch.ones(shape), f"exp_avg_sq.{name}": torch.full(shape, 1e8)}
    shape = {"hidden": 32, "taps": [0, 1], "heads": 2, "intermediate": 5, "draft_vocabulary": 50, "eps": 1e-6}
    header = {
        "format_version": 1,
        "shape": shape | {"head_size": 8, "rope_theta": 1e4},
        "tally": {"steps": 70, "tokens": 16, "seconds": 9.0},
    }
    save_file(tensors, work / "checkpoint.safetensors", {"specdec": json.dumps(header)})

    assert train(tiny, work.parent, minutes=1)["training_steps"] == 71
    after = load_file(work / "checkpoint.safetensors")
    torch.testing.assert_close(after["parameters.fc"], tensors["parameters.fc"], atol=0.02, rtol=0)
    torch.testing.assert_close(after["exp_avg_sq.fc"], tensors["exp_avg_sq.fc"], atol=0, rtol=0.05)
    assert load_file(work.parent / "model.safetensors")["d2t"].tolist() == list(range(50))


@pytest.mark.parametrize("name", ["notes.txt", ".hidden", "config.json", "training/notes.txt", "training/run.json"])
def test_a_folder_with_something_else_is_left_alone(tiny, tmp_path, name):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("{}")
    before = sorted(tmp_path.rglob("*")), contents(tmp_path)
    with pytest.raises(SpecdecError, match="something other than a training run"):
        train(tiny, tmp_path)
    assert (sorted(tmp_path.rglob("*")), contents(tmp_path)) == before


def test_a_run_keeps_its_method_and_can_lend_its_answers_to_another(tiny, copy, finished, tmp_path):
    before, output = contents(copy), tmp_path / "dspark"
    with pytest.raises(SpecdecError, match="--method eagle3, not dspark"):
        train(tiny, copy, method="dspark")
    report = train(tiny, output, method="dspark", minutes=0.3, answers_from=copy, passes=1)
    assert contents(copy) == before
    assert (report["method"], report["answers"]) == ("dspark", finished[1]["answers"])
    assert report["seconds"] > stored_run(output)["answering_seconds"] == stored_run(copy)["answering_seconds"]

    shutil.rmtree(copy)
    later = train(tiny, output, method="dspark", minutes=0.301, passes=3)
    assert later["training_steps"] > report["training_steps"]
    assert json.loads((output / "config.json").read_text())["speculators_model_type"] == "dspark"


def test_only_answers_of_the_same_target_and_prompts_are_borrowed(tiny, tiny_draft, prompts, finished, tmp_path):
    for target, data in ((tiny_draft, None), (tiny, prompts)):
        with pytest.raises(SpecdecError, match="another target or to other prompts"):
            train(target, tmp_path / "head", data=data, answers_from=finished[0])
    assert not (tmp_path / "head").exists()


def test_groups_are_cut_where_padding_would_waste_memory():
    samples = [Sample(torch.zeros(length), torch.zeros(length, 1, 1), 1, 0) for length in [5] * 8 + [50] + [5] * 30]
    assert [len(group) for group in grouped(samples, 100)] == [8, 8, 20, 3]


def test_a_run_belongs_to_its_target_and_prompts(tiny, tiny_draft, prompts, copy, finished, tmp_path):
    before = contents(copy)
    with pytest.raises(SpecdecError, match="another target"):
        train(tiny_draft, copy)  # the same config, other weights
    with pytest.raises(SpecdecError, match="other prompts"):
        train(tiny, copy, data=prompts)
    with FileLock(copy / "training/lock"), pytest.raises(SpecdecError, match="Another run is training"):
        train(tiny, copy)
    assert contents(copy) == before
    assert train(shutil.copytree(tiny, tmp_path / "moved"), copy, minutes=0.3) == finished[1]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format_version": 3}, "format version 3.*Upgrade"),
        ({"tokens": "many"}, "tokens is 'many'"),
        ({"x": 1}, "damaged"),
    ],
)
def test_an_unreadable_run_is_refused(tiny, copy, change, message):
    (copy / folder.RUN).write_text(json.dumps(stored_run(copy) | change))
    with pytest.raises(SpecdecError, match=message):
        train(tiny, copy)


@pytest.mark.parametrize("name", ["checkpoint.safetensors", "held-out-000000.safetensors"])
def test_a_damaged_file_is_named(tiny, copy, name):
    (copy / "training" / name).write_bytes(b"junk")
    with pytest.raises(SpecdecError, match=f"{name} is missing or damaged"):
        train(tiny, copy, minutes=0.301)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--method", "medusa"], "medusa"),
        (["--answers-from", "."], "holds no training run"),
        (["--minutes", "0"], "--minutes must be"),
        (["--minutes", "nan"], "--minutes must be"),
        (["--max-disk", "-1"], "--max-disk must be"),
        (["--max-tokens", "1"], "--max-tokens must be"),
        (["--max-model-len", "8"], "max_model_len must be"),
        (["--backend", "abacus"], "abacus"),
        (["--speculative-config", '{"method": "ngram"}'], "no speculative_config"),
        (["--tensor-parallel-size", "2"], "train under torchrun"),
        (["--data", "absent.jsonl"], "absent.jsonl"),
        (["--data", "."], "not a regular file"),
        (["--data", "bad.jsonl"], "bad.jsonl, line 2"),
        (["--output", "bad.jsonl"], "is a file"),
        (["--output", "bad.jsonl/head"], "Cannot use"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_written(tiny, tmp_path, monkeypatch, flags, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "bad.jsonl").write_text('{"prompt": "fine"}\n{"prompt": \n')
    result = cli.run("train", "--model", tiny, "--output", "head", *flags)
    assert (result.status, result.out) == (2, "")
    assert message in result.err
    assert [path.name for path in tmp_path.iterdir()] == ["bad.jsonl"]


def test_too_few_prompts_or_too_little_time(tiny, tmp_path, caplog):
    data = training.write_prompts(tmp_path / "few.jsonl", [{"prompt": "Hi"}, {"prompt_token_ids": [999]}])
    with pytest.raises(SpecdecError, match=r"has 1\. Give more prompts"):
        train(tiny, tmp_path / "few", data=data)
    assert "line 2" in caplog.text
    with pytest.raises(SpecdecError, match="larger --minutes"):
        train(tiny, tmp_path / "brief", minutes=0.005)
