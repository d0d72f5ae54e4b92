"""Kernels for blocks, trees and candidates that declare the feature and get it wrong."""

from dataclasses import replace

import pytest
import torch

import hal
from hal.ops.features import FEATURES
from hal_cpu.backend import CpuBackend
from tests.support.kit import failures, with_kernel

OPS = hal.Ops()


def always_causal(*arguments, **mask):
    return OPS.attention(*arguments)


def window_only_looks_back(queries, cache, batch, scale, window=None, *, bidirectional=False):
    """Each row is the last token of a call of its own, whose window takes in all the later keys."""
    rows, last = queries.unflatten(0, (-1, batch.width)), replace(batch, width=1)
    parts = [OPS.attention(rows[:, at], cache, last, scale, window + batch.width - 1 - at) for at in range(batch.width)]
    return torch.stack(parts, 1).flatten(0, 1)


def mask_no_wider_than_the_call(queries, cache, batch, *arguments, tree):
    return OPS.attention(queries, cache, batch, *arguments, tree=tree[..., -batch.width :])


def first_requests_mask_for_all(*arguments, tree):
    return OPS.attention(*arguments, tree=tree[:1].expand_as(tree))


def mask_of_64_bits(*arguments, tree):
    return OPS.attention(*arguments, tree=tree | (torch.arange(tree.shape[2]) >= 64).expand_as(tree).tril())


def window_of_the_root_for_all(queries, cache, batch, scale, window, *, tree):
    rows, single = queries.unflatten(0, (-1, batch.width)), replace(batch, width=1)
    parts = [
        OPS.attention(rows[:, at], cache, single, scale, window + int(marks[0].sum()) - 1, tree=marks[:, None])
        for at, marks in enumerate(tree.unbind(1))
    ]
    return torch.stack(parts, 1).flatten(0, 1)


def latent_mask_ignored(*arguments, tree):
    return OPS.latent_attention(*arguments)


def noise_by_row(*arguments, tree):
    return OPS.sample(*arguments)


def penalties_count_siblings(*arguments, tree):
    """As many pending tokens as the row's depth, but the first ones."""
    return OPS.sample(*arguments, tree=torch.arange(tree.shape[2]) < tree.sum(2, keepdim=True))


def moved_last_to_first(pages, sources, destinations):
    for at in reversed(range(sources.shape[1])):
        OPS.move_entries(pages, sources[:, at, None], destinations[:, at, None])


def only_64_tensors(pages, *slots):
    OPS.move_entries(pages[:64], *slots)


def slots_of_16_bits(pages, sources, destinations):
    OPS.move_entries(pages, sources % 2**16, destinations % 2**16)


def best_of_each_tile(logits, count):
    tiles = torch.nn.functional.pad(logits, (0, -logits.shape[1] % 64), value=-torch.inf).unflatten(1, (-1, 64))
    return OPS.top_logits(tiles.masked_fill(tiles < tiles.amax(2, keepdim=True), -torch.inf).flatten(1), count)


def columns_found_by_value(logits, count):
    values, _ = OPS.top_logits(logits, count)
    return values, (logits[:, None] == values[..., None]).int().argmax(2)


def winners_masked_with_minus_infinity(logits, count):
    left, columns = logits.clone(), []
    for _ in range(count):
        columns.append(left.argmax(1, keepdim=True))
        left.scatter_(1, columns[-1], -torch.inf)
    return OPS.top_logits(logits, count)[0], torch.cat(columns, 1)


def ahead_ignored(*arguments):
    return OPS.sampling_scores(*arguments[:-1])


def one_noise_for_all_levels(logits, *arguments):
    return OPS.sampling_scores(logits.flatten(1, 2)[:, None], *arguments).view(logits.shape)


def greedy_rows_filtered(logits, state, *arguments):
    return OPS.sampling_scores(logits, replace(state, temperature=state.temperature + 1e-9), *arguments)


def top_p_ignored(logits, state, *arguments):
    return OPS.sampling_scores(logits, replace(state, top_p=torch.ones_like(state.top_p)), *arguments)


def parents_ignored(tokens, logprobs, nodes):
    return OPS.best_first(tokens, logprobs[:, :, :1], nodes)


def last_of_equal_candidates(tokens, logprobs, nodes):
    order = torch.arange(tokens.shape[2]) * 2**-10
    return OPS.best_first(tokens, logprobs + order - order[-1], nodes)


def nan_as_the_highest(tokens, logprobs, nodes):
    return OPS.best_first(tokens, logprobs.nan_to_num(0), nodes)


@pytest.mark.parametrize(
    ("op", "kernel", "words", "complaint"),
    [
        ("attention", always_causal, "bidirectional-padded bfloat16", "The output of request"),
        ("attention", always_causal, "real-bidirectional-65 bfloat16", "The output of request"),
        ("attention", always_causal, "tree-fp8/ bfloat16", "The output differs"),
        ("attention", window_only_looks_back, "bidirectional-narrow-window bfloat16", "The output of request"),
        ("attention", mask_no_wider_than_the_call, "/attention/tree-wide-span bfloat16", "The output of request"),
        ("attention", mask_no_wider_than_the_call, "real-tree-wide-span bfloat16", "The output of request"),
        ("attention", first_requests_mask_for_all, "/attention/tree-padded bfloat16", "request 1"),
        ("attention", mask_of_64_bits, "tree-70-nodes bfloat16", "The output of request"),
        ("attention", window_of_the_root_for_all, "/tree-window/ bfloat16", "The output of request"),
        ("latent_attention", latent_mask_ignored, "latent_attention/tree-padded bfloat16", "The output of request"),
        ("sample", noise_by_row, "tree-noise", "The choice of tokens"),
        ("sample", penalties_count_siblings, "tree-penalties", "The choice of tokens"),
        ("move_entries", moved_last_to_first, "mixed-pages float32", "Tensor 0"),
        ("move_entries", only_64_tensors, "real-36-layers bfloat16", "Tensor 64"),
        ("move_entries", slots_of_16_bits, "move_entries/real-far-slots bfloat16", "Tensor 0"),
        ("top_logits", best_of_each_tile, "top_logits/sorted float32", "The highest logits"),
        ("top_logits", columns_found_by_value, "top_logits/ties float32", "same column twice"),
        ("top_logits", winners_masked_with_minus_infinity, "top_logits/nan float32", "same column twice"),
        ("sampling_scores", ahead_ignored, "sampling_scores/ahead float32", "is dropped"),
        ("sampling_scores", one_noise_for_all_levels, "sampling_scores/filters float32", "The score"),
        ("sampling_scores", greedy_rows_filtered, "sampling_scores/greedy float32", "is dropped"),
        ("sampling_scores", top_p_ignored, "sampling_scores/filters float32", "is dropped"),
        ("best_first", parents_ignored, "by-parent !float64", "The choice of tokens"),
        ("best_first", last_of_equal_candidates, "best_first/ties", "The choice of tokens"),
        ("best_first", nan_as_the_highest, "best_first/nan", "The choice of tokens"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_a_wrong_kernel_is_caught(op, kernel, words, complaint):
    (found,) = failures(with_kernel(op, hal.supports(*FEATURES)(kernel)), words).values()
    assert complaint in found


@pytest.mark.parametrize(
    ("op", "words"), [("attention", "graphs/lengths/tree !window !latent"), ("sample", "graphs/replay/sample-tree")]
)
def test_a_mask_frozen_at_capture_is_caught(op, words):
    first = []

    def frozen(*arguments, tree):
        first.append(first[0] if first else tree.clone())
        return getattr(OPS, op)(*arguments, tree=first[0])

    broken = type("Broken", (CpuBackend,), {"ops": with_kernel(op, hal.supports("tree")(frozen)).ops})
    (found,) = failures(broken, words).values()
    assert "The replay's" in found
