from collections.abc import Iterator

import pytest

import hal
from tests.support.npu import Device, emulated


@pytest.fixture
def npu() -> Iterator[Device]:
    with emulated() as device:
        yield device


@pytest.fixture
def backend(npu: Device) -> hal.Backend:
    return hal.load_backend("ascend")
