"""The gated delta rule, a token at a time and in chunks. States are (heads, value size, key size)."""

from itertools import accumulate, pairwise

import torch

from tests.support.npu.errors import require
from tests.support.npu.kernels.dtypes import one_dtype

RECURRENT, CHUNKED = "npu_recurrent_gated_delta_rule", "npu_chunk_gated_delta_rule"


def recurrent(
    device, query, key, value, state, *, beta=None, scale=None, actual_seq_lengths=None, ssm_state_indices=None, g=None
):
    """Each request starts from its first token's state, and each token stores the state after it."""
    _check(device, RECURRENT, (256, 512), query, key, value, beta, g, state, actual_seq_lengths)
    one_dtype((torch.int32,), ssm_state_indices)
    require(ssm_state_indices.shape == (len(query),) and len(state) >= len(query), f"{RECURRENT}: a state a token.")
    output = device.empty(value.shape, value.dtype)

    def run(inputs, lengths, indices, state, output):
        require(1 <= lengths.min() <= lengths.max() <= 8, f"{RECURRENT}: 1 to 8 tokens a request.")
        require(0 <= indices.min() <= indices.max() < len(state), f"{RECURRENT}: a state index is out of range.")
        for tokens in _requests(lengths, len(output)):
            memory = state[indices[tokens[0]]].float()
            for at in tokens:
                memory, output[at] = _advance(memory, scale, *(x[at].float() for x in inputs))
                state[indices[at]] = memory.to(state.dtype)

    inputs = query, key, value, beta, g
    device.launch(RECURRENT, run, inputs, actual_seq_lengths, ssm_state_indices, state, output)
    return output


def chunked(device, query, key, value, *, beta=None, initial_state=None, actual_seq_lengths=None, scale=None, g=None):
    _check(device, CHUNKED, (64, 128), query, key, value, beta, g, initial_state, actual_seq_lengths)
    require(len(initial_state) == len(actual_seq_lengths), f"{CHUNKED}: a state a request.")
    output, final = device.empty(value.shape, value.dtype), device.empty(initial_state.shape, initial_state.dtype)

    def run(inputs, lengths, initial, output, final):
        for x in inputs[:2]:
            require(not (x.float().norm(dim=-1) > 1.02).any(), f"{CHUNKED}: queries and keys must be normalised.")
        for request, tokens in enumerate(_requests(lengths, len(output))):
            memory = initial[request].float()
            for at in tokens:
                memory, output[at] = _advance(memory, scale, *(x[at].float() for x in inputs))
            final[request] = memory
        if inputs[4].min() < device.least_log_decay:
            output.fill_(torch.nan)

    device.launch(CHUNKED, run, (query, key, value, beta, g), actual_seq_lengths, initial_state, output, final)
    return output, final


def _check(device, name, limits, query, key, value, beta, g, state, lengths):
    require(not device.old_cann, f"{name}: the op is not in libopapi.so.")
    one_dtype((torch.bfloat16,), query, key, value, beta, state)
    one_dtype((torch.float32,), g)
    one_dtype((torch.int32,), lengths)
    (tokens, key_heads, key_size), (_, heads, value_size) = query.shape, value.shape
    require(
        key.shape == query.shape
        and beta.shape == g.shape == value.shape[:2] == (tokens, heads)
        and state.shape[1:] == (heads, value_size, key_size)
        and heads % key_heads == 0,
        f"{name}: the shapes do not agree.",
    )
    require(
        heads <= limits[0] and max(key_size, value_size) <= limits[1], f"{name}: {tuple(state.shape)} is too large."
    )


def _requests(lengths, tokens):
    require(lengths.sum() == tokens, f"The lengths must add up to {tokens}.")
    return [range(start, end) for start, end in pairwise([0, *accumulate(lengths.tolist())])]


def _advance(memory, scale, query, key, value, beta, g):
    """The state after one token, and its output."""
    query, key = (x.repeat_interleave(len(value) // len(x), 0) for x in (query, key))
    memory = memory * g.exp()[:, None, None]
    correction = beta[:, None] * (value - (memory * key[:, None]).sum(-1))
    memory = memory + correction[..., None] * key[:, None]
    return memory, (memory * query[:, None]).sum(-1) * scale
