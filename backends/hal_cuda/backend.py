"""The CUDA device: its limits, memory, fences and graphs."""

import ctypes
from collections.abc import Callable
from dataclasses import replace

import torch
import triton

import hal
from hal_cuda.graphs import Pool
from hal_cuda.kernels.card import Card
from hal_cuda.kernels.disk import check_cached_kernels
from hal_cuda.ops import CudaOps, has_prompt_kernels

_LARGE_CARD_BYTES = 40 * 10**9
_SAMPLER_BYTES = 8  # a float32 score, and the same with noise
_REFERENCE_GRAPH_TOKENS = 128  # in a graph, the reference pads every chunk to the whole pass


class CudaBackend(hal.Backend):
    """The GPU that is current when the backend is made."""

    def __init__(self) -> None:
        check_cached_kernels()
        self.device = torch.device("cuda", torch.cuda.current_device())
        large = torch.cuda.get_device_properties(self.device).total_memory >= _LARGE_CARD_BYTES
        self.capabilities = hal.Capabilities(
            overlap=True,
            collective="nccl",
            max_num_seqs=256 if large else 64,
            max_num_batched_tokens=8192 if large else 2048,
        )
        self._card = Card.of(self.device)
        self.ops = self._kernels = CudaOps(self._card)
        self._pool: Pool | None = None

    def settle(self, workload: hal.Workload) -> hal.Workload:
        if "fp8_cache" in workload.features and not self._card.fp8:
            raise hal.HalError("An fp8 cache needs a GPU of compute capability 8.9 (Ada) or later.")
        if not has_prompt_kernels(workload):
            workload = replace(workload, prompt_graph_tokens=_REFERENCE_GRAPH_TOKENS)
        if workload.dtype == torch.float64:  # which runs on the reference
            return workload
        workspace = self._kernels.workspace_bytes(workload)
        return replace(workload, workspace_bytes=workspace, sampler_bytes=_SAMPLER_BYTES, wide_activations=False)

    def memory(self) -> hal.Memory:
        torch.cuda.empty_cache()  # so that torch's spare blocks count as free, and the graphs' pool does not
        return hal.Memory(*torch.cuda.mem_get_info(self.device))

    def describe(self) -> dict[str, str]:
        card, driver = torch.cuda.get_device_properties(self.device), ctypes.c_int()
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(driver))  # torch does not tell
        return {
            "device": str(self.device),
            "chip": card.name,
            "compute_capability": f"{card.major}.{card.minor}",
            "memory": f"{card.total_memory / 2**30:.1f} GiB",
            "driver": f"CUDA {driver.value // 1000}.{driver.value % 1000 // 10}",
            "runtime": f"CUDA {torch.version.cuda}",
            "triton": triton.__version__,
        }

    def pin(self, host: torch.Tensor) -> torch.Tensor:
        return host.pin_memory()

    def fence(self) -> Callable[[], None]:
        return torch.cuda.current_stream(self.device).record_event().synchronize

    def record(self, params: hal.GraphParams) -> hal.Recording:
        self._pool = self._pool or Pool(self.device)
        return self._pool.record()

    def close(self) -> None:
        self._pool = None
        torch.cuda.empty_cache()
