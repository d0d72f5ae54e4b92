"""Cases for `linear`, `rms_norm` and `swiglu`."""

from hal.conformance.case import variants
from hal.conformance.rig import REFERENCE, Rig, widened
from hal.ops.types import Activation, Linear, Norm


def random_norm(rig: Rig, size: int, eps: float = 2**-17) -> Norm:
    return Norm(rig.randn(size, scale=0.25, mean=1), eps)


def linear(
    rig: Rig,
    tokens: tuple[int, ...],
    inputs: int,
    outputs: int,
    fused: str = "",
    activation: Activation | None = None,
    scale: float = 1,
) -> None:
    """The products are about as large as `scale`."""
    rows = outputs * (2 if "gate" in fused else 1)
    layer = Linear(
        rig.randn(rows, inputs, scale=scale * inputs**-0.5),
        rig.randn(rows) if "bias" in fused else None,
        random_norm(rig, inputs) if "norm" in fused else None,
        "gate" in fused,
        activation=activation,
    )
    packed = rig.ops.pack(rig.input(layer))
    for count in tokens:
        x = rig.randn(count, inputs, scale=3 if layer.norm else 1)
        residual = rig.randn(count, outputs) if "residual" in fused else None
        actual = rig.result(rig.ops.linear(rig.input(x), packed, rig.input(residual)))
        rig.close_to(f"The product of {count} rows", actual, REFERENCE.linear(*widened((x, layer, residual))))


def rms_norm(rig: Rig, tokens: int, size: int, scale: float = 1, eps: float = 2**-17) -> None:
    arguments = rig.randn(tokens, size, scale=scale), random_norm(rig, size, eps)
    actual = rig.result(rig.ops.rms_norm(*rig.input(arguments)))
    rig.close_to("The norm", actual, REFERENCE.rms_norm(*widened(arguments)))


def add_rms_norm(rig: Rig, tokens: int, size: int, scale: float = 1, eps: float = 2**-17) -> None:
    arguments = rig.randn(tokens, size, scale=scale), rig.randn(tokens, size, scale=scale), random_norm(rig, size, eps)
    actual, expected = rig.ops.add_rms_norm(*rig.input(arguments)), REFERENCE.add_rms_norm(*widened(arguments))
    for what, one, wanted in zip(("The norm", "The sum"), actual, expected, strict=True):
        rig.close_to(what, rig.result(one), wanted)


def swiglu(rig: Rig, tokens: int, size: int, scale: float = 1) -> None:
    x = rig.randn(tokens, 2 * size, scale=scale)
    rig.close_to("The activation", rig.result(rig.ops.swiglu(rig.input(x))), REFERENCE.swiglu(widened(x)))


CASES = [
    *variants(
        "ops/linear",
        linear,
        {
            "plain": {"tokens": (1, 5, 70), "inputs": 128, "outputs": 96},
            "odd-bias": {"tokens": (3,), "inputs": 75, "outputs": 37, "fused": "bias"},
            "residual": {"tokens": (1, 19), "inputs": 328, "outputs": 48, "fused": "residual"},
            "norm-gate": {"tokens": (1, 19), "inputs": 64, "outputs": 80, "fused": "norm gate"},
            "odd-all-fused": {"tokens": (5, 70), "inputs": 75, "outputs": 37, "fused": "norm bias gate residual"},
        },
        each_dtype=True,
    ),
    *variants(
        "ops/rms_norm",
        rms_norm,
        {
            "odd-large-values": {"tokens": 19, "size": 75, "scale": 300},  # squares overflow float16
            "one-row-large-eps": {"tokens": 1, "size": 1152, "scale": 0.03, "eps": 2**-10},
        },
        each_dtype=True,
    ),
    *variants(
        "ops/swiglu",
        swiglu,
        {
            "odd-large-values": {"tokens": 19, "size": 37, "scale": 40},  # exp overflows float32
            "one-row": {"tokens": 1, "size": 1152},
        },
        each_dtype=True,
    ),
]
