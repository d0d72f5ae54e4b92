"""The dtypes that fused ops take."""

import torch

from tests.support.npu.errors import require

HALVES = (torch.float16, torch.bfloat16)
FLOATS = (*HALVES, torch.float32)


def one_dtype(allowed, *tensors):
    dtypes = {tensor.dtype for tensor in tensors}
    require(len(dtypes) == 1 and dtypes <= set(allowed), f"Expected one dtype of {allowed}, got {dtypes}.")
