import shutil
from functools import cache

import pytest

from tests.support import models, quantized


@pytest.fixture(scope="session")
def source(tmp_path_factory):
    """A Qwen2, for its biases."""
    return models.make_model(tmp_path_factory.mktemp("source"), "qwen2", **quantized.SIZES, num_hidden_layers=1)


@pytest.fixture(scope="session")
def written(source, tmp_path_factory):
    """A format's folder and its plain twin, which are not to be edited."""
    return cache(lambda format: quantized.quantize(source, tmp_path_factory.mktemp(format), format))


@pytest.fixture
def copy_of(written, tmp_path):
    return lambda format: shutil.copytree(written(format)[0], tmp_path / format)
