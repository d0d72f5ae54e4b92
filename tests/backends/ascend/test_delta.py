"""The gated delta rule on the vendor's kernels."""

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
def test_a_verify_pass_and_its_rollback_are_plain_decoding_to_the_bit(backend, width):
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


def test_a_cann_without_the_kernels_keeps_a_float32_state():
    with emulated(old_cann=True):
        backend = hal.load_backend("ascend")
        state = backend.ops.new_delta_state((SLOTS, HEADS, SIZE, SIZE), torch.bfloat16, backend.device)
        layer, qkv, gates = drawn(backend.device, 1, 20)
        slots = torch.tensor([1]).to(backend.device)
        actual = backend.ops.gated_delta(qkv[0], gates[0], layer, state, slots, None)
        assert state.dtype == torch.float32
        assert torch.equal(actual, hal.Ops().gated_delta(qkv[0], gates[0], layer, state, slots, None))
