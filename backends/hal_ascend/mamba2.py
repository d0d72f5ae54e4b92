"""Mamba-2's scan as float32 matrix products. torch_npu has no kernel for it."""

import torch
from torch import Tensor
from torch.nn import functional

import hal
from hal.ops.arithmetic import normalise

_AT_ONCE = 64  # tokens


def scan(
    xbc: Tensor, gate: Tensor, steps: Tensor, layer: hal.Mamba2, state: Tensor, slots: Tensor, kept: Tensor | None
) -> Tensor:
    """`mamba2_scan`. It reads and writes the state once for a run of tokens, not for each."""
    requests, (_, heads, head_size, size) = len(slots), state.shape
    width, groups = len(xbc) // requests, (xbc.shape[1] - heads * head_size) // (2 * size)
    x, writes, reads = xbc.float().split([heads * head_size, groups * size, groups * size], 1)
    steps = functional.softplus(steps + layer.step_bias).clamp(*layer.step_limits)
    if kept is not None:
        steps = torch.where((torch.arange(width, device=kept.device) < kept[:, None]).view(-1, 1), steps, 0)
    x, steps = x.unflatten(1, (heads, head_size)), steps[..., None]

    # Each becomes (requests, groups, heads of a group or 1, tokens, channels).
    parts = (
        part.reshape(requests, width, groups, count, -1).permute(0, 2, 3, 1, 4).split(_AT_ONCE, 3)
        for part, count in (
            (steps * x, heads // groups),
            (steps * layer.rates[:, None], heads // groups),
            (writes, 1),
            (reads, 1),
        )
    )
    runs = list(zip(*parts, strict=True))
    memory, outputs = state.index_select(0, slots).view(requests, groups, -1, head_size, size), []
    for at, run in enumerate(runs):
        output, memory = _run(memory, *run, advance=kept is not None or at + 1 < len(runs))
        outputs.append(output.permute(0, 3, 1, 2, 4))
    if kept is not None:
        state[slots] = memory.flatten(1, 2)

    y = torch.addcmul(torch.cat(outputs, 1).reshape(x.shape), x, layer.skip[:, None]).flatten(1)
    norm = hal.Norm(layer.norm.weight.view(groups, -1), layer.norm.eps)
    return normalise((y * functional.silu(gate.float())).unflatten(1, (groups, -1)), norm).flatten(1).to(xbc.dtype)


def _run(
    memory: Tensor, drives: Tensor, log_decays: Tensor, writes: Tensor, reads: Tensor, *, advance: bool
) -> tuple[Tensor, Tensor]:
    """The outputs of a run of tokens, and `memory`, which is the state after them if `advance`.

    A group's heads share `writes` and `reads`, so they are stacked into one matrix for the products with those.
    """
    since_start = log_decays.cumsum(3)
    from_start, between = since_start.exp(), (since_start - since_start.mT).clamp(max=0).exp().tril()
    held = (memory.flatten(2, 3) @ reads[:, :, 0].mT).unflatten(2, memory.shape[2:4]).mT
    output = torch.addcmul((between * (reads @ writes.mT)) @ drives, from_start, held)
    if advance:
        written = (drives.mT * between[..., -1:, :]).flatten(2, 3) @ writes[:, :, 0]
        memory = torch.addcmul(written.view(memory.shape), memory, from_start[..., -1:, :])
    return output, memory
