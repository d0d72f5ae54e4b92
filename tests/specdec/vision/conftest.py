from functools import cache

import pytest

from tests.support import vision


@pytest.fixture(scope="session")
def seeing(tmp_path_factory):
    """A family's tiny checkpoint and its oracle."""

    @cache
    def seeing(family="qwen2_5_vl"):
        folder = vision.make_vision(tmp_path_factory.mktemp(family), family)
        return folder, vision.Oracle(folder)

    return seeing
