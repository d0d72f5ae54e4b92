"""Setting matrices side by side, so that a `cat` between two kernels need not end their native call."""

from collections.abc import Sequence

from torch import Tensor

from hal_cpu.kernels.launch import Float32s, Floats, Kernel
from hal_cpu.kernels.scalars import DTYPES


def can_join(parts: Sequence[Tensor]) -> bool:
    """Whether they are plain matrices of one dtype and height."""
    first = parts[0]
    plain = all(x.dim() == 2 and x.is_cpu and x.is_contiguous() and not x.is_neg() for x in parts)
    return plain and first.dtype in DTYPES and all((x.dtype, len(x)) == (first.dtype, len(first)) for x in parts)


def join(out: Tensor, parts: Sequence[Tensor]) -> None:
    """`torch.cat(parts, 1, out=out)`, for parts that `can_join`."""
    left = 0
    for x in parts:
        _place(out.dtype, out, x, out.shape[1], left, x.shape[1], tasks=len(x), work=x.numel())
        left += x.shape[1]


@Kernel
def _place(row: int, _: Float32s, out: Floats, x: Floats, stride: int, left: int, columns: int) -> bool:
    for at in range(columns):
        out[row * stride + left + at] = x[row * columns + at]
    return True
