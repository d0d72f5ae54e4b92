"""Time a whole decoder pass through the CUDA backend's ops, in one graph, against the bandwidth floor.

    python benchmarks/cuda_kernels.py

The weights are random and have real models' shapes. A pass ends with the sampler and has no host work.
"""

import statistics
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch

import hal

BLOCK_SIZE, MAX_MODEL_LEN, VOCABULARY = 16, 131072, 128256


class Shape(NamedTuple):
    hidden: int
    mlp: int
    layers: int
    heads: int
    kv_heads: int
    head_size: int


SHAPES = {"Llama-3.1-8B": Shape(4096, 14336, 32, 32, 8, 128), "Llama-3.2-1B": Shape(2048, 8192, 16, 32, 8, 64)}
LOADS = [(1, 1, 384), (1, 4, 384), (1, 4, 32768), (4, 4, 1024), (8, 4, 1024), (32, 4, 1024)]  # requests, width, context


def randn(*shape: int, scale: float = 1) -> torch.Tensor:
    return torch.empty(shape, dtype=torch.bfloat16, device="cuda").normal_(0, scale)


class Model:
    def __init__(self, ops: hal.Ops, shape: Shape, cached_tokens: int = 33024) -> None:
        hidden, mlp, layers, heads, kv_heads, size = self.shape = shape
        self.ops, self.norm = ops, hal.Norm(1 + randn(hidden, scale=0.02), 1e-5)

        def linear(rows: int, inputs: int, norm: hal.Norm | None = None, gated: bool = False) -> hal.Linear:
            return ops.pack(hal.Linear(randn(rows, inputs, scale=0.02), None, norm, gated))

        self.layers = [
            (
                linear((heads + 2 * kv_heads) * size, hidden, self.norm),
                linear(hidden, heads * size),
                linear(2 * mlp, hidden, self.norm, gated=True),
                linear(hidden, mlp),
            )
            for _ in range(layers)
        ]
        self.head = linear(VOCABULARY, hidden)
        pages = cached_tokens // BLOCK_SIZE, BLOCK_SIZE, kv_heads, size
        self.caches = [hal.KVCache(randn(*pages), randn(*pages)) for _ in range(layers)]

    def bytes_read(self, context_tokens: int) -> int:
        weights = sum(each.weight.nbytes for layer in [*self.layers, [self.head]] for each in layer)
        return weights + context_tokens * len(self.caches) * 2 * self.caches[0].keys[0, 0].nbytes

    def step(self, requests: int, width: int, context: int, **options: float) -> Callable[[], torch.Tensor]:
        ops, size, tokens = self.ops, self.shape.head_size, requests * width
        batch, state = batch_of(requests, width, context), sampling_state(requests, **options)
        embedded, rotary = randn(tokens, self.shape.hidden), randn(tokens, size, scale=0.7).float()
        slots = torch.arange(requests, device="cuda")
        pending = slots.new_zeros(requests, width - 1)

        def run() -> torch.Tensor:
            x = embedded
            for (qkv, out, gate_up, down), cache in zip(self.layers, self.caches, strict=True):
                queries = ops.rope_cache(ops.linear(x, qkv), rotary, cache, batch)
                x = ops.linear(ops.attention(queries, cache, batch, size**-0.5), out, x)
                x = ops.linear(ops.linear(x, gate_up), down, x)
            logits = ops.linear(ops.rms_norm(x, self.norm), self.head)
            return ops.sample(logits.view(requests, width, -1), state, slots, pending)

        return run


def batch_of(requests: int, width: int, context: int) -> hal.Batch:
    blocks = -(-context // BLOCK_SIZE)
    table = torch.zeros(requests, MAX_MODEL_LEN // BLOCK_SIZE, dtype=torch.int64)
    table[:, :blocks] = 1 + torch.randperm(requests * blocks).view(requests, blocks)
    index = torch.arange(context - width, context)
    slots = table[:, index // BLOCK_SIZE] * BLOCK_SIZE + index % BLOCK_SIZE
    return hal.Batch(width, table.int().cuda(), torch.full((requests,), context).int().cuda(), slots.flatten().cuda())


def sampling_state(slots: int, **options: float) -> hal.SamplingState:
    whole = dict.fromkeys(["lengths", "prompt_lengths", "min_tokens", "seed_low", "seed_high", "top_k"], 0)
    off = dict.fromkeys(["temperature", "min_p", "frequency_penalty", "presence_penalty"], 0.0)
    values = whole | off | {"top_p": 1.0, "repetition_penalty": 1.0} | options
    tables = {"counts": torch.int32, "flags": torch.int8, "bias": torch.float32}
    state = hal.SamplingState(
        **{name: torch.full((slots,), value, device="cuda") for name, value in values.items()},
        **{name: torch.zeros(slots, VOCABULARY, dtype=dtype, device="cuda") for name, dtype in tables.items()},
    )
    state.seed_low.random_(2**32)
    return state


def milliseconds(backend: hal.Backend, fn: Callable[[], object], repeats: int = 20) -> float:
    """The median time of `fn` as a graph."""
    graph = backend.capture(fn)
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(repeats + 1)]
    for mark in marks:
        graph.replay()
        mark.record()
    backend.fence()()
    graph.close()
    return statistics.median(map(torch.cuda.Event.elapsed_time, marks, marks[1:]))


def bytes_per_millisecond(backend: hal.Backend) -> float:
    data = torch.rand(2**30, device="cuda")
    return data.nbytes / milliseconds(backend, data.sum)


@torch.inference_mode()
def main() -> None:
    backend = hal.load_backend("cuda")
    bandwidth, timed = bytes_per_millisecond(backend), partial(milliseconds, backend)
    print(f"{torch.cuda.get_device_name()}, reading {bandwidth / 1e9:.2f} TB/s")
    for name, shape in SHAPES.items():
        model = Model(backend.ops, shape)
        for requests, width, context in LOADS:
            greedy = timed(model.step(requests, width, context))
            sampled = timed(model.step(requests, width, context, temperature=0.8, top_p=0.95))
            floor = model.bytes_read(requests * context) / bandwidth
            print(
                f"{name}, {requests} x {width} tokens, context {context}: "
                f"{greedy:.3f} ms = {greedy / floor:.3f} x floor; with top-p {sampled:.3f} ms"
            )


if __name__ == "__main__":
    main()
