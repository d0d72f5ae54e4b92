"""The gated delta rule: its rollback, and the precision of its state."""

import math

import pytest
import torch

import hal
from tests.support.npu import emulated

HEADS, SIZE, SLOTS = 2, 128, 4


def drawn(device, requests, width):
    """A rule, and the (requests, width, channels) inputs of one pass."""
    generator = torch.Generator().manual_seed(0)
    qkv, gates = (
        torch.randn(requests, width, channels, generator=generator).to(device, torch.bfloat16)
        for channels in ((2 + HEADS) * SIZE, HEADS * (SIZE + 2))
    )
    norm = hal.Norm(torch.ones(SIZE, dtype=torch.bfloat16, device=device), 1e-6)
    return hal.DeltaRule(torch.zeros(HEADS, device=device), torch.tensor([-0.01, -2]).to(device), norm), qkv, gates


@pytest.mark.parametrize("width", [2, 9, 16])
def test_on_the_recurrent_kernel_a_verify_pass_and_its_rollback_are_plain_decoding_to_the_bit(npu, width):
    backend = hal.load_backend("ascend", state_dtype="bfloat16")
    ops, device = backend.ops, backend.device
    layer, qkv, gates = drawn(device, 3, width)
    drafted, plain = (ops.new_delta_state((SLOTS, HEADS, SIZE, SIZE), torch.bfloat16, device) for _ in range(2))
    slots, kept = torch.tensor([3, 1, 2]).to(device), torch.tensor([width, 1, width // 2]).to(device)
    for _ in range(2):  # the second time, from a state that is not zero
        verified = ops.gated_delta(qkv.flatten(0, 1), gates.flatten(0, 1), layer, drafted, slots, None)
        ops.gated_delta(qkv.flatten(0, 1), gates.flatten(0, 1), layer, drafted, slots, kept)
        for request, count in enumerate(kept.tolist()):
            own, one = slice(request, request + 1), torch.ones_like(kept[:1])
            steps = [
                ops.gated_delta(qkv[own, at], gates[own, at], layer, plain, slots[own], one) for at in range(count)
            ]
            assert torch.equal(torch.cat(steps), verified[request * width :][:count])
        assert torch.equal(drafted, plain)
        assert drafted.dtype == torch.bfloat16 and drafted[1:].flatten(1).any(1).all()


def test_a_rejected_draft_leaves_no_trace_in_a_float32_state(backend):
    ops, device = backend.ops, backend.device
    layer, qkv, gates = drawn(device, 1, 6)
    slots, kept, states = torch.tensor([1]).to(device), torch.tensor([3]).to(device), []
    for rejected in (1, -7):
        states.append(ops.new_delta_state((SLOTS, HEADS, SIZE, SIZE), torch.bfloat16, device))
        ops.gated_delta(
            *(torch.cat([x[0, :3], rejected * x[0, 3:]]) for x in (qkv, gates)), layer, states[-1], slots, kept
        )
    assert states[0].dtype == torch.float32 and states[0].any()
    assert torch.equal(*states)


@pytest.mark.parametrize(
    ("state_dtype", "old_cann", "least", "most"),
    [("float32", False, 0, 0.01), ("bfloat16", True, 0, 0.01), ("bfloat16", False, 0.5, 1.5)],
    ids=["float32", "no kernel for bfloat16", "bfloat16"],
)
def test_the_state_of_a_head_that_forgets_slowly_after_a_thousand_tokens(state_dtype, old_cann, least, most):
    """Each token writes little and takes away a thousandth of the state, which rounding to bfloat16 puts back."""
    layer, qkv, gates = drawn("cpu", 63, 16)
    gates[..., -2 * HEADS : -HEADS], gates[..., -HEADS:] = -4, 0
    rule = torch.zeros(HEADS), torch.full((HEADS,), -0.001 / math.log(2))
    start = torch.randn(2, HEADS, SIZE, SIZE, generator=torch.Generator().manual_seed(1))
    slots, kept, expected = torch.tensor([1]), torch.tensor([16]), start.clone()
    for inputs in zip(qkv, gates, strict=True):
        hal.Ops().gated_delta(*inputs, hal.DeltaRule(*rule, layer.norm), expected, slots, kept)

    with emulated(old_cann=old_cann):
        backend = hal.load_backend("ascend", state_dtype=state_dtype)
        state = backend.ops.new_delta_state(expected.shape, torch.bfloat16, backend.device).copy_(start)
        qkv, gates, slots, kept, *rule, weight = (
            x.to("npu") for x in (qkv, gates, slots, kept, *rule, layer.norm.weight)
        )
        for inputs in zip(qkv, gates, strict=True):
            backend.ops.gated_delta(*inputs, hal.DeltaRule(*rule, hal.Norm(weight, 1e-6)), state, slots, kept)
        error = float((state.cpu() - expected)[1].norm() / expected[1].norm())
    assert least <= error < most
