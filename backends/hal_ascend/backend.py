"""One NPU, as a `hal.Backend`."""

import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
import torch_npu
from torch_npu import npu

import hal
from hal_ascend import limits
from hal_ascend.graphs import AclRecording, Recorder
from hal_ascend.ops import AscendOps

# The inference chips, and the first generation. Its 910B is not A2, whose names are 910B1 to 910B4.
_OLDER_CHIPS = re.compile(r"Ascend(310|910(A|B|ProA|ProB|PremiumA)\b)")
_STATE_DTYPES = ("bfloat16", "float32")


class AscendBackend(hal.Backend):
    ops: AscendOps
    # No `overlap`: attention needs exact lengths on the host, which after drafts means waiting for the step.
    capabilities = hal.Capabilities(
        dtypes=limits.DTYPES,
        overlap_undrafted=True,
        oversubscribed_blocks=False,
        collective="hccl",
        max_num_seqs=64,
        max_num_batched_tokens=2048,
    )

    def __init__(self, max_graphs: int, state_dtype: str) -> None:
        if type(max_graphs) is not int or not 1 <= max_graphs <= limits.MAX_GRAPHS:
            raise hal.HalError(f"max_graphs must be an integer from 1 to {limits.MAX_GRAPHS}, not {max_graphs!r}.")
        if state_dtype not in _STATE_DTYPES:
            raise hal.HalError(f"state_dtype must be {' or '.join(_STATE_DTYPES)}, not {state_dtype!r}.")
        self._max_graphs = max_graphs
        self.device = torch.device("npu", npu.current_device())
        if _OLDER_CHIPS.match(chip := npu.get_device_name()):
            raise hal.HalError(f"{chip} lacks the kernels of the A2 and A3 chips. Use another backend.")
        self._recorder = Recorder()
        self.ops = AscendOps(self.device, self._recorder, narrow_state=state_dtype == "bfloat16")

    def describe(self) -> dict[str, str]:
        return {
            "chip": npu.get_device_name(),
            "torch_npu": torch_npu.__version__,
            **{name: npu.utils.get_cann_version(name.upper()) for name in ("CANN", "driver")},
        }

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
        dtype, cuts = limits.settled_dtype(workload.dtype), 0
        workspaces = [self.ops.check_attention(shape, dtype) for shape in workload.attention_shapes]
        for shape, calls in workload.latent_calls:
            workspace_bytes = self.ops.check_latent_attention(shape, dtype)
            workspaces.append(workspace_bytes or 0)
            cuts += calls if workspace_bytes is None else 0
        workload = limits.settle(workload, self._max_graphs, cuts)
        workspaces += [self.ops.check_softmax(shape, workload) for shape in workload.attention_shapes]
        return replace(workload, workspace_bytes=max(workspaces, default=0))

    def record(self, params: hal.GraphParams) -> hal.Recording:
        return AclRecording(self._recorder, params)

    def abort_collectives(self, group: Any) -> None:
        group.abort_hccl_comm("a rank was lost or closed")  # On this group, `abort` is torch's, which does nothing.

    def close(self) -> None:
        npu.empty_cache()
