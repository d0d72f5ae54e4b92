import re
from dataclasses import replace

import pytest

from specdec.models.checkpoint.formats.base import Format
from specdec.models.checkpoint.tensors import Stored
from specdec.models.matrices.quantizers import quantize


@pytest.fixture
def store_as(monkeypatch):
    """`store_as({pattern: scheme})` makes plain checkpoints pass for ones whose matching matrices are quantized so.

    The first match counts. With `expanded`, they pass for plain ones that hold the same values.
    """
    tensors = Format.tensors

    def quantized(stored, scheme):
        codes = quantize(stored.read(), scheme)
        if scheme.offsets:
            codes = codes._replace(offsets=codes.scales.flip(-1) / 2)
        return Stored.quantized(stored.shape, scheme, lambda: codes)

    def store(schemes, expanded=False):
        def changed(name, stored):
            scheme = next((scheme for pattern, scheme in schemes.items() if re.search(pattern, name)), None)
            if scheme is None or len(stored.shape) < 2:
                return stored
            return replace(quantized(stored, scheme), codes=None) if expanded else quantized(stored, scheme)

        monkeypatch.setattr(Format, "tensors", lambda self: {n: changed(n, each) for n, each in tensors(self).items()})

    return store
