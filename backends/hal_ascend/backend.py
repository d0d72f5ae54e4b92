"""One NPU, as a `hal.Backend`."""

from collections.abc import Callable

import torch
from torch_npu import npu

import hal
from hal.ops.sampling import noise_bits
from hal_ascend import limits
from hal_ascend.graphs import AclRecording, Recorder
from hal_ascend.ops import AscendOps


class AscendBackend(hal.Backend):
    # No `overlap`: attention needs each step's exact lengths on the host, so the host waits once a step.
    capabilities = hal.Capabilities(
        dtypes=limits.DTYPES,
        uncapturable=frozenset({"latent_attention"}),
        oversubscribed_blocks=False,
        collective="hccl",
        max_num_seqs=64,
        max_num_batched_tokens=2048,
    )

    def __init__(self, max_graphs: int) -> None:
        if type(max_graphs) is not int or not 1 <= max_graphs <= limits.MAX_GRAPHS:
            raise hal.HalError(f"max_graphs must be an integer from 1 to {limits.MAX_GRAPHS}, not {max_graphs!r}.")
        self._max_graphs = max_graphs
        self.device = torch.device("npu", npu.current_device())
        if (chip := npu.get_device_name()).startswith("Ascend310"):
            raise hal.HalError(f"{chip} lacks the kernels of the A2 and A3 chips. Use another backend.")
        _check_noise(self.device)
        self._recorder = Recorder()
        self.ops = AscendOps(self.device, self._recorder)

    def memory(self) -> hal.Memory:
        npu.empty_cache()
        return hal.Memory(*npu.mem_get_info())

    def pin(self, host: torch.Tensor) -> torch.Tensor:
        return host.pin_memory()

    def fence(self) -> Callable[[], None]:
        event = npu.Event()
        event.record()
        return event.synchronize

    def settle(self, workload: hal.Workload) -> hal.Workload:
        return limits.settle(workload, self._max_graphs)

    def record(self, params: hal.GraphParams) -> hal.Recording:
        return AclRecording(self._recorder, params)

    def close(self) -> None:
        npu.empty_cache()


def _check_noise(device: torch.device) -> None:
    """The sampler's hash needs exact 64-bit integer arithmetic, which the vendor does not promise."""
    edges = torch.tensor([0, 1, 2**16 - 1, 2**24 + 1, 2**31 - 1, 2**31, 0x9E3779B9, 2**32 - 1])
    inputs = torch.cartesian_prod(edges, edges, edges, edges).T.contiguous()
    wrong = int((noise_bits(*inputs.to(device)).cpu() != noise_bits(*inputs)).sum())
    if wrong:
        raise hal.HalError(
            f"This device gets {wrong} of {inputs.shape[1]} known values of the sampler's noise wrong: its int64 "
            "arithmetic is not exact, so sampling would be biased. Update CANN and torch-npu, or use another backend."
        )
