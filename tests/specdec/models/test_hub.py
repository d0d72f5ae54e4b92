"""Loading by name from a stand-in for the hub: one commit, revisions, offline use, and the hub's refusals."""

import errno
import shutil
import socket
import subprocess
import sys

import pytest
import torch
from huggingface_hub import constants, file_download, hf_hub_download

from specdec import LLM, SpecdecError
from specdec.bench import sweep
from specdec.models.checkpoint.files import Checkpoint
from tests.support import block, cli, deepseek, models, training
from tests.support import hub as stand_in
from tests.support.engine import greedy
from tests.support.parallel import OPTIONS, running
from tests.support.waiting import PATIENCE

NAME = "org/model"
EAGER = {"sanitize": False, "graph_config": {"mode": "none"}}
GATED = 401, "GatedRepo", "Access to model org/model is restricted."


@pytest.fixture(scope="module")
def newer(tmp_path_factory):
    """Every file differs from `tiny`'s, and the weights are in shards."""
    folder = models.make_model(tmp_path_factory.mktemp("newer"), seed=1, shard_size="50KB", intermediate_size=40)
    return models.add_tokenizer(folder, range(127, -1, -1))


@pytest.fixture
def hub(tiny, newer, tmp_path, monkeypatch):
    with stand_in.serving(tmp_path, monkeypatch) as hub:
        hub.old, hub.new = hub.push(NAME, tiny, "main", "v1"), hub.push(NAME, newer, "refs/pr/2")
        yield hub


def assert_is(folder, llm):
    (output,) = llm.generate({"prompt_token_ids": [3, 1, 4]}, greedy(4))
    models.assert_greedy(models.oracle(folder), [3, 1, 4], output.outputs[0].token_ids)


def test_a_branch_that_moves_during_a_load_and_files_in_subfolders(make_llm, hub, tiny, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "repository")
    shutil.copytree(tiny, folder / "checkpoint-500")
    torch.save({}, folder / "pytorch_model.bin")
    first = hub.push(NAME, folder, "main")
    hub.move_after_lookup(NAME, hub.new)
    assert_is(tiny, make_llm(NAME, speculative_config={"model": NAME}, **EAGER))
    assert hub.commits_served(NAME) == {first}
    assert {file for *_, file in hub.served} == {path.name for path in tiny.iterdir()}


@pytest.mark.slow
@pytest.mark.parametrize("command", ["generate", "chat", "bench"])
def test_a_command_reads_one_commit(hub, tiny, tiny_draft, newer, command, monkeypatch):
    monkeypatch.setattr(sweep, "read_bandwidth", lambda backend: 1e9)
    draft, later = hub.push("org/draft", tiny_draft, "main"), hub.push("org/draft", tiny)
    hub.after_lookup = lambda name: hub.refs.update({(name, "main"): hub.new if name == NAME else later})
    own = {
        "generate": ["--prompt", "Hi"],
        "chat": [],
        "bench": ["--drafter", "org/draft", "--k", "1,2", "--transformers", "--repeats", 1, "--prompt-tokens", 4],
    }
    flags = "--model", NAME, "--backend", "cpu", "--max-tokens", 4, "--graph-config", {"mode": "none"}
    done = cli.run(command, *flags, *own[command], stdin="Hi\n")
    assert done.status == 0, done.err
    assert hub.commits_served(NAME) == {hub.old}
    assert hub.commits_served("org/draft") == ({draft} if command == "bench" else set())


@pytest.mark.slow
def test_training_reads_one_commit(hub, tmp_path):
    hub.move_after_lookup(NAME, hub.new)
    assert training.train(NAME, tmp_path / "head", minutes=0.3)["answers"]
    assert hub.commits_served(NAME) == {hub.old}


@pytest.mark.slow
def test_every_rank_reads_one_commit(hub, tiny, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    hub.move_after_lookup(NAME, hub.new)
    with LLM(NAME, tensor_parallel_size=2, speculative_config={"model": NAME}, **OPTIONS) as llm:
        assert_is(tiny, llm)
    assert hub.commits_served(NAME) == {hub.old}


@pytest.mark.slow
def test_every_rank_under_torchrun_reads_one_commit(hub, tmp_path):
    hub.move_after_lookup(NAME, hub.new)
    with socket.create_server(("127.0.0.1", 0)) as free:
        place = "--master-addr=127.0.0.1", f"--master-port={free.getsockname()[1]}", "--nproc-per-node=2"
    program = f"import specdec; specdec.LLM({NAME!r}, tensor_parallel_size=2, **{OPTIONS!r}).close()"
    (script := tmp_path / "script.py").write_text(program)
    with running(sys.executable, "-m", "torch.distributed.run", *place, script, stderr=subprocess.PIPE) as ranks:
        complaints = ranks.communicate(timeout=5 * PATIENCE)[1]
        assert ranks.returncode == 0, complaints
    assert hub.commits_served(NAME) == {hub.old}


@pytest.mark.parametrize("kind", ["ref", "commit"])
def test_a_revision_pins_a_load_online_and_offline(make_llm, hub, tiny, newer, kind, monkeypatch, caplog):
    revision = "refs/pr/2" if kind == "ref" else hub.new
    for offline in (False, True):
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", offline)
        pinned = make_llm(NAME, revision=revision, **EAGER)
        assert_is(newer, pinned)
        assert pinned.encode("a") == [127 - ord("a")]
        assert_is(tiny, make_llm(NAME, **EAGER))
    assert not caplog.records
    with pytest.raises(SpecdecError, match=r"at revision 'v1'.*HF_HUB_OFFLINE"):
        make_llm(NAME, revision="v1")


def test_the_flag_and_the_config_key(hub, tmp_path):
    (path := tmp_path / "config.yaml").write_text(f"model: {NAME}\nrevision: refs/pr/2\nbackend: cpu")
    command = "generate", "--config", path, "--prompt", "a", "--max-tokens", 1, "--json"
    assert cli.run(*command).records[0]["prompt_token_ids"] == [127 - ord("a")]
    assert cli.run(*command, "--revision", "v1").records[0]["prompt_token_ids"] == [ord("a")]


def test_a_drafter_has_a_revision_of_its_own(make_llm, hub, tiny_draft):
    draft = hub.push("org/draft", tiny_draft, "small")
    make_llm(NAME, revision="v1", speculative_config={"model": "org/draft", "revision": "small"}, **EAGER)
    assert hub.commits_served("org/draft") == {draft}
    with pytest.raises(SpecdecError, match="another vocabulary"):
        make_llm(NAME, speculative_config={"model": NAME, "revision": "refs/pr/2"})


def test_an_mtp_head_from_another_revision_of_the_target(make_llm, hub, tmp_path):
    whole = deepseek.make_deepseek(tmp_path / "whole")
    models.oracle(whole).save_pretrained(tmp_path / "tuned")
    commits = {hub.push("org/moe", whole, "v1"), hub.push("org/moe", tmp_path / "tuned", "main")}
    with pytest.raises(SpecdecError, match="has no MTP head"):
        make_llm("org/moe", speculative_config={"method": "mtp", "model": "org/moe"})
    llm = make_llm("org/moe", speculative_config={"method": "mtp", "model": "org/moe", "revision": "v1"}, **EAGER)
    assert (llm.stats()["drafter"], hub.commits_served("org/moe")) == ("mtp", commits)


def test_a_folder_has_no_revisions(tiny, caplog):
    assert Checkpoint(str(tiny), "v1").commit is None
    assert "does not apply" in caplog.text


@pytest.mark.parametrize(
    ("options", "refused", "refusal", "message"),
    [
        ({}, "resolve", GATED, "org/model is restricted.*hf auth login.*HF_TOKEN"),
        ({}, "model.safetensors", GATED, "model.safetensors of.*is restricted.*hf auth login"),
        ({}, "resolve", (403, "", "Enable access to public gated repositories"), "Enable access.*hf auth login"),
        ({}, "lookup", (401, "", "Invalid credentials in Authorization header"), "Invalid credentials.*hf auth login"),
        ({}, "lookup", (429, "", "We had to rate limit your IP"), "429.*We had to rate limit your IP.$"),
        ({}, "lookup", (503, "", "Down for maintenance"), "503.*Down for maintenance.$"),
        ({"model": "org/absent"}, "", None, "Repository Not Found.*hf auth login"),
        ({"revision": "v9"}, "", None, "at revision 'v9'.*Invalid rev id: v9.$"),
        ({"speculative_config": {"model": "org/absent"}}, "", None, "org/absent is not a folder.*Not Found"),
    ],
)
def test_the_hubs_own_reason_reaches_the_user(make_llm, hub, options, refused, refusal, message):
    hub.refuse = lambda kind, file, token: (
        refusal if refused in (kind if kind == "resolve" else "lookup", file or None) else None
    )
    with pytest.raises(SpecdecError, match=message):
        make_llm(**{"model": NAME} | options)


def test_a_token_opens_a_gated_repository(hub, monkeypatch):
    hub.refuse = lambda kind, file, token: GATED if kind == "resolve" and token != "Bearer made-up" else None
    with pytest.raises(SpecdecError, match="restricted"):
        Checkpoint(NAME)
    monkeypatch.setenv("HF_TOKEN", "made-up")
    assert [path.name for path in Checkpoint(NAME).weight_files] == ["model.safetensors"]


@pytest.mark.parametrize("listed", [False, True])
def test_offline_a_cache_without_weights_says_why(make_llm, hub, monkeypatch, listed):
    """The client behaves differently once it has cached a commit's list of files."""
    Checkpoint(NAME) if listed else hf_hub_download(NAME, "config.json")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(SpecdecError, match=r"model\.safetensors.*HF_HUB_OFFLINE"):
        make_llm(NAME)


@pytest.mark.parametrize("pinned", [False, True])
def test_offline_a_cache_may_lack_files_that_nothing_reads(make_llm, hub, tiny, monkeypatch, pinned):
    (Checkpoint(NAME).weight_files[0].parent / "generation_config.json").unlink()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert_is(tiny, make_llm(NAME, revision=hub.old if pinned else None, **EAGER))


def test_a_commit_that_lacks_a_shard(make_llm, hub):
    del hub.commits[NAME, hub.new][shard := min(file for file in hub.commits[NAME, hub.new] if "-of-" in file)]
    with pytest.raises(SpecdecError, match=f"at commit {hub.new}, lacks the weight file {shard}"):
        make_llm(NAME, revision=hub.new)


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS])
def test_a_cache_that_cannot_be_written(make_llm, hub, tiny, monkeypatch, code):
    def write(*_, **__):
        raise OSError(code, "cannot write")

    assert Checkpoint(NAME).weight_files
    monkeypatch.setattr(file_download, "http_get", write)
    assert_is(tiny, make_llm(NAME, **EAGER))
    with pytest.raises(SpecdecError, match=r"cannot be written.*set HF_HUB_CACHE"):
        make_llm(NAME, revision=hub.new)


def test_a_drafters_mask_embedding_is_seen_on_the_hub(hub, tiny, tmp_path):
    folder = block.save(tmp_path / "drafter")
    torch.save(torch.zeros(32), folder / "mask_embedding.pt")
    hub.push("org/drafter", folder, "main")
    with pytest.raises(SpecdecError, match=r"has a mask_embedding\.pt"):
        LLM(tiny, speculative_config={"model": "org/drafter"})
