"""The members that hal builds on a backend's own."""

import torch

import hal
from examples.acme.hal_acme import Acme


def test_upload_goes_through_pinned_memory():
    pinned = []

    class Pinning(hal.Backend):
        def pin(self, host):
            pinned.append(host.tolist())
            return host

    backend = Pinning()
    assert [backend.upload([[1, 2]]).dtype, backend.upload([0.5], torch.float16).dtype] == [torch.int64, torch.float16]
    assert pinned == [[[1, 2]], [0.5]]


def test_a_backend_has_graphs_if_it_records():
    assert (hal.Backend().has_graphs, Acme().has_graphs) == (False, True)


def test_a_plugin_may_have_its_own_attributes_of_these_names():
    class Older(Acme):
        def __init__(self):
            super().__init__()
            self.has_graphs, self.upload = False, "firmware.bin"

    backend, calls = Older(), []
    x = hal.Backend.upload(backend, [1, 2])
    graph = backend.capture(lambda: (calls.append(None), x + 1)[1])
    calls.clear()
    assert (graph.replay().tolist(), calls) == ([2, 3], [])
