"""Moving entries between the slots of a paged cache, whatever its strides."""

from torch import Tensor

from hal import HalError
from hal_cpu.kernels.launch import Float32s, Floats, Int64s, Kernel, expect
from hal_cpu.kernels.scalars import DTYPES, skip


def can_move(pages: Tensor) -> bool:
    return pages.dtype in DTYPES and pages.dim() in (3, 4) and pages.numel() > 0


def move_entries(pages: Tensor, sources: Tensor, destinations: Tensor) -> None:
    requests, count = sources.shape
    expect("destinations", destinations, sources.shape)
    pages = pages if pages.dim() == 4 else pages[:, :, None]
    extent = 1 + sum((size - 1) * stride for size, stride in zip(pages.shape, pages.stride(), strict=True))
    arguments = pages.as_strided((extent,), (1,)), sources, destinations, count, *pages.shape, *pages.stride()
    work = 8 * sources.numel() * pages.shape[2] * pages.shape[3]
    fault = f"Cache slots must be from 0 to {pages.shape[0] * pages.shape[1] - 1}"
    if not _move(pages.dtype, *arguments, tasks=requests, work=work, fault=fault):
        raise HalError(f"{fault}: the sources are {sources.tolist()}, and the destinations {destinations.tolist()}.")


@Kernel
def _move(
    request: int,
    _: Float32s,
    pages: Floats,
    sources: Int64s,
    destinations: Int64s,
    count: int,
    blocks: int,
    block_size: int,
    heads: int,
    size: int,
    block_stride: int,
    entry_stride: int,
    head_stride: int,
    stride: int,
) -> bool:
    for move in range(request * count, (request + 1) * count):
        source, destination = sources[move], destinations[move]
        if min(source, destination) < 0 or max(source, destination) >= blocks * block_size:
            return False
        if source == destination:
            continue
        old = skip(pages, source // block_size * block_stride + source % block_size * entry_stride)
        new = skip(pages, destination // block_size * block_stride + destination % block_size * entry_stride)
        for head in range(heads):
            for at in range(size):
                new[head * head_stride + at * stride] = old[head * head_stride + at * stride]
    return True
