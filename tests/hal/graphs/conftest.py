import pytest

import hal
from examples.acme.hal_acme import Acme
from tests.support.npu import emulated


@pytest.fixture(params=["chosen", "sanitized", "ascend-emulator", "acme"])
def any_backend(request, backend_name):
    """The backend under test, and each other way of recording that runs on a CPU."""
    if request.param == "ascend-emulator":
        with emulated():
            yield hal.load_backend("ascend")
    elif request.param == "acme":
        yield Acme()
    else:
        yield hal.load_backend(backend_name) if request.param == "chosen" else hal.load_backend("cpu", sanitize=True)
