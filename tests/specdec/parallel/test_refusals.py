"""What is refused before any process starts or any weight is read."""

import pytest
import torch

import hal
import hal_cuda
from hal.plugins import claim_device
from specdec import LLM, SpecdecError
from specdec.config import EngineConfig
from specdec.models.checkpoint import tensors
from specdec.parallel.collectives import check_collective
from specdec.parallel.subprocesses import Subprocesses
from specdec.worker.loading import load
from tests.support import eagle, hybrids, models
from tests.support.engine import backend_with
from tests.support.npu import emulated
from tests.support.parallel import OPTIONS

THREE_KEY_HEADS = {"linear_num_value_heads": 6, "linear_num_key_heads": 3}


@pytest.fixture(autouse=True)
def _nothing_starts(monkeypatch):
    monkeypatch.setattr(Subprocesses, "open", lambda self: pytest.fail("Subprocesses were started."))
    monkeypatch.setattr(tensors, "_read", lambda *args: pytest.fail("A weight was read."))


@pytest.mark.parametrize(
    ("size", "family", "config", "message"),
    [
        (3, "llama", {}, "tensor_parallel_size 3 .* does not divide 4 attention heads"),
        (8, "llama", {}, "does not divide 4 attention heads"),
        (4, "llama", {"num_attention_heads": 12, "num_key_value_heads": 3, "hidden_size": 48}, "3 KV heads"),
        (4, "llama", {"intermediate_size": 2}, "only 2 channels"),
        (3, "jamba", hybrids.JAMBA, "does not divide 64 Mamba channels"),
        (4, "qwen3_5_text", hybrids.QWEN35 | {"linear_num_value_heads": 6}, "does not divide 6 linear attention heads"),
        (2, "qwen3_5_text", hybrids.QWEN35 | THREE_KEY_HEADS, "does not fit 3 linear attention key heads"),
    ],
)
def test_a_model_that_does_not_split(tmp_path, size, family, config, message):
    with pytest.raises(SpecdecError, match=message):
        LLM(models.make_model(tmp_path, family, **config), tensor_parallel_size=size, **OPTIONS)


def test_an_eagle_head_that_does_not_split(tmp_path, pairs):
    drafter = eagle.drafting(eagle.Head(draft_vocabulary=models.VOCABULARY).save(tmp_path))
    with pytest.raises(SpecdecError, match="does not divide 2 attention heads"):
        LLM(pairs["eagle3"][0], speculative_config=drafter, tensor_parallel_size=4, **OPTIONS)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"exact": True}, "exact needs tensor_parallel_size 1"), ({"backend": hal.Backend()}, "backend by name")],
)
def test_options_that_need_one_rank(tiny, options, message):
    with pytest.raises(SpecdecError, match=message):
        LLM(tiny, tensor_parallel_size=2, **options)


def test_the_trainers_engine_has_one_rank(tiny):
    with pytest.raises(SpecdecError, match="must be 1 here"):
        load(EngineConfig.parse("config", {"model": tiny, "tensor_parallel_size": 2}))


@pytest.mark.parametrize(("name", "message"), [(None, "names no collective"), ("acmeccl", "needs acmeccl")])
def test_a_backend_with_no_collectives(name, message):
    with pytest.raises(SpecdecError, match=message):
        check_collective(backend_with("cpu", collective=name))


def test_more_ranks_than_gpus(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    with pytest.raises(hal.HalError, match="need 2 CUDA devices, and it shows 1"):
        hal_cuda.hal_backends()[0].claim(0, 2)


def test_more_ranks_than_npus(tiny):
    with emulated(), pytest.raises(SpecdecError, match="need 2 NPUs, and it shows 1"):
        LLM(tiny, backend="ascend", tensor_parallel_size=2)


def test_torchrun_with_another_number_of_ranks(tiny, monkeypatch):
    given = {"TORCHELASTIC_RUN_ID": "x", "RANK": 0, "WORLD_SIZE": 4, "LOCAL_RANK": 0, "LOCAL_WORLD_SIZE": 4}
    for name, value in given.items():
        monkeypatch.setenv(name, str(value))
    with pytest.raises(SpecdecError, match="is 2, but torchrun started 4"):
        LLM(tiny, tensor_parallel_size=2, **OPTIONS)


def test_cpu_ranks_divide_the_threads_and_give_them_back():
    before = torch.get_num_threads()
    torch.set_num_threads(6)
    try:
        with claim_device("cpu", 0, 2):
            assert torch.get_num_threads() == 3
        assert torch.get_num_threads() == 6
    finally:
        torch.set_num_threads(before)
