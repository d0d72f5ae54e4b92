"""Cases for the members of `Backend` other than ops and graphs."""

import torch

from hal.conformance.case import Case
from hal.conformance.rig import TOLERANCE, Rig, require
from hal.ops.reference import check_kernels


def capabilities(rig: Rig) -> None:
    declared = rig.backend.capabilities
    require(declared.dtypes and TOLERANCE.keys() >= set(declared.dtypes), f"The dtypes are {declared.dtypes}.")
    require(declared.max_num_seqs > 0 and declared.max_num_batched_tokens > 0, "A default limit is not positive.")
    check_kernels(declared.uncapturable)


def settle(rig: Rig) -> None:
    """Refusals count as unsupported elsewhere, so a backend that refuses everything has to fail here."""
    rig.ordinary_shape()


def memory(rig: Rig) -> None:
    figures = rig.backend.memory()
    require(figures is None or 0 <= figures.free <= figures.total > 0, f"The memory figures are {figures}.")


def transfers(rig: Rig) -> None:
    """A round trip through pinned memory without blocking is complete once the fence has been waited on."""
    backend, values = rig.backend, torch.arange(2**16)
    there, back = backend.pin(values.clone()), backend.pin(torch.zeros_like(values))
    require(there.is_cpu, f"Pinned memory is on {there.device}, not the host.")
    back.copy_(there.to(backend.device, non_blocking=True) + 1, non_blocking=True)
    backend.fence()()
    require(torch.equal(back, values + 1), "A copy to the host was not complete after the fence.")


CASES = [Case(f"backend/{check.__name__}", check) for check in (capabilities, settle, memory, transfers)]
