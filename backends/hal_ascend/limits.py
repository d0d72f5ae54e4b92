"""What A2 and A3 chips can run, and how a workload is fitted to that."""

from dataclasses import replace

import torch

import hal

MAX_EXPERTS = 1024
MAX_INT8_SIDE = 65535  # a weight's inputs, and its outputs
DTYPES = (torch.bfloat16, torch.float16)
BLOCK_SIZE = 128
MAX_HEADS = 256
MAX_HEADS_PER_KV_HEAD = 64
MAX_DRAFT_TOKENS = 15
MAX_REQUESTS = 4096
MAX_MODEL_LEN = 262144 - BLOCK_SIZE  # drafts run a little past the end of the context
# A graph takes at least one of the device's 1984 streams, and an attention call in it one of 65536 events.
# The runtime needs some of each.
MAX_GRAPHS = 1800
MAX_EVENTS = 64000


def settled_dtype(dtype: torch.dtype) -> torch.dtype:
    return dtype if dtype in DTYPES else torch.bfloat16


def settle(workload: hal.Workload, max_graphs: int, cuts: int) -> hal.Workload:
    """`cuts` of each size's attention calls run between graph pieces after all."""
    return replace(
        workload,
        dtype=settled_dtype(workload.dtype),
        block_size=BLOCK_SIZE,
        draft_tokens=min(workload.draft_tokens, MAX_DRAFT_TOKENS),
        max_model_len=min(workload.max_model_len, MAX_MODEL_LEN),
        max_num_seqs=min(workload.max_num_seqs, MAX_REQUESTS),
        graph_sizes=_graph_sizes(workload, max_graphs, cuts),
    )


def check_heads(heads: int, kv_heads: int) -> None:
    if heads > MAX_HEADS:
        fault = f"{heads} heads: it takes up to {MAX_HEADS}"
    elif heads % kv_heads or heads // kv_heads > MAX_HEADS_PER_KV_HEAD:
        fault = f"{heads} heads on {kv_heads} KV heads: it takes whole groups of up to {MAX_HEADS_PER_KV_HEAD}"
    else:
        return
    raise hal.HalError(f"Ascend's attention kernel cannot run {fault}. Use another model or another backend.")


def _graph_sizes(workload: hal.Workload, max_graphs: int, cuts: int) -> int:
    sizes = workload.graph_sizes
    for need, budget, what in (
        (workload.graphs_per_size + cuts, max_graphs, "graphs (the backend option max_graphs)"),
        (workload.attention_calls_per_size - cuts, MAX_EVENTS, "events, one for each attention call in a graph"),
    ):
        if sizes and need > budget:
            raise hal.HalError(
                f"One capture size needs {need} {what}, and the device's limit is {budget}. "
                "Draft fewer tokens, or use graph mode 'none' or another that records fewer graphs."
            )
        sizes = min(sizes, budget // need) if need else sizes
    return sizes
