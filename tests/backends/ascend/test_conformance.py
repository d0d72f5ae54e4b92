"""The kit's op and graph cases on the emulator."""

from functools import partial

import pytest

import hal
from hal.conformance import CASES, Status, select

create = partial(hal.load_backend, "ascend")
UNSUPPORTED = ("/float32", "/float64", "/overlapped", "head-512")
UNDECLARED = {"ragged", "fp8_cache", "quantized_rows", "tree", "latent_tree"}
NAMES = {case.name for case in CASES}
# At real sizes one dtype will do.
CHOSEN = [case for case in CASES if "/real-" not in case.name or f"{case.name}/bfloat16" not in NAMES]


@pytest.mark.slow
@pytest.mark.parametrize("case", CHOSEN, ids=lambda case: case.name)
def test_the_backend_conforms(npu, case):
    result = case.run(create)
    lacking = any(word in case.name for word in UNSUPPORTED) or UNDECLARED & set(case.features)
    lacking = lacking or ("quantized" in case.features and "w8a8" not in case.name)
    expected = Status.UNSUPPORTED if lacking else Status.PASSED
    assert result.status is expected, result.trace or result.detail
    assert npu.ai_cpu_ops == []


@pytest.mark.parametrize("case", select(CASES, "w8a8 float16 !real- !quantized_rows"), ids=lambda case: case.name)
def test_int8_conforms_where_the_kernels_pass_over_a_nan(npu, case):
    npu.drops_nan = True
    result = case.run(create)
    assert result.status is Status.PASSED, result.trace or result.detail
    assert npu.ai_cpu_ops == []


@pytest.mark.slow
@pytest.mark.parametrize("case", select(CASES, "own-state bfloat16"), ids=lambda case: case.name)
def test_a_bfloat16_state_conforms(npu, case):
    result = case.run(partial(create, state_dtype="bfloat16"))
    assert result.status is Status.PASSED, result.trace or result.detail
    assert npu.ai_cpu_ops == []
