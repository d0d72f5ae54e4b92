import pytest
import torch

import hal


@pytest.fixture
def registry():
    return hal.GraphRegistry(hal.Backend())


def test_a_write_pads_over_what_a_larger_batch_left(registry):
    slots = registry.buffer("slots", (6,), torch.int64, pad=9)
    assert slots.tensor.tolist() == [9] * 6
    view = slots.view(4)
    slots.write([1, 2, 3, 4], 4)
    slots.write(torch.tensor([7]), 4)
    assert view.tolist() == [7, 9, 9, 9]


def test_the_batch_may_be_the_last_dimension(registry):
    positions = registry.buffer("positions", (3, 8), torch.int64, dim=-1, per_token=True)
    positions.write([[1, 2], [3, 4], [5, 6]], 4)
    assert positions.view(4).tolist() == [[1, 2, 0, 0], [3, 4, 0, 0], [5, 6, 0, 0]]
    assert positions.view(2).shape == (3, 2)
    with pytest.raises(hal.HalError, match="do not fit"):
        positions.write([[1, 3, 5], [2, 4, 6]], 4)


@pytest.mark.parametrize("values", [[[1, 2]] * 3, [[1]], [1, 2], [[[1, 2]]], [[1, 2], [3]]])
def test_values_of_another_shape_are_refused(registry, values):
    table = registry.buffer("table", (4, 2), torch.int32)
    with pytest.raises(hal.HalError, match="do not fit buffer 'table'"):
        table.write(values, 2)
    assert not table.tensor.any()


@pytest.mark.parametrize("size", [-1, 5])
def test_a_view_never_comes_up_short(registry, size):
    with pytest.raises(hal.HalError, match=f"holds 4 along its batch dimension, not {size}"):
        registry.buffer("slots", (4,), torch.int64).view(size)


def test_there_is_one_buffer_of_each_name(registry):
    first = registry.buffer("slots", (4,), torch.int64)
    assert registry.buffer("slots", (4,), torch.int64) is first
    registry.buffer("positions", (3, 8), torch.int32, dim=1)
    assert registry.static_buffer_bytes == 4 * 8 + 24 * 4
    with pytest.raises(hal.HalError, match="already exists"):
        registry.buffer("slots", (8,), torch.int64)


def test_a_host_buffer_is_pinned_and_stays_off_the_device():
    class Device(hal.Backend):
        device = torch.device("meta")

        def pin(self, host):
            self.pinned = host.clone()
            return self.pinned

    backend = Device()
    registry = hal.GraphRegistry(backend)
    registry.buffer("mirror", (2,), torch.int64, host=True).write([5], 2)
    assert backend.pinned.tolist() == [5, 0]
    assert registry.buffer("lengths", (2,), torch.int64).tensor.is_meta


@pytest.mark.parametrize(("dtype", "poison"), [(torch.float32, torch.nan), (torch.int32, 2**30), (torch.int8, 127)])
def test_a_sanitizing_backend_poisons_past_the_padded_size(dtype, poison):
    buffer = hal.GraphRegistry(hal.load_backend("cpu", sanitize=True)).buffer("x", (3, 4), dtype, dim=1)
    buffer.write([[1]] * 3, 2)
    torch.testing.assert_close(buffer.tensor, torch.tensor([[1, 0, poison, poison]] * 3, dtype=dtype), equal_nan=True)
