"""The reference ops of recurrent layers, a token at a time. Tokens that are not kept get a step of zero."""

from functools import reduce

import torch
from torch import Tensor
from torch.nn import functional

from hal.ops.arithmetic import normalise, wide
from hal.ops.types import Conv, DeltaRule, Mamba2, Norm, StateSpace


def conv(x: Tensor, layer: Conv, state: Tensor, slots: Tensor, kept: Tensor | None) -> Tensor:
    past, width = state.shape[1], len(x) // len(slots)
    inputs = torch.cat([state[slots], x.unflatten(0, (-1, width))], 1)
    y = reduce(torch.add, (wide(inputs[:, at : at + width]) * tap for at, tap in enumerate(layer.weight)))
    if kept is not None:
        firsts = torch.arange(0, len(slots) * (past + width), past + width, device=x.device) + kept
        state[slots] = inputs.flatten(0, 1)[firsts[:, None] + torch.arange(past, device=x.device)]
    return functional.silu(y if layer.bias is None else y + layer.bias).flatten(0, 1).to(x.dtype)


def selective_scan(
    x: Tensor, gate: Tensor, selection: Tensor, layer: StateSpace, state: Tensor, slots: Tensor, kept: Tensor | None
) -> Tensor:
    parts = selection.split([len(norm.weight) for norm in layer.norms], 1)
    low_rank, writes, reads = (wide(normalise(part, norm)) for part, norm in zip(parts, layer.norms, strict=True))
    steps = _only_kept(_softplus(functional.linear(low_rank, wide(layer.step_weight), layer.step_bias)), kept)
    memory, outputs = state[slots], []
    for step, drive, write, read in _by_token(len(slots), steps, steps * x, writes, reads):
        memory = memory * (step[..., None] * layer.rates).exp() + drive[..., None] * write[:, None]
        outputs.append((memory * read[:, None]).sum(-1))
    if kept is not None:
        state[slots] = memory
    y = torch.stack(outputs, 1).flatten(0, 1) + x * layer.skip
    return (y * functional.silu(wide(gate))).to(x.dtype)


def mamba2_scan(
    xbc: Tensor, gate: Tensor, steps: Tensor, layer: Mamba2, state: Tensor, slots: Tensor, kept: Tensor | None
) -> Tensor:
    _, heads, head_size, size = state.shape
    groups = (xbc.shape[1] - heads * head_size) // (2 * size)
    x, writes, reads = wide(xbc).split([heads * head_size, groups * size, groups * size], 1)
    x = x.unflatten(1, (heads, head_size))
    writes, reads = (_each_head(part.unflatten(1, (groups, 1, size)), heads) for part in (writes, reads))
    steps = _only_kept(_softplus(wide(steps) + layer.step_bias).clamp(*layer.step_limits), kept)
    memory, outputs = state[slots], []
    tokens = _by_token(len(slots), (steps * layer.rates).exp(), steps[..., None] * x, writes, reads)
    for decay, drive, write, read in tokens:
        memory = memory * decay[..., None, None] + drive[..., None] * write[:, :, None]
        outputs.append((memory * read[:, :, None]).sum(-1))
    if kept is not None:
        state[slots] = memory
    y = (torch.stack(outputs, 1).flatten(0, 1) + x * layer.skip[:, None]).flatten(1) * functional.silu(wide(gate))
    norm = Norm(layer.norm.weight.view(groups, -1), layer.norm.eps)
    return normalise(y.unflatten(1, (groups, -1)), norm).flatten(1).to(xbc.dtype)


def gated_delta(
    qkv: Tensor, gates: Tensor, layer: DeltaRule, state: Tensor, slots: Tensor, kept: Tensor | None
) -> Tensor:
    _, heads, key_size, value_size = state.shape
    key_channels = (qkv.shape[1] - heads * value_size) // 2
    queries, keys, values = wide(qkv).split([key_channels, key_channels, heads * value_size], 1)
    queries, keys = _unit_heads(queries, heads, key_size) * key_size**-0.5, _unit_heads(keys, heads, key_size)
    gate, strengths, steps = wide(gates).split([heads * value_size, heads, heads], 1)
    strengths = _only_kept(strengths.sigmoid(), kept)
    decays = (_only_kept(_softplus(steps + layer.step_bias), kept) * layer.rates).exp()
    memory, outputs = wide(state[slots]), []
    tokens = _by_token(len(slots), queries, keys, values.unflatten(1, (heads, -1)), strengths, decays)
    for query, key, value, strength, decay in tokens:
        memory = memory * decay[..., None, None]
        correction = (value - (memory * key[..., None]).sum(-2)) * strength[..., None]
        memory = memory + key[..., None] * correction[..., None, :]
        outputs.append((memory * query[..., None]).sum(-2))
    if kept is not None:
        state[slots] = memory.to(state.dtype)
    y = normalise(torch.stack(outputs, 1), layer.norm).view(gate.shape)
    return (y * functional.silu(gate)).to(qkv.dtype)


def _by_token(requests: int, *tensors: Tensor) -> "zip[tuple[Tensor, ...]]":
    """Every request's first rows of `tensors`, then their second, and so on."""
    return zip(*(x.unflatten(0, (requests, -1)).unbind(1) for x in tensors), strict=True)


def _only_kept(x: Tensor, kept: Tensor | None) -> Tensor:
    if kept is None:
        return x
    live = torch.arange(len(x) // len(kept), device=x.device) < kept[:, None]
    return torch.where(live.view(-1, 1), x, 0)


def _softplus(x: Tensor) -> Tensor:
    return functional.softplus(x, threshold=40)  # The default threshold shows in float64.


def _unit_heads(x: Tensor, heads: int, size: int) -> Tensor:
    """(tokens, key heads * size) -> (tokens, heads, size), each of length one."""
    x = x.unflatten(1, (-1, 1, size))
    return _each_head(x * torch.rsqrt(x.square().sum(-1, keepdim=True) + DeltaRule.EPS), heads)


def _each_head(x: Tensor, heads: int) -> Tensor:
    """(tokens, groups, 1, size) -> (tokens, heads, size), where a run of heads shares a group's."""
    return x.expand(-1, -1, heads // x.shape[1], -1).flatten(1, 2)
