"""Checkpoints whose matrices are stored in 8-bit floats, with one scale for each block of rows and columns."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from specdec.common import checks
from specdec.errors import SpecdecError
from specdec.models.checkpoint.tensors import Index, Stored

Block = tuple[int, int]

_SCALE = "_scale_inv"  # ends the name of a matrix's scales, which multiply it


def read_config(name: str, config: dict[str, Any]) -> tuple[Block | None, dict[str, Any]]:
    """A config.json's block size, if it is FP8, and the config of the expanded model. `name` is for messages."""
    quantization = config.get("quantization_config")
    if not isinstance(quantization, dict) or quantization.get("quant_method") != "fp8":
        return None, config
    block = quantization.get("weight_block_size")
    if not isinstance(block, list) or len(block) != 2:
        raise SpecdecError(
            f"{name} has a weight_block_size of {block!r:.60}: FP8 is supported only in blocks, such as [128, 128]."
        )
    rows, columns = (checks.integer("weight_block_size", size, 1, 2**24) for size in block)
    plain = {key: value for key, value in config.items() if key not in ("quantization_config", "torch_dtype")}
    return (rows, columns), plain | {"dtype": "bfloat16"}


def expanded(name: str, stored: Mapping[str, Stored], block: Block) -> dict[str, Stored]:
    """`stored`, with each FP8 matrix and its scales as one tensor that is expanded when it is read."""
    tensors = dict(stored)
    for key, matrix in stored.items():
        if matrix.dtype != "F8_E4M3" or len(matrix.shape) < 2:
            continue
        if (scales := tensors.pop(key + _SCALE, None)) is None:
            raise SpecdecError(f"{name} is missing the tensor {key}{_SCALE}.")
        shape = (*matrix.shape[:-2], *(-(-size // step) for size, step in zip(matrix.shape[-2:], block, strict=True)))
        if scales.shape != shape or not scales.is_float:
            raise SpecdecError(
                f"{key}{_SCALE} in {name} is {scales.dtype} of shape {scales.shape}, but blocks of {block} call for "
                f"floats of shape {shape}."
            )
        read = partial(_read, matrix, scales, block)
        tensors[key] = Stored(matrix.shape, "F32", partial(read, tuple(slice(0, size) for size in matrix.shape)), read)
    return tensors


def _read(matrix: Stored, scales: Stored, block: Block, index: Index) -> Tensor:
    """A part may start and end inside a block, and so may the matrix itself."""
    rows, columns = (torch.arange(run.start, run.stop) // step for run, step in zip(index[-2:], block, strict=True))
    by_column = scales.read()[index[:-2]].float()[..., columns]
    values, (blocks, counts) = matrix.part(index).float(), rows.unique_consecutive(return_counts=True)
    for at, band in zip(blocks.tolist(), values.split(counts.tolist(), -2), strict=True):
        band.mul_(by_column[..., at, None, :])
    return values
