"""The emulator is as strict as the tests that rest on it assume."""

import sys
from contextlib import contextmanager

import pytest
import torch

from tests.support.npu import DeviceError, Hang, emulated


@contextmanager
def capturing(pool=None):
    graph = torch.npu.NPUGraph()
    with torch.npu.stream(torch.npu.Stream()):
        graph.capture_begin(pool)
        try:
            yield graph
        finally:
            graph.capture_end()


def attention_arguments(**changes):
    cache = torch.ones(3, 128, 64, dtype=torch.float16, device="npu")
    return {
        "query": torch.ones(4, 2, 64, dtype=torch.float16, device="npu"),
        "key": cache,
        "value": cache,
        "atten_mask": torch.ones(2048, 2048, dtype=torch.int8).triu(1).to("npu"),
        "block_table": torch.tensor([[1, 0], [2, 0]], dtype=torch.int32, device="npu"),
        "actual_seq_lengths": [2, 4],
        "actual_seq_lengths_kv": [5, 9],
        "num_heads": 2,
        "num_key_value_heads": 1,
        "input_layout": "TND",
        "sparse_mode": 3,
        "block_size": 128,
    } | changes


def test_the_process_is_restored_even_after_an_error():
    with pytest.raises(ZeroDivisionError), emulated():
        import hal_ascend.backend

        raise ZeroDivisionError(hal_ascend.backend)
    assert not {"torch_npu", "torch_npu.npu", "hal_ascend.backend"} & sys.modules.keys()
    assert not hasattr(torch, "npu")
    with pytest.raises(RuntimeError, match="npu"):
        torch.device("npu")


def test_a_name_that_is_not_modelled_is_missing(npu):
    import torch_npu

    assert not hasattr(torch_npu, "npu_top_k_top_p")
    assert not hasattr(torch.npu, "graph")


def test_pinned_copies_land_late_in_both_directions(npu):
    there, back = torch.tensor([1]).pin_memory(), torch.tensor([0]).pin_memory()
    back.copy_(there.to("npu", non_blocking=True), non_blocking=True)
    there.fill_(2)
    assert (back.item(), npu.waits) == (0, [])
    torch.npu.synchronize()
    assert back.item() == 2


def test_empty_memory_is_poisoned(npu):
    for dtype in (torch.float16, torch.bfloat16, torch.float32):
        assert torch.empty(3, dtype=dtype, device="npu").isnan().all()


def test_a_capture_runs_nothing_and_freezes_python_values(npu):
    x, step = torch.zeros(1, device="npu"), torch.tensor(2.0)
    with capturing() as graph:
        x += step
    step.fill_(100)
    assert x.item() == 0
    graph.replay()
    graph.replay()
    assert x.item() == 4


HOST_WAITS = {
    "item": lambda x: x.sum().item(),
    "bool": lambda x: bool(x[0]),
    "tolist": lambda x: x.tolist(),
    "cpu": lambda x: x.cpu(),
    "nonzero": lambda x: x.nonzero(),
    "mask read": lambda x: x[x > 0],
    "mask write": lambda x: x.__setitem__(x > 0, 0),
    "index_fill_": lambda x: x.index_fill_(0, x * 0, 1),
    "list index": lambda x: x[[0, 1]],
    "scalar by index": lambda x: x.__setitem__(x * 0, 1),
    "tensor from data": lambda x: torch.tensor([1], device=x.device),
    "unpinned copy": lambda x: x.copy_(torch.tensor([1, 0]), non_blocking=True),
    "synchronize": lambda x: torch.npu.current_stream().synchronize(),
}


@pytest.mark.parametrize("inference", [False, True])
@pytest.mark.parametrize("name", HOST_WAITS)
def test_a_host_wait_is_counted_and_is_refused_in_a_capture(npu, name, inference):
    with torch.inference_mode(inference):
        x = torch.arange(2, device="npu")
        HOST_WAITS[name](x)
        assert npu.waits
        with pytest.raises(DeviceError, match="invalidated"), capturing(), pytest.raises(DeviceError, match="107027"):
            HOST_WAITS[name](x)


def test_host_tensors_and_float64_are_refused(npu):
    x = torch.ones(2, device="npu")
    with pytest.raises(DeviceError, match="same device"):
        x + torch.ones(2)
    with pytest.raises(DeviceError, match="float64"):
        x.double()


@pytest.mark.parametrize(
    ("function", "slow"),
    [
        (lambda x: x >> 1, True),
        (lambda x: x.cumsum(0), True),
        (lambda x: x.float().cumprod(0), True),
        (lambda x: x.sort(), True),
        (lambda x: x.long().masked_fill(x > 0, 0), True),
        (lambda x: x.long().scatter(0, x.long(), 0), True),
        (lambda x: x.expand(3, 3)[x[:, None], x], True),
        (lambda x: x.long().index_put_((x.repeat(40),), x.long().repeat(40)), True),
        (lambda x: x.clone().index_put_((x.repeat(40),), x.repeat(40)), False),
        (lambda x: x.new_zeros(1_228_801).scatter_add_(0, x.long(), x), True),
        (lambda x: x.new_zeros(1_228_800).scatter_add_(0, x.long(), x), False),
        (lambda x: x.new_zeros(1_228_801).index_add_(0, x, x), False),
        (lambda x: x.new_zeros(8, 100_000).gather(1, x.new_zeros(8, 256).long()), True),
        (lambda x: x.new_zeros(800, 1000).gather(1, x.new_zeros(800, 16).long()), False),
        (lambda x: x.topk(2), True),
        (lambda x: x.expand(3, 3)[x, x], False),
        (lambda x: (x // 2 ^ x).cumsum(0, dtype=torch.int32), False),
        (lambda x: x.float().sort(), False),
    ],
)
def test_ai_cpu_ops_are_counted(npu, function, slow):
    function(torch.arange(3, dtype=torch.int32, device="npu"))
    torch.npu.synchronize()
    assert bool(npu.ai_cpu_ops) is slow


def test_a_graph_needs_its_inputs_to_stay_alive(npu):
    x = torch.ones(2, device="npu")
    with capturing() as graph:
        x + 1
    del x
    with pytest.raises(DeviceError, match="freed"):
        graph.replay()


def test_a_replay_spoils_a_later_graphs_result_in_the_same_pool(npu):
    x, pool = torch.ones(2, device="npu"), torch.npu.graph_pool_handle()
    with capturing(pool) as first:
        kept = (x + 1) * 2
    with capturing(pool) as second:
        overwritten = x + 5
    second.replay()
    assert overwritten.tolist() == [6, 6]
    first.replay()
    assert kept.tolist() == [4, 4]
    assert overwritten.isnan().all()


def test_a_pool_keeps_its_peak_and_a_weak_reference_keeps_nothing(npu):
    import torch_npu

    x = torch.ones(2**18, device="npu")
    before = torch.npu.mem_get_info()[0]
    with capturing() as graph:
        addresses = [torch_npu._C._weak_ref_tensor(x + 1) for _ in range(5)]
    assert len({each.data_ptr() for each in addresses}) == 1
    assert before - torch.npu.mem_get_info()[0] == 2**20
    graph.reset()
    assert torch.npu.mem_get_info()[0] == before


def test_leaving_with_the_device_waiting_is_a_hang():
    with pytest.raises(Hang), emulated():
        torch.npu.ExternalEvent().wait()


def test_an_update_may_come_before_its_replay_but_must_repeat_the_tensors(npu):
    import torch_npu

    arguments, issue = attention_arguments(), torch_npu.npu_fused_infer_attention_score.out
    arguments["workspace"] = torch_npu._npu_fused_infer_attention_score_get_max_workspace(**arguments)
    arguments["out"] = output, _ = [torch.empty_like(arguments["query"]), torch.empty(1, device="npu")]
    event, updater = torch.npu.ExternalEvent(), torch.npu.Stream()
    with capturing() as graph:
        event.wait()
        event.reset()
        torch.npu.graph_task_group_begin(torch.npu.current_stream())
        issue(**arguments)
        handle = torch.npu.graph_task_group_end(torch.npu.current_stream())

    def update(**changes):
        with torch.npu.stream(updater):
            torch.npu.graph_task_update_begin(updater, handle)
            issue(**arguments | changes)
            torch.npu.graph_task_update_end(updater)
            event.record()

    update(actual_seq_lengths_kv=[3, 0])
    graph.replay()
    assert output.isnan().flatten(1).all(1).tolist() == [False, False, True, True]
    with pytest.raises(DeviceError, match="recorded tensors"):
        update(query=arguments["query"].clone())


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        (lambda: {"actual_seq_lengths": [2, 3]}, "add up to 4"),
        (lambda: {"actual_seq_lengths": [0, 2, 4]}, "for each request"),
        (lambda: {"actual_seq_lengths_kv": [5, 257]}, "range"),
        (lambda: {"actual_seq_lengths_kv": [200, 200]}, "more blocks"),
        (lambda: {"actual_seq_lengths_kv": torch.tensor([5, 9])}, "host tensor"),
        (lambda: {"block_size": 64}, "block size"),
        (lambda: {"query": torch.ones(4, 2, 64, device="npu")}, "one dtype"),
        (lambda: {"query": torch.ones(2, 4, 64, device="npu").half().transpose(0, 1)}, "contiguous"),
        (lambda: {"block_table": torch.full((2, 2), 3, dtype=torch.int32, device="npu")}, "outside the cache"),
        (lambda: {"atten_mask": torch.ones(2048, 2048, dtype=torch.int8).triu().to("npu")}, "strictly above"),
    ],
)
def test_attention_refuses_what_the_kernel_does(npu, changes, words):
    import torch_npu

    with pytest.raises(DeviceError, match=words):
        torch_npu.npu_fused_infer_attention_score(**attention_arguments(**changes()))[0].cpu()


@pytest.mark.parametrize(
    ("slots", "mode", "words"),
    [([1, 1], "Norm", "duplicate"), ([1, 128], "Norm", "range"), ([1, 2], "PA_NZ", "layout")],
)
def test_the_cache_write_refuses_what_the_kernel_does(npu, slots, mode, words):
    import torch_npu

    rows, cache = torch.ones(2, 1, 64, device="npu"), torch.zeros(1, 128, 1, 64, device="npu")
    with pytest.raises(DeviceError, match=words):
        torch_npu.npu_scatter_pa_kv_cache(rows, rows, cache, cache, torch.tensor(slots).to("npu"), cache_mode=mode)
        torch.npu.synchronize()
