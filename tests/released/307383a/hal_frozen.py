"""A vendor's plugin as it could be written against 307383a. Never edit it: it stands for code that we cannot reach.

It overrides every hook and every op, with layouts of its own. A new argument raises TypeError here. A new field,
which a real plugin would ignore in silence, raises too if it is in use.
"""

import dataclasses
from collections import Counter

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import hal

FIELDS = {
    hal.Norm: "weight eps",
    hal.Linear: "weight bias norm gated",
    hal.Router: "weight count renormalise bias groups kept_groups scale",
    hal.Experts: "gate_up down",
    hal.Conv: "weight bias",
    hal.StateSpace: "norms step_weight step_bias rates skip",
    hal.DeltaRule: "step_bias rates norm",
    hal.KVCache: "keys values",
    hal.Batch: "width block_table lengths cache_slots mirror mirror_offset",
    hal.SamplingState: "lengths prompt_lengths min_tokens seed_low seed_high top_k temperature top_p min_p "
    "repetition_penalty frequency_penalty presence_penalty counts flags bias",
}
ARITHMETIC = hal.Ops()  # does the sums, once the layouts have been undone
calls = Counter()


def check(op, *given):
    calls[op] += 1
    check_known(given)


def check_known(value):
    if isinstance(value, tuple):
        for each in value:
            check_known(each)
    elif type(value) in FIELDS:
        for field in dataclasses.fields(value):
            if field.name in FIELDS[type(value)].split():
                check_known(getattr(value, field.name))
            elif getattr(value, field.name) is not field.default:
                raise TypeError(f"{type(value).__name__}.{field.name} is unknown to this plugin.")
    elif not isinstance(value, torch.Tensor | torch.dtype | torch.device | int | float | None):
        raise TypeError(f"{type(value).__name__} is unknown to this plugin.")


def scrambled(weight):
    """Its own inverse."""
    return -weight.flip(-1)


def padded_zeros(shape, dtype, device):
    """Each row is followed by a gap, which marks the tensor as this plugin's."""
    return torch.zeros(*shape[:-1], shape[-1] + 2, dtype=dtype, device=device)[..., :-2]


def check_own(*caches):
    if any(cache.stride(-2) != cache.shape[-1] + 2 for cache in caches):
        raise TypeError("This cache is not in the plugin's layout.")


class FrozenOps(hal.Ops):
    def pack(self, layer):
        check("pack", layer)
        return hal.Linear(scrambled(layer.weight), layer.bias, layer.norm, layer.gated)

    def pack_experts(self, layer):
        check("pack_experts", layer)
        return hal.Experts(scrambled(layer.gate_up), scrambled(layer.down))

    def new_cache(self, shape, dtype, device):
        check("new_cache", shape, dtype, device)
        return hal.KVCache(padded_zeros(shape, dtype, device), padded_zeros(shape, dtype, device))

    def new_latent_cache(self, shape, dtype, device):
        check("new_latent_cache", shape, dtype, device)
        return padded_zeros(shape, dtype, device)

    def exact(self):
        return None

    def linear(self, x, layer, residual=None):
        check("linear", x, layer, residual)
        return ARITHMETIC.linear(x, hal.Linear(scrambled(layer.weight), layer.bias, layer.norm, layer.gated), residual)

    def rms_norm(self, x, norm):
        check("rms_norm", x, norm)
        return ARITHMETIC.rms_norm(x, norm)

    def swiglu(self, x):
        check("swiglu", x)
        return ARITHMETIC.swiglu(x)

    def rope_cache(self, qkv, rotary, cache, batch, norms=None):
        check("rope_cache", qkv, rotary, cache, batch, norms)
        check_own(cache.keys, cache.values)
        return ARITHMETIC.rope_cache(qkv, rotary, cache, batch, norms)

    def attention(self, queries, cache, batch, scale, window=None):
        check("attention", queries, cache, batch, scale, window)
        check_own(cache.keys, cache.values)
        lengths = torch.tensor(batch.host_lengths(), dtype=torch.int32)
        rebuilt = hal.Batch(batch.width, batch.block_table, lengths, batch.cache_slots)
        return ARITHMETIC.attention(queries, cache, rebuilt, scale, window)

    def latent_cache(self, queries, rows, rotary, norm, cache, batch):
        check("latent_cache", queries, rows, rotary, norm, cache, batch)
        check_own(cache)
        return ARITHMETIC.latent_cache(queries, rows, rotary, norm, cache, batch)

    def latent_attention(self, absorbed, turned, cache, batch, scale):
        check("latent_attention", absorbed, turned, cache, batch, scale)
        check_own(cache)
        return ARITHMETIC.latent_attention(absorbed, turned, cache, batch, scale)

    def conv(self, x, layer, state, slots, kept):
        check("conv", x, layer, state, slots, kept)
        return ARITHMETIC.conv(x, layer, state, slots, kept)

    def selective_scan(self, x, gate, selection, layer, state, slots, kept):
        check("selective_scan", x, gate, selection, layer, state, slots, kept)
        return ARITHMETIC.selective_scan(x, gate, selection, layer, state, slots, kept)

    def gated_delta(self, qkv, gates, layer, state, slots, kept):
        check("gated_delta", qkv, gates, layer, state, slots, kept)
        return ARITHMETIC.gated_delta(qkv, gates, layer, state, slots, kept)

    def route(self, x, router):
        check("route", x, router)
        return ARITHMETIC.route(x, router)

    def experts(self, x, layer, chosen, shares, residual=None):
        check("experts", x, layer, chosen, shares, residual)
        plain = hal.Experts(scrambled(layer.gate_up), scrambled(layer.down))
        return ARITHMETIC.experts(x, plain, chosen, shares, residual)

    def sample(self, logits, state, slots, pending, vocabulary=None):
        check("sample", logits, state, slots, pending, vocabulary)
        return ARITHMETIC.sample(logits, state, slots, pending, vocabulary)

    def lookup(self, tokens, lengths, slots, count, shortest, longest):
        check("lookup", tokens, lengths, slots, count, shortest, longest)
        return ARITHMETIC.lookup(tokens, lengths, slots, count, shortest, longest)


class Tape(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.entries = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if isinstance(result, bool | int | float) and any(map(torch.is_tensor, args)):
            raise hal.CaptureError(f"{func} reads a tensor on the host.")
        self.entries.append((func, args, kwargs or {}, result))
        return result


class FrozenRecording(hal.Recording):
    def __init__(self):
        self.tape, self.taping = Tape(), False

    def begin(self):
        self.tape.__enter__()
        self.taping = True

    def end(self):
        self.taping = False
        self.tape.__exit__(None, None, None)

    def replay(self):
        with torch.inference_mode():
            for func, args, kwargs, result in self.tape.entries:
                for old, new in zip(tree_leaves(result), tree_leaves(func(*args, **kwargs)), strict=True):
                    if torch.is_tensor(old) and old.data_ptr() != new.data_ptr():
                        old.copy_(new)

    def close(self):
        if self.taping:
            self.end()
        self.tape.entries.clear()


class Frozen(hal.Backend):
    device = torch.device("cpu")
    capabilities = hal.Capabilities(
        dtypes=(torch.float64, torch.float32),
        uncapturable=frozenset({"attention"}),
        overlap=False,
        free_reads=False,
        lazy_capture=True,
        oversubscribed_blocks=False,
        poison=False,
        collective=None,
        max_num_seqs=4,
        max_num_batched_tokens=64,
    )

    def __init__(self):
        self.ops = FrozenOps()

    def memory(self):
        return hal.Memory(free=2**30, total=2**31)

    def pin(self, host):
        return host

    def fence(self):
        return lambda: None

    def settle(self, workload):
        """Built field by field, so a new one needs a default."""
        return hal.Workload(
            dtype=workload.dtype,
            block_size=8,
            draft_tokens=min(workload.draft_tokens, 4),
            max_model_len=workload.max_model_len,
            max_num_seqs=workload.max_num_seqs,
            graph_sizes=workload.graph_sizes,
            attention_shapes=workload.attention_shapes,
            graphs_per_size=workload.graphs_per_size,
            attention_calls_per_size=workload.attention_calls_per_size,
        )

    def record(self, params):
        params.record(list).append((params.graph_type, params.requests, params.tokens_per_request))
        return FrozenRecording()

    def capture(self, fn, params=None, eager_ops=()):
        return super().capture(fn, params, eager_ops)

    def close(self):
        pass


@hal.hookimpl
def hal_backends():
    return [hal.BackendInfo("frozen", 1, -100, lambda: None, Frozen)]
