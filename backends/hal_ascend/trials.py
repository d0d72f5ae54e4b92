"""What this machine's CANN can run. Its limits vary by version, so each kernel is tried on a small input."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

import hal
from hal_ascend import delta
from hal_ascend.attention import AttentionCall
from hal_ascend.limits import BLOCK_SIZE, MAX_DRAFT_TOKENS

_REFERENCE = hal.Ops()
_TOLERANCE = 2**-4  # of an element's size plus the tensor's root mean square
_STEP_WIDTHS = (1, 1 + MAX_DRAFT_TOKENS)
_PROMPT_WIDTH = 33  # some versions take 16 or 32 tokens a request in latent attention, and no more
_DELTA_PROMPT_WIDTH = 70  # more than one of the kernel's chunks

Shape = tuple[int, int, int]


class Outcome(NamedTuple):
    failure: str | None = None  # why the kernel cannot be used
    workspace_bytes: int = 0


class Trials:
    """Each is run once, on first use, and waits for the device. A kernel must take the call and get it right."""

    def __init__(self, mask: Tensor) -> None:
        self._mask = mask
        self._outcomes: dict[Hashable, Outcome] = {}

    def attention(self, shape: Shape, dtype: torch.dtype) -> Outcome:
        """`shape` is heads, KV heads and head size."""
        return self._once(_attention, shape, dtype, (1, 2))

    def latent_attention(self, shape: Shape, dtype: torch.dtype, width: int = 1) -> Outcome:
        """`shape` is heads, latent size and turned key size."""
        return self._once(
            _latent_attention, shape, dtype, _STEP_WIDTHS if width <= _STEP_WIDTHS[-1] else (_PROMPT_WIDTH,)
        )

    def delta_steps(self, shape: Shape) -> Outcome:
        """`shape` is heads, key size and value size."""
        return self._once(_gated_delta, shape, torch.bfloat16, (2,))

    def delta_chunks(self, shape: Shape) -> Outcome:
        return self._once(_gated_delta, shape, torch.bfloat16, (_DELTA_PROMPT_WIDTH,))

    def _once(self, trial: Callable[..., int], shape: Shape, dtype: torch.dtype, widths: Sequence[int]) -> Outcome:
        key = trial, shape, dtype, widths
        if key not in self._outcomes:
            try:
                needed = max(trial(_Bench(self._mask, dtype), shape, width) for width in widths)
                self._outcomes[key] = Outcome(workspace_bytes=needed)
            except torch.OutOfMemoryError:
                raise
            except (RuntimeError, AttributeError) as error:  # An older torch_npu lacks some ops altogether.
                self._outcomes[key] = Outcome(str(error).strip().partition("\n")[0])
        return self._outcomes[key]


class _Bench:
    """Seeded inputs on the host, in float32 but exact in `dtype`, and the way to the device and back."""

    def __init__(self, mask: Tensor, dtype: torch.dtype) -> None:
        self.mask, self._dtype = mask, dtype
        self._randn = partial(torch.randn, generator=torch.Generator().manual_seed(0), dtype=torch.float32)

    def randn(self, *shape: int) -> Tensor:
        return self._randn(shape).to(self._dtype).float()

    def put(self, x: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        return x.to(self.mask.device, dtype or (self._dtype if x.is_floating_point() else x.dtype))

    def batches(self, width: int) -> tuple[hal.Batch, hal.Batch]:
        """Two requests in four blocks, on the host and on the device."""
        table, lengths = (torch.tensor(x, dtype=torch.int32) for x in ([[2, 0], [3, 1]], [width, BLOCK_SIZE + 5]))
        slots = torch.zeros(2 * width, dtype=torch.int64)
        on_device = hal.Batch(width, self.put(table), self.put(lengths), self.put(slots), mirror=lengths)
        return hal.Batch(width, table, lengths, slots), on_device

    def check(self, actual: Tensor, expected: Tensor) -> None:
        allowed = _TOLERANCE * (expected.abs() + expected.square().mean().sqrt())
        if not ((actual.cpu().float() - expected).abs() <= allowed).all():
            raise RuntimeError("The kernel ran, and its result was wrong.")


def _attention(bench: _Bench, shape: Shape, width: int) -> int:
    (heads, kv_heads, size), (host, batch) = shape, bench.batches(width)
    queries, pages = bench.randn(2 * width, heads, size), [bench.randn(4, BLOCK_SIZE, kv_heads, size) for _ in range(2)]
    call = AttentionCall(bench.put(queries), hal.KVCache(*map(bench.put, pages)), batch, bench.mask, size**-0.5)
    bench.check(call.run().flatten(1), _REFERENCE.attention(queries, hal.KVCache(*pages), host, call.scale))
    return call.new_workspace(call.lengths()).nbytes


def _latent_attention(bench: _Bench, shape: Shape, width: int) -> int:
    (heads, *sizes), (host, batch) = shape, bench.batches(width)
    absorbed, turned = (bench.randn(heads, 2 * width, size) for size in sizes)
    latents, keys = (bench.randn(4, BLOCK_SIZE, size) for size in sizes)
    cache, scale = (bench.put(latents), bench.put(keys)), sum(sizes) ** -0.5
    call = AttentionCall.latent(bench.put(absorbed), bench.put(turned), cache, batch, bench.mask, scale)
    bench.check(call.run()[:heads], _REFERENCE.latent_attention(absorbed, turned, (latents, keys), host, scale))
    return call.new_workspace(call.lengths()).nbytes


def _gated_delta(bench: _Bench, shape: Shape, width: int) -> int:
    """The manual promises the chunked kernel for log-decays down to -1 and strengths above 0.

    Published models decay much faster, and a token that is not kept has a strength of 0, so both are tried.
    """
    heads, key_size, value_size = shape
    qkv = bench.randn(2 * width, heads * (2 * key_size + value_size))
    gates, state = bench.randn(2 * width, heads * (value_size + 2)), bench.randn(2, heads, value_size, key_size)
    biases, rates, weight = torch.zeros(heads), -torch.logspace(1.5, -2, heads), torch.ones(value_size)
    slots, kept = torch.tensor([1, 0]), torch.tensor([width, width // 2])

    layer = hal.DeltaRule(
        bench.put(biases, torch.float32), bench.put(rates, torch.float32), hal.Norm(bench.put(weight), 1.0)
    )
    table, run = bench.put(state), delta.chunked if width == _DELTA_PROMPT_WIDTH else delta.stepped
    actual = run(bench.put(qkv), bench.put(gates), layer, table.mT, bench.put(slots), bench.put(kept))
    layer = hal.DeltaRule(biases, rates, hal.Norm(weight, 1.0))
    bench.check(actual[:width], _REFERENCE.gated_delta(qkv, gates, layer, state.mT, slots, kept)[:width])
    bench.check(table, state)
    return 0
