"""The reference ops against implementations that share no code with them."""

import pytest
import torch
from torch.testing import assert_close

import hal
from hal.ops import reference

ops = hal.Ops()
HEADS, KV_HEADS, SIZE, BLOCK = 4, 2, 8, 4


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def randn(*shape):
    return torch.randn(shape, dtype=torch.float64)


def normed(x, norm):
    return torch.nn.functional.rms_norm(x, x.shape[-1:], norm.weight, norm.eps)


@pytest.mark.parametrize("fused", [False, True])
def test_linear(fused):
    x, weight, bias, residual, norm = randn(3, 5), randn(8, 5), randn(8), randn(3, 4), hal.Norm(randn(5), 0.1)
    if fused:
        y = normed(x, norm) @ weight.T + bias
        expected = y[:, :4] / (1 + (-y[:, :4]).exp()) * y[:, 4:] + residual
        assert_close(ops.linear(x, ops.pack(hal.Linear(weight, bias, norm, gated=True)), residual), expected)
    else:
        assert_close(ops.linear(x, ops.pack(hal.Linear(weight))), x @ weight.T)


def test_the_norm_does_not_overflow_in_float16():
    x = torch.full((1, 4), 1000, dtype=torch.float16)
    assert_close(ops.rms_norm(x, hal.Norm(torch.ones(4).half(), 1e-6)), torch.ones(1, 4).half())


@pytest.mark.parametrize("turning", [SIZE, 4])
@pytest.mark.parametrize("with_norms", [False, True])
def test_rope_cache_is_a_complex_product_and_writes_only_its_slots(turning, with_norms):
    queries, keys, values = randn(3, HEADS, SIZE), randn(3, KV_HEADS, SIZE), randn(3, KV_HEADS, SIZE)
    angles, half, slots = torch.randn(3, turning // 2), turning // 2, torch.tensor([11, 4, 7])
    norms = (hal.Norm(randn(SIZE), 0.1), hal.Norm(randn(SIZE), 0.2)) if with_norms else None
    cache = ops.new_cache((3, BLOCK, KV_HEADS, SIZE), torch.float64, torch.device("cpu"))

    def turned(heads, which):
        heads = normed(heads, norms[which]) if norms else heads
        pairs = torch.complex(heads[..., :half], heads[..., half:turning])
        pairs = pairs * torch.complex(angles.cos(), angles.sin())[:, None]
        return torch.cat([pairs.real, pairs.imag, heads[..., turning:]], -1)

    qkv, rotary = torch.cat([queries, keys, values], 1).flatten(1), torch.cat([angles.cos(), angles.sin()], 1)
    assert_close(ops.rope_cache(qkv, rotary, cache, hal.Batch(3, None, None, slots), norms), turned(queries, 0))
    for pages, written in ((cache.keys, turned(keys, 1)), (cache.values, values)):
        assert_close(pages.flatten(0, 1), pages.new_zeros(12, KV_HEADS, SIZE).index_copy(0, slots, written))


@pytest.mark.parametrize("window", [None, 1, 5])
@pytest.mark.parametrize(("width", "scores_at_once"), [(1, 2**25), (3, 2**25), (3, 1)])
def test_attention_token_by_token(monkeypatch, window, width, scores_at_once):
    monkeypatch.setattr("hal.ops.topics.attention.SCORES_AT_ONCE", scores_at_once)
    lengths, table = [3, 12, 5], [[4, 0, 0], [6, 1, 3], [5, 2, 0]]
    cache = hal.KVCache(*(randn(7, BLOCK, KV_HEADS, SIZE).fill_(torch.nan) for _ in range(2)))
    queries, expected = randn(3, width, HEADS, SIZE), randn(3, width, HEADS, SIZE)
    for request, length in enumerate(lengths):
        keys, values = randn(length, KV_HEADS, SIZE), randn(length, KV_HEADS, SIZE)
        for at in range(length):
            where = table[request][at // BLOCK], at % BLOCK
            cache.keys[where], cache.values[where] = keys[at], values[at]
        for token, end in enumerate(range(length - width + 1, length + 1)):
            seen = slice(max(0, end - (window or end)), end)
            for head in range(HEADS):
                shared = head // (HEADS // KV_HEADS)
                weights = (keys[seen, shared] @ queries[request, token, head] * 0.3).softmax(0)
                expected[request, token, head] = weights @ values[seen, shared]
    batch = hal.Batch(width, torch.tensor(table).int(), torch.tensor(lengths).int(), None)
    assert_close(ops.attention(queries.flatten(0, 1), cache, batch, 0.3, window), expected.view(3 * width, -1))


def naive_lookup(tokens, count, shortest, longest):
    for size in range(longest, shortest - 1, -1):
        for end in range(len(tokens) - 1, size - 1, -1):
            if tokens[end - size : end] == tokens[-size:]:
                return (tokens[end:] * count)[:count], count
    return tokens[-1:] * count, 0


@pytest.mark.parametrize(("count", "shortest", "longest"), [(1, 1, 1), (4, 1, 3), (7, 2, 5), (3, 4, 4)])
def test_lookup_against_a_loop(count, shortest, longest):
    tokens, lengths, slots = torch.randint(3, (200, 24)), torch.randint(1, 25, (200,)), torch.randperm(200)
    drafts, counts = ops.lookup(tokens, lengths, slots, count, shortest, longest)
    expected = [naive_lookup(tokens[slot, : lengths[slot]].tolist(), count, shortest, longest) for slot in slots]
    assert list(zip(drafts.tolist(), counts.tolist(), strict=True)) == expected
    assert set(counts.tolist()) == {0, count}


def test_host_lengths_follow_the_mirror():
    batch = hal.Batch(1, None, None, None, torch.tensor([3, 5]), mirror_offset=2)
    batch.mirror.add_(1)
    assert batch.host_lengths() == [6, 8]
    with pytest.raises(hal.HalError, match="no host lengths"):
        hal.Batch(1, None, None, None).host_lengths()


def test_interceptions_nest_and_unwind():
    own, x = hal.Ops(), torch.zeros(1, 2)
    with reference.intercept(own, ["swiglu"], lambda kernel, x: kernel(x) + 1):
        with reference.intercept(own, ["swiglu"], lambda kernel, x: kernel(x) * 10):
            assert own.swiglu(x).item() == 10
        assert own.swiglu(x).item() == 1
    assert own.swiglu(x).item() == 0
