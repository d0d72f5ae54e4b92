from contextlib import ExitStack

import pytest

from specdec import LLM


@pytest.fixture(scope="session")
def server(tiny, tiny_draft, backend_name):
    """A shared server, with a drafter. Tests that steer or break the engine use `make_server`."""
    from tests.support.server import serving

    drafter = {"model": str(tiny_draft), "num_speculative_tokens": 3}
    options = {"backend": backend_name, "dtype": "float32", "max_num_seqs": 8, "memory_utilization": 0.5}
    with LLM(tiny, speculative_config=drafter, **options) as llm, serving(llm, max_body_bytes=2**18) as server:
        yield server


@pytest.fixture
def make_server(make_llm, tiny):
    from tests.support.server import serving

    def make(model=tiny, engine=None, **options):
        return stack.enter_context(serving(make_llm(model, sanitize=False, **engine or {}), **options))

    with ExitStack() as stack:
        yield make
