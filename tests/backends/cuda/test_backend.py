"""The probe anywhere, and on a GPU what the conformance cases leave open about graphs and memory."""

import gc
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import hal
import hal_cuda

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")


@pytest.mark.parametrize(
    ("build", "visible", "triton", "capability", "reason"),
    [
        (None, False, True, (9, 0), "built without CUDA"),
        ("13.0", False, True, (9, 0), "no CUDA device"),
        ("13.0", True, None, (9, 0), r"specdec-hal\[cuda\]"),
        ("13.0", True, True, (7, 5), "T4 has compute capability 7.5"),
    ],
)
def test_an_unusable_device_says_why(monkeypatch, build, visible, triton, capability, reason):
    monkeypatch.setattr(torch.version, "cuda", build)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: visible)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: capability)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "T4")
    monkeypatch.setattr(hal_cuda, "find_spec", lambda _: triton)
    with pytest.raises(hal.HalError, match=reason):
        hal.load_backend("cuda")


@pytest.fixture
def backend():
    backend = hal.load_backend("cuda")
    yield backend
    backend.close()


@needs_gpu
def test_it_describes_its_chip_and_driver(backend):
    facts = backend.describe()
    assert facts["chip"] == hal.Backend.describe(backend)["chip"] == torch.cuda.get_device_name()
    assert int(facts["driver"].removeprefix("CUDA ").partition(".")[0]) >= 11


@needs_gpu
@pytest.mark.parametrize("swallowed", [False, True])
def test_a_failed_capture_leaves_everything_usable(backend, swallowed):
    x = torch.ones(4, device=backend.device)

    def reads():
        try:
            (x + 1).sum().item()
        except RuntimeError:
            if not swallowed:
                raise

    torch.manual_seed(0)
    expected = torch.rand(4, device=backend.device)
    torch.manual_seed(0)
    for _ in range(2):
        with pytest.raises(hal.CaptureError):
            backend.capture(reads)
    assert gc.isenabled()
    assert torch.cuda.current_stream() == torch.cuda.default_stream()
    assert torch.equal(torch.rand(4, device=backend.device), expected)
    graph = backend.capture(lambda: x * 2)
    backend.pin(torch.zeros(3))
    x.fill_(3)
    assert graph.replay().tolist() == [6] * 4


@needs_gpu
def test_capture_works_across_inference_mode_and_threads(backend):
    x = torch.ones(16, 16, device=backend.device)
    with torch.inference_mode():
        first = backend.capture(lambda: x + 1)
    with ThreadPoolExecutor(1) as thread:
        second = thread.submit(backend.capture, lambda: backend.ops.swiglu(x @ x)).result()
    assert first.replay().unique().tolist() == [2]
    assert second.replay().unique().tolist() == pytest.approx([256])


@needs_gpu
def test_graphs_share_a_pool_that_closing_gives_back(backend):
    size = 2**28

    def capture():
        return backend.capture(lambda: torch.ones(size, dtype=torch.uint8, device=backend.device)[:1].clone())

    torch.cuda.empty_cache()
    before = torch.cuda.memory_reserved()
    graphs = [capture() for _ in range(4)]
    torch.cuda.empty_cache()
    assert size <= torch.cuda.memory_reserved() - before < 2 * size
    for graph in graphs:
        graph.close()
    backend.close()
    assert torch.cuda.memory_reserved() - before < size


@pytest.mark.parametrize(
    ("changes", "served"),
    [
        ({"attention_shapes": ((8, 2, 256),), "state_size": 128, "latent_calls": (((8, 512, 64), 1),)}, True),
        ({"dtype": torch.float64}, False),
        ({"attention_shapes": ((8, 2, 1024),)}, False),
        ({"state_size": 256}, False),
        ({"state_size": 256, "features": frozenset({"mamba2"})}, True),
        ({"latent_calls": (((8, 1024, 64), 1),)}, False),
    ],
)
def test_which_workloads_have_prompt_kernels(create, changes, served):
    from hal_cuda.ops import has_prompt_kernels

    sizes = {"block_size": 16, "draft_tokens": 0, "max_model_len": 64, "max_num_seqs": 1, "graph_sizes": 0}
    calls = {"attention_shapes": (), "graphs_per_size": 0, "attention_calls_per_size": 0}
    assert has_prompt_kernels(hal.Workload(**{"dtype": torch.bfloat16} | sizes | calls | changes)) is served
