"""Cases for quantized weights.

A backend may round a layer's inputs to 8 bits. So a product is held to the dtype's tolerance on inputs that lose
nothing by that, and to a wide one on others. A token must also give the same result in passes of any size.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch
from torch import Tensor

from hal.conformance.case import Case, real_variants, variants
from hal.conformance.dense import random_norm
from hal.conformance.rig import REFERENCE, TOLERANCE, Rig, Unsupported, mapped, require, widened
from hal.conformance.routed import random_choice, with_biases
from hal.ops import quantized
from hal.ops.arithmetic import wide
from hal.ops.types import Activation, Experts, Linear, Norm, Quantization

L = TypeVar("L", Linear, Experts)

# What rounded inputs may add to a result's error, as a share of its root mean square.
_ROUNDING = {"e4m3": 0.08, "other": 0.03}


@dataclass(frozen=True)
class Format:
    kind: str
    group: int | None = None  # None is a whole row
    offsets: bool = False
    activations: bool = False

    def random(self, rig: Rig, *shape: int) -> tuple[Tensor, Quantization]:
        """Every code but e4m3's NaNs occurs, and scales have both signs."""
        bits, inputs = Quantization.BITS[self.kind], shape[-1]
        least = 0 if self.kind == "e2m1" else -(2 ** (bits - 1))
        codes = torch.randint(least, least + 2**bits, shape, generator=rig.generator, dtype=torch.int8)
        if self.kind == "e4m3":
            codes.masked_fill_(codes & 127 == 127, 0)
        group, spread = min(self.group or inputs, inputs), {"e4m3": 100, "e2m1": 3}.get(self.kind, 2**bits / 3.5)
        scales, signs, shifts = torch.rand(3, *shape[:-1], -(-inputs // group), generator=rig.generator)
        scales = (0.25 + scales) * torch.where(signs < 0.3, -1, 1) / (spread * inputs**0.5)
        offsets = scales * (shifts - 0.5) * 2 * spread if self.offsets else None
        return codes, Quantization(
            kind=self.kind, group=group, scales=scales, offsets=offsets, dtype=rig.dtype, activations=self.activations
        )


def _kept(rig: Rig, layer: L) -> L:
    """A device copy of `layer`, unless the backend would have it expanded."""
    if rig.ops.quantized_bytes(mapped(lambda x: x.to("meta"), layer)) is None:
        raise Unsupported("the backend has such weights expanded")
    return rig.input(layer)


def _lossless(rig: Rig, tokens: int, inputs: int) -> Tensor:
    """A token's channels are zero or of one magnitude, so that rounding them to 8 bits loses nothing."""
    sizes = 2.0 ** (rig.randint(3, tokens, 1) - 1)
    return ((rig.randint(3, tokens, inputs) - 1) * sizes).to(rig.dtype)


def _near(rig: Rig, what: str, actual: Tensor, expected: Tensor, kind: str, products: int = 1) -> None:
    """For inputs that may have been rounded, which wide models do not allow."""
    if rig.dtype.itemsize > 2:
        return rig.close_to(what, actual, expected)
    errors = (actual.double() - expected).norm(dim=1) / expected.norm(dim=1)
    allowed = products * _ROUNDING.get(kind, _ROUNDING["other"]) + TOLERANCE[rig.dtype] / 4
    worst = int(errors.nan_to_num(torch.inf).argmax())
    require(errors[worst] <= allowed, f"{what} is off by {errors[worst]:.3g} of its size in row {worst}.")


def _alike(rig: Rig, some: Tensor, most: Tensor) -> None:
    """Rounding inputs in some passes and not in others would be a few percent."""
    gap = (some.double() - most[: len(some)].double()).norm() / some.double().norm()
    require(
        gap <= max(TOLERANCE[rig.dtype] / 6, 1e-5),
        f"The same tokens' results differ by {gap:.3g} of their size between passes of {len(some)} and {len(most)}.",
    )


def linear(
    rig: Rig,
    weights: Format,
    tokens: tuple[int, ...],
    inputs: int,
    outputs: int,
    fused: str = "",
    activation: Activation | None = None,
) -> None:
    rows = outputs * (2 if "gate" in fused else 1)
    codes, quantization = weights.random(rig, rows, inputs)
    bias, gated = rig.randn(rows) if "bias" in fused else None, "gate" in fused
    layer = Linear(codes, bias, None, gated, quantization=quantization, activation=activation)
    residual = rig.randn(max(tokens), outputs) if "residual" in fused else None

    def results(layer: Linear, x: Tensor) -> tuple[list[Tensor], Tensor]:
        packed = rig.ops.pack(_kept(rig, layer))
        passes = [rig.input((x[:count], None if residual is None else residual[:count])) for count in sorted(tokens)]
        actual = [rig.result(rig.ops.linear(some, packed, onto)) for some, onto in passes]
        return actual, REFERENCE.linear(widened(x), _widened(layer), widened(residual))

    signs = Norm((rig.randint(2, inputs) * 3 - 1.5).to(rig.dtype), 2**-17) if "norm" in fused else None
    actual, expected = results(replace(layer, norm=signs), _lossless(rig, max(tokens), inputs))
    for each in actual:
        rig.close_to(f"The product of {len(each)} rows that 8 bits can hold", each, expected[: len(each)])

    norm = random_norm(rig, inputs) if signs else None
    actual, expected = results(replace(layer, norm=norm), rig.randn(max(tokens), inputs, scale=3 if norm else 1))
    products = 2 if gated or activation else 1
    for each in actual:
        _near(rig, f"The product of {len(each)} rows", each, expected[: len(each)], weights.kind, products)
        _alike(rig, each, actual[-1])


def odd_rows(rig: Rig, weights: Format) -> None:
    """A token of zeros has no scale to divide by, and a NaN must reach its own token's outputs and no other's."""
    codes, quantization = weights.random(rig, 64, 256)
    layer, x = Linear(codes, quantization=quantization), _lossless(rig, 4, 256)
    x[1], x[2, 77] = 0, torch.nan
    actual = rig.result(rig.ops.linear(rig.input(x), rig.ops.pack(_kept(rig, layer))))
    others = [0, 1, 3]
    rig.close_to("The other tokens' product", actual[others], REFERENCE.linear(widened(x[others]), _widened(layer)))
    require(not actual[2].isfinite().all(), "A NaN among a token's inputs did not reach its outputs.")


def rows(rig: Rig, weights: Format | None, outputs: int, inputs: int) -> None:
    codes, quantization = weights.random(rig, outputs, inputs) if weights else (rig.randn(outputs, inputs), None)
    layer = Linear(codes, quantization=quantization)
    index = torch.cat([torch.tensor([outputs - 1, 0, 0]), rig.randint(outputs, 6)])
    packed = rig.ops.pack(_kept(rig, layer) if weights else rig.input(layer))
    actual = rig.result(rig.ops.quantized_rows(rig.input(index), packed))
    rig.close_to("The rows", actual, quantized.expand(codes, quantization, torch.float64)[index])


def experts(
    rig: Rig,
    weights: Format,
    tokens: tuple[int, ...],
    hidden: int,
    inner: int,
    experts: int,
    down: Format | None = None,
    activation: Activation | None = None,
    gated: bool = True,
    biased: bool = False,
) -> None:
    first, second = (
        weights.random(rig, experts, (1 + gated) * inner, hidden),
        (down or weights).random(rig, experts, hidden, inner),
    )
    layer = Experts(first[0], second[0], gate_up_quantization=first[1], down_quantization=second[1])
    layer = replace(with_biases(rig, layer) if biased else layer, activation=activation, gated=gated)
    packed, most = rig.ops.pack_experts(_kept(rig, layer)), max(tokens)
    x, chosen, shares = (
        rig.randn(most, hidden),
        random_choice(rig, most, experts, 2),
        wide(rig.randn(most, 2)).sigmoid(),
    )
    residual = rig.randn(most, hidden, scale=0.05)
    expected = REFERENCE.experts(widened(x), _widened(layer), chosen, widened(shares), widened(residual))
    actual = []
    for count in sorted(tokens):
        some, *rest = rig.input(tuple(each[:count] for each in (x, chosen, shares, residual)))
        actual.append(rig.result(rig.ops.experts(some, packed, *rest)))
        _near(rig, f"The output of {count} tokens", actual[-1], expected[:count], weights.kind, 2)
    for each in actual:
        _alike(rig, each, actual[-1])


def _widened(layer: Any) -> Any:
    """Expanded to float64."""
    matrices = [each.expand(codes, torch.float64) for codes, each in quantized.matrices(layer)]
    if isinstance(layer, Experts):
        plain = replace(layer, gate_up=matrices[0], down=matrices[1], gate_up_quantization=None, down_quantization=None)
        return widened(plain)
    return widened(replace(layer, weight=matrices[0], quantization=None))


FORMATS = {
    "fp8": Format("e4m3", activations=True),
    "fp8-blocks": Format("e4m3", 128, activations=True),
    "fp8-weights-only": Format("e4m3"),
    "w8a8": Format("int8", activations=True),
    "int8-32": Format("int8", 32),
    "int8-128-offsets": Format("int8", 128, offsets=True),
    "int6-16": Format("int6", 16),
    "int5-32-offsets": Format("int5", 32, offsets=True),
    "int4-128": Format("int4", 128),
    "int4-64-offsets": Format("int4", 64, offsets=True),
    "int4-32-offsets": Format("int4", 32, offsets=True),
    "int4-16-offsets": Format("int4", 16, offsets=True),
    "int4-rows": Format("int4"),
    "nvfp4": Format("e2m1", 16),
    "mxfp4": Format("e2m1", 32),
}
_COMMON = {name: FORMATS[name] for name in ("fp8", "fp8-blocks", "w8a8", "int4-128", "int4-32-offsets")}


def _table(formats: Mapping[str, Format | None], suffix: str = "", /, **common: object) -> dict[str, dict[str, object]]:
    return {f"quantized-{name}{suffix}": {"weights": each, **common} for name, each in formats.items()}


_ALL_FUSED = {"tokens": (1, 5, 70), "inputs": 352, "outputs": 37, "fused": "norm bias gate residual"}
_MIXED = {"weights": FORMATS["int4-32-offsets"], "down": FORMATS["int6-16"]}
_FEW = {"tokens": (1, 4, 70), "hidden": 256, "inner": 96, "experts": 4}
_DENSE, _ROWS, _ROUTED = ("quantized",), ("quantized", "quantized_rows"), ("quantized", "quantized_experts")

CASES: list[Case] = [
    *variants("ops/linear", linear, _table(FORMATS, **_ALL_FUSED), each_dtype=True, features=_DENSE),
    *variants("ops/linear", odd_rows, _table(_COMMON, "-zero-and-nan"), each_dtype=True, features=_DENSE),
    *real_variants(
        "ops/linear",
        linear,
        _table(_COMMON, "-gate-up", tokens=(1, 16, 33, 150), inputs=1024, outputs=1024, fused="norm gate")
        | _table(_COMMON, "-down", tokens=(4, 9, 70), inputs=7168, outputs=256, fused="residual"),
        features=_DENSE,
    ),
    *variants(
        "ops/quantized_rows",
        rows,
        _table({**FORMATS, "model-plain-table": None}, outputs=75, inputs=352),
        each_dtype=True,
        features=_ROWS,
    ),
    *real_variants(
        "ops/quantized_rows", rows, _table({"int6-16": FORMATS["int6-16"]}, outputs=70001, inputs=128), features=_ROWS
    ),
    *variants(
        "ops/experts",
        experts,
        _table({**_COMMON, "mxfp4": FORMATS["mxfp4"]}, **_FEW) | {"quantized-two-kinds": _MIXED | _FEW},
        each_dtype=True,
        features=_ROUTED,
    ),
]
