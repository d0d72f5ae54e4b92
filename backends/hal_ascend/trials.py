"""What this machine's CANN can run. Its limits vary by version, so each kernel is tried on a small input."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import NamedTuple

import torch
import torch_npu
from torch import Tensor

import hal
from hal.ops import quantized
from hal_ascend import activations, delta, experts, w8a8
from hal_ascend.attention import SINK_FORMS, AttentionCall, SinkForm
from hal_ascend.limits import BLOCK_SIZE, MAX_DRAFT_TOKENS

_REFERENCE = hal.Ops()
_TOLERANCE = 2**-4  # of an element's size plus the tensor's root mean square
_STEP_WIDTHS = (1, 1 + MAX_DRAFT_TOKENS)
_PROMPT_WIDTH = 33  # some versions take 16 or 32 tokens a request in latent attention, and no more
_BLOCK_WIDTHS, _BLOCK_WINDOW = (8, 33), 11  # within a window and a verify pass's 16 tokens, and past both
_SINK_WIDTHS = (1, 8)
_DELTA_PROMPT_WIDTH = 70  # more than one of the kernel's chunks
_TOKENS = (1, 8, 130)  # CANN picks among several kernels by the number of rows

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

    def block_attention(self, shape: Shape, dtype: torch.dtype, windowed: bool) -> Outcome:
        """Attention that is bidirectional over a call's own tokens."""
        return self._once(_block_window if windowed else _block, shape, dtype, _BLOCK_WIDTHS)

    def sinks(self, shape: Shape, dtype: torch.dtype) -> tuple[SinkForm, int]:
        """The first way to add sinks that works, and the bytes of workspace that it needs. It raises if none does."""
        for form in SINK_FORMS:
            failure, workspace_bytes = self._once(_sinks, (form, shape), dtype, _SINK_WIDTHS)
            if not failure:
                return form, workspace_bytes
        raise hal.HalError(
            f"This CANN's attention kernel cannot run sinks. Update CANN, or use another model or backend. {failure}"
        )

    def activation(self, activation: hal.Activation, channels: int, dtype: torch.dtype) -> Outcome:
        """Its kernel, on a gate and an `up` of `channels` together."""
        return self._once(_activation, (activation, channels), dtype, _TOKENS)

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

    def quantizers(self, layer: hal.Linear | hal.Experts) -> tuple[w8a8.Quantizer, ...]:
        """What is to round the inputs of each of a W8A8 layer's products. It raises if they cannot run."""
        matrices = quantized.matrices(layer)
        dtype, trial = matrices[0][1].dtype, _int8_experts if isinstance(layer, hal.Experts) else _int8_product
        if failure := self._once(trial, (128, 64), dtype, _TOKENS).failure:
            raise hal.HalError(f"This CANN cannot run an int8 product. {failure}")
        second = w8a8.QUANTIZERS if layer.activation else w8a8.GATED_QUANTIZERS
        kinds = zip((w8a8.QUANTIZERS, second), matrices, strict=False)
        return tuple(self._first_sound(forms, codes.shape[-1], dtype) for forms, (codes, _) in kinds)

    def _first_sound(self, forms: Sequence[w8a8.Quantizer], channels: int, dtype: torch.dtype) -> w8a8.Quantizer:
        for form in forms:
            if not (failure := self._once(_quantizer, (form, channels), dtype, _TOKENS).failure):
                return form
        raise hal.HalError(f"This CANN cannot round tokens of {channels} channels to int8. {failure}")

    def _once(self, trial: Callable[..., int], shape: Hashable, dtype: torch.dtype, widths: Sequence[int]) -> Outcome:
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

    def int8(self, *shape: int) -> tuple[Tensor, Tensor, hal.Quantization]:
        """A weight, and on the device its codes and how to read them."""
        codes = (self.randn(*shape) * 50).clamp(-128, 127).to(torch.int8)
        scales = self.randn(*shape[:-1], 1).sigmoid() / (25 * shape[-1] ** 0.5)
        how = hal.Quantization(kind="int8", group=shape[-1], scales=self.put(scales, torch.float32), dtype=self._dtype)
        return codes * scales, self.put(codes), how

    def batches(self, width: int) -> tuple[hal.Batch, hal.Batch]:
        """Two requests in four blocks, on the host and on the device."""
        table, lengths = (torch.tensor(x, dtype=torch.int32) for x in ([[2, 0], [3, 1]], [width, BLOCK_SIZE + 5]))
        slots = torch.zeros(2 * width, dtype=torch.int64)
        on_device = hal.Batch(width, self.put(table), self.put(lengths), self.put(slots), mirror=lengths)
        return hal.Batch(width, table, lengths, slots), on_device

    def check(self, actual: Tensor, expected: Tensor, slack: int = 1) -> None:
        allowed = slack * _TOLERANCE * (expected.abs() + expected.square().mean().sqrt())
        if not ((actual.cpu().float() - expected).abs() <= allowed).all():
            raise RuntimeError("The kernel ran, and its result was wrong.")


def _attention(
    bench: _Bench,
    shape: Shape,
    width: int,
    window: int | None = None,
    bidirectional: bool = False,
    sink_form: SinkForm | None = None,
) -> int:
    (heads, kv_heads, size), (host, batch) = shape, bench.batches(width)
    queries, pages = bench.randn(2 * width, heads, size), [bench.randn(4, BLOCK_SIZE, kv_heads, size) for _ in range(2)]
    cache, scale = hal.KVCache(*map(bench.put, pages)), size**-0.5
    call = AttentionCall(bench.put(queries), cache, batch, bench.mask, scale, window, bidirectional)
    workspaces = []

    def launch(call: AttentionCall) -> Sequence[Tensor]:
        workspaces.append(call.new_workspace(call.lengths()).nbytes)
        return call.run()

    attend = partial(_REFERENCE.attention, queries, hal.KVCache(*pages), host, scale, window)
    if sink_form:
        sinks = torch.arange(heads) % 5 + 1.0  # near the logs of the rows' sums, where they matter most
        bench.check(sink_form(launch, call, bench.put(sinks, torch.float32)).flatten(1), attend(sinks=sinks))
    else:
        bench.check(launch(call)[0].flatten(1), attend(bidirectional=bidirectional))
    return max(workspaces)


def _sinks(bench: _Bench, form: tuple[SinkForm, Shape], width: int) -> int:
    return max(_attention(bench, form[1], width, window, sink_form=form[0]) for window in (None, _BLOCK_WINDOW))


_block = partial(_attention, bidirectional=True)
_block_window = partial(_block, window=_BLOCK_WINDOW)


def _latent_attention(bench: _Bench, shape: Shape, width: int) -> int:
    (heads, *sizes), (host, batch) = shape, bench.batches(width)
    absorbed, turned = (bench.randn(heads, 2 * width, size) for size in sizes)
    latents, keys = (bench.randn(4, BLOCK_SIZE, size) for size in sizes)
    cache, scale = (bench.put(latents), bench.put(keys)), sum(sizes) ** -0.5
    call = AttentionCall.latent(bench.put(absorbed), bench.put(turned), cache, batch, bench.mask, scale)
    bench.check(call.run()[0][:heads], _REFERENCE.latent_attention(absorbed, turned, (latents, keys), host, scale))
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


def _activation(bench: _Bench, form: tuple[hal.Activation, int], tokens: int) -> int:
    """Some values are past any limit. No manual says that the clamps keep a NaN, which must reach the logits."""
    activation, channels = form
    kernel, y = activations.fused(activation), bench.randn(max(tokens, 3), channels) * 4
    assert kernel
    y[0, 0] = y[1, -1] = torch.nan
    actual = torch.cat([kernel(bench.put(part)).cpu() for part in y.split(tokens)])
    if not (actual[0, 0].isnan() and actual[1, -1].isnan()):
        raise RuntimeError("The kernel ran, and lost a NaN.")
    bench.check(actual[2:], activation(y[2:], gated=True))
    return 0


def _quantizer(bench: _Bench, form: tuple[w8a8.Quantizer, int], tokens: int) -> int:
    """A token of zeros must stay zero. A NaN must reach the scale from any place: long rows are read in parts."""
    quantize, channels = form
    gated = quantize in w8a8.GATED_QUANTIZERS
    x = bench.randn(max(tokens, 5), channels * (1 + gated)).clamp(-2, 2)
    x[[0, 1, 2], [0, channels // 2, -1]], x[3] = torch.nan, 0
    parts = [quantize(bench.put(part)) for part in x.split(tokens)]
    codes, scales = (torch.cat([part.cpu() for part in each]) for each in zip(*parts, strict=True))
    if scales[:3].isfinite().any():
        raise RuntimeError("The kernel ran, and lost a NaN.")
    bench.check(codes[3:] * scales[3:, None], _REFERENCE.swiglu(x[3:]) if gated else x[3:])
    return 0


def _int8_product(bench: _Bench, shape: tuple[int, int], tokens: int) -> int:
    (weight, codes, how), x, bias = bench.int8(*shape), bench.randn(tokens, shape[1]), bench.randn(shape[0])
    layer = w8a8.pack(hal.Linear(codes, bench.put(bias), quantization=how), w8a8.QUANTIZERS[0])
    bench.check(w8a8.product(bench.put(x), layer), _REFERENCE.linear(x, hal.Linear(weight, bias)))
    return 0


def _int8_experts(bench: _Bench, shape: tuple[int, int], tokens: int) -> int:
    """The inputs are rounded twice, hence the slack."""
    count, (hidden, inner) = 3, shape
    gate_up, gate_up_codes, gate_up_how = bench.int8(count, 2 * inner, hidden)
    down, down_codes, down_how = bench.int8(count, hidden, inner)
    layer = hal.Experts(gate_up_codes, down_codes, gate_up_quantization=gate_up_how, down_quantization=down_how)
    packed = experts.pack_int8(layer, (w8a8.QUANTIZERS[0], w8a8.GATED_QUANTIZERS[-1]))
    x, (scores, chosen) = bench.randn(tokens, hidden), bench.randn(tokens, count).topk(2)
    chosen, shares = chosen.int(), scores.softmax(1)
    choice = bench.put(chosen), bench.put(shares, torch.float32)
    actual = experts.experts(bench.put(x), packed, *choice, None, torch_npu.npu_swiglu)
    bench.check(actual, _REFERENCE.experts(x, hal.Experts(gate_up, down), chosen, shares), slack=4)
    return 0
