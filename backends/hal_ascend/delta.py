"""The gated delta rule in three forms: torch_npu's two kernels, and matrix products for a float32 state.

The kernels take bfloat16 alone, and a state with its values first.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch_npu
from torch import Tensor
from torch.nn import functional

import hal

_SOLVED_AT_ONCE = 16  # tokens


class _Inputs(NamedTuple):
    """Contiguous, and each with the same leading dimensions."""

    queries: Tensor  # (..., key heads, key size), of length one
    keys: Tensor
    values: Tensor  # (..., heads, value size)
    strengths: Tensor  # (..., heads); 0 for a token that is not kept
    log_decays: Tensor  # the same, in float32


def new_state(shape: tuple[int, ...], device: torch.device) -> Tensor:
    """A table that `stepped` updates in place."""
    slots, heads, key_size, value_size = shape
    return torch.zeros(slots, heads, value_size, key_size, dtype=torch.bfloat16, device=device).mT


def solved(
    qkv: Tensor, gates: Tensor, layer: hal.DeltaRule, state: Tensor, slots: Tensor, kept: Tensor | None
) -> Tensor:
    """`gated_delta` on a float32 table. It reads and writes the state once for several tokens, not for each."""
    requests, heads = len(slots), state.shape[1]
    inputs = _inputs(qkv, gates, layer, state, kept, lambda x: x.unflatten(0, (requests, -1)))
    # Each becomes (requests, heads, tokens, channels).
    queries, keys = (x.transpose(1, 2).float().repeat_interleave(heads // x.shape[2], 1) for x in inputs[:2])
    parts = queries, keys, inputs.values.transpose(1, 2), *(x.mT[..., None] for x in inputs[3:])
    runs = list(zip(*(x.split(_SOLVED_AT_ONCE, 2) for x in parts), strict=True))
    memory, outputs = state.index_select(0, slots), []
    for at, run in enumerate(runs):
        output, memory = _solve(memory, *run, advance=kept is not None or at + 1 < len(runs))
        outputs.append(output.transpose(1, 2).to(qkv.dtype))
    if kept is not None:
        state[slots] = memory
    return _gated(torch.cat(outputs, 1).flatten(0, 1).contiguous(), gates, layer)


def _solve(
    memory: Tensor,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    strengths: Tensor,
    log_decays: Tensor,
    *,
    advance: bool,
) -> tuple[Tensor, Tensor]:
    """The outputs of a run of tokens, and `memory`, which is the state after them if `advance`.

    A token writes its value less what the state holds for its key, and that depends on what earlier tokens wrote.
    So the writes are the solution of a triangular system.
    """
    since_start = log_decays.cumsum(2)
    from_start, between = since_start.exp(), (since_start - since_start.mT).clamp(max=0).exp().tril()
    both = torch.cat([queries * keys.shape[3] ** -0.5, keys], 2)
    read, held = (both @ memory).chunk(2, 2)
    query_overlaps, key_overlaps = (both @ keys.mT).chunk(2, 2)
    writes, earlier = strengths * (values - from_start * held), (strengths * between * key_overlaps).tril(-1)
    for at in range(keys.shape[2] - 1):
        writes = torch.addcmul(writes, earlier[..., at, None], writes[:, :, at, None], value=-1)
    output = from_start * read + (between * query_overlaps) @ writes
    if advance:
        decayed, faded = memory * from_start[:, :, -1:], keys.mT * between[:, :, -1:]
        memory = torch.baddbmm(*(x.flatten(0, 1) for x in (decayed, faded, writes))).view(memory.shape)
    return output, memory


def stepped(
    qkv: Tensor, gates: Tensor, layer: hal.DeltaRule, state: Tensor, slots: Tensor, kept: Tensor | None
) -> Tensor:
    """`gated_delta` on a table from `new_state`, with one launch for each token of a request.

    The kernel can take several tokens, but it then rounds the state only at the end. Rounding after each token makes
    a verify pass, and the state that it leaves, the same as plain decoding's to the bit.
    """
    requests, table = len(slots), state.mT
    inputs = _inputs(qkv, gates, layer, state, kept, lambda x: x.unflatten(0, (requests, -1)).transpose(0, 1))
    if kept is None:
        table, rows = table.index_select(0, slots), torch.arange(requests, dtype=torch.int32, device=slots.device)
    else:
        rows = slots.to(torch.int32)
    options = {"scale": state.shape[2] ** -0.5, "actual_seq_lengths": torch.ones_like(rows), "ssm_state_indices": rows}
    outputs = [
        torch_npu.npu_recurrent_gated_delta_rule(queries, keys, values, table, beta=strengths, g=log_decays, **options)
        for queries, keys, values, strengths, log_decays in zip(*(x.unbind() for x in inputs), strict=True)
    ]
    return _gated(outputs[0] if len(outputs) == 1 else torch.stack(outputs, 1).flatten(0, 1), gates, layer)


def chunked(
    qkv: Tensor, gates: Tensor, layer: hal.DeltaRule, state: Tensor, slots: Tensor, kept: Tensor | None
) -> Tensor:
    """`gated_delta` in one launch, on any table. The state passes through bfloat16 once."""
    native = state.mT.is_contiguous()
    table, inputs = state.mT if native else state, _inputs(qkv, gates, layer, state, kept, lambda x: x)
    before = table.index_select(0, slots)
    output, after = torch_npu.npu_chunk_gated_delta_rule(
        *inputs[:3],
        beta=inputs.strengths,
        g=inputs.log_decays,
        initial_state=(before if native else before.mT).to(torch.bfloat16).contiguous(),
        actual_seq_lengths=torch.full_like(slots, len(qkv) // len(slots), dtype=torch.int32),
        scale=state.shape[2] ** -0.5,
    )
    if kept is not None:
        table[slots] = torch.where(kept.view(-1, 1, 1, 1) > 0, after if native else after.mT, before)
    return _gated(output, gates, layer)


def _inputs(
    qkv: Tensor,
    gates: Tensor,
    layer: hal.DeltaRule,
    state: Tensor,
    kept: Tensor | None,
    arrange: Callable[[Tensor], Tensor],
) -> _Inputs:
    """`arrange` turns the dimension of tokens into the leading dimensions."""
    _, heads, key_size, value_size = state.shape
    both, values = arrange(qkv).tensor_split([-heads * value_size], -1)
    both = both.unflatten(-1, (2, -1, key_size)).movedim(-3, 0).contiguous()
    # With this weight and epsilon, an RMS norm gives a length of one.
    weight = both.new_full((key_size,), key_size**-0.5)
    queries, keys = torch_npu.npu_rms_norm(both, weight, hal.DeltaRule.EPS / key_size)[0].unbind()
    strengths, steps = gates[:, -2 * heads :].chunk(2, 1)
    strengths, log_decays = strengths.sigmoid(), functional.softplus(steps + layer.step_bias) * layer.rates
    if kept is not None:
        live = (torch.arange(len(qkv) // len(kept), device=kept.device) < kept[:, None]).view(-1, 1)
        strengths, log_decays = torch.where(live, strengths, 0), torch.where(live, log_decays, 0)
    rest = values.unflatten(-1, (heads, value_size)), arrange(strengths), arrange(log_decays)
    return _Inputs(queries, keys, *(x.contiguous() for x in rest))


def _gated(output: Tensor, gates: Tensor, layer: hal.DeltaRule) -> Tensor:
    normed = torch_npu.npu_rms_norm(output, layer.norm.weight, layer.norm.eps)[0].flatten(1)
    return normed * functional.silu(gates[:, : normed.shape[1]])
