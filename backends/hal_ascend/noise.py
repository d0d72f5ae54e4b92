"""The sampler's noise in int32, which moves half the bytes of the reference's int64."""

import torch
from torch import Tensor

import hal
from hal.ops.sampling import Noise, noise_bits


def choose_noise(device: torch.device) -> Noise:
    """The vendor promises neither that int32 products wrap round nor that int64 ones are exact, so both are checked."""
    edges = torch.tensor([0, 1, 2**16 - 1, 2**24 + 1, 2**31 - 1, 2**31, 0x9E3779B9, 2**32 - 1])
    inputs = torch.cartesian_prod(edges, edges, edges, edges).T.contiguous()
    for noise in (narrow_noise_bits, noise_bits):
        if not (wrong := int((noise(*inputs.to(device)).cpu() != noise_bits(*inputs)).sum())):
            return noise
    raise hal.HalError(
        f"This device gets {wrong} of {inputs.shape[1]} known values of the sampler's noise wrong: its integer "
        "arithmetic is not exact, so sampling would be biased. Update CANN and torch-npu, or use another backend."
    )


def narrow_noise_bits(seed_low: Tensor, seed_high: Tensor, index: Tensor, token: Tensor) -> Tensor:
    """As `noise_bits`."""
    seed_low, seed_high, index, token = (
        x[..., None].view(torch.int32)[..., 0]  # the low half, which a cast might saturate
        for x in (seed_low, seed_high, index, token)
    )
    first = _mix(seed_low ^ _mix(index))
    second = _mix(seed_high ^ _mix(first))
    return _shifted(_mix(_mix(token ^ first) ^ second), 9)


def _mix(x: Tensor) -> Tensor:
    x = (x ^ _shifted(x, 16)) * 0x21F0AAAD
    x = (x ^ _shifted(x, 15)) * 0x735A2D97
    return x ^ _shifted(x, 15)


def _shifted(x: Tensor, bits: int) -> Tensor:
    """To the right, as if unsigned. `>>` would run on the AI CPU."""
    return x // 2**bits & 2 ** (32 - bits) - 1
