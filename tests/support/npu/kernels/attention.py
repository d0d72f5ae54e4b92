"""The fused attention op: paged, in layout TND, with sinks, and in its latent form."""

from functools import cache
from itertools import pairwise

import torch
from torch import Tensor

from tests.support.npu.errors import require
from tests.support.npu.kernels.dtypes import HALVES, one_dtype

NAME = "npu_fused_infer_attention_score"
V2 = f"{NAME}_v2"
_UNLIMITED = 2**31 - 1
_MOST_SCORES = 2**24  # computed at once


def checked_attention(
    device,
    query,
    key,
    value,
    *,
    atten_mask=None,
    actual_seq_lengths=None,
    actual_seq_lengths_kv=None,
    block_table=None,
    query_rope=None,
    key_rope=None,
    num_heads=1,
    scale=1.0,
    pre_tokens=_UNLIMITED,
    next_tokens=_UNLIMITED,
    input_layout="BSH",
    num_key_value_heads=0,
    sparse_mode=0,
    block_size=0,
    softmax_lse_flag=False,
):
    """The arguments of `_attend`, once they pass what the kernel checks on the host."""

    def need(condition: object, what: str) -> None:
        require(condition, f"aclnnFusedInferAttentionScore failed, error code is 561002: {what}.")

    latent = query_rope is not None or key_rope is not None
    layout = "TND_NTD" if latent else "TND"
    need(input_layout == layout and query.ndim == 3, f"the emulator takes layout {layout}")
    need(sparse_mode in (0, 3, 4) and min(pre_tokens, next_tokens) >= 0, "the emulator takes sparse modes 0, 3 and 4")
    one_dtype(HALVES, query, key, value)
    tokens, heads, size = query.shape
    kv_heads = num_key_value_heads or num_heads
    if latent:
        need(query_rope is not None and key_rope is not None, "query_rope and key_rope go together")
        one_dtype(HALVES, query, query_rope, key_rope)
        need((size, query_rope.shape[2]) == (512, 64), f"latent head size {size} + {query_rope.shape[2]}")
        need((query_rope.shape[:2], key_rope.shape) == (query.shape[:2], (*key.shape[:2], 64)), "the rope shapes")
        counts = (32, 64, 128) if device.old_cann else (1, 2, 4, 8, 16, 32, 64, 128)
        need(not softmax_lse_flag, "latent attention gives no log-sums")
        need(heads == num_heads and heads in counts and kv_heads == 1, f"{heads} latent heads")
    else:
        need(size in (64, 128, 192) or (size <= 256 and not device.old_cann), f"head size {size}")
        need(heads == num_heads <= 256 and heads % kv_heads == 0 and heads // kv_heads <= 64, "head counts")
    need(block_size == 128, f"block size {block_size}")
    need(key.shape == value.shape == (len(key), block_size, kv_heads * size), "the cache must be 3-D")
    if sparse_mode == 0:
        need(atten_mask is None, "sparse mode 0 would apply the mask as it stands, and layout TND takes no such mask")
    else:
        need(atten_mask is not None and atten_mask.shape == (2048, 2048), "the mask must be 2048 x 2048")
        one_dtype((torch.bool, torch.int8, torch.uint8), atten_mask)
    need(block_table is not None and block_table.ndim == 2, "the emulator takes a paged cache")
    one_dtype((torch.int32,), block_table)
    ends, lengths = actual_seq_lengths, actual_seq_lengths_kv
    for given in (ends, lengths):
        need(isinstance(given, list) and all(type(each) is int for each in given), "lengths must be lists of ints")
    need(1 <= len(ends) == len(lengths) <= min(len(block_table), 4096), "one length and table row for each request")
    need(ends == sorted(ends) and ends[0] > 0 and ends[-1] == tokens, f"query lengths {ends} must add up to {tokens}")
    need(min(lengths) >= 0 and max(lengths) <= min(block_table.shape[1] * block_size, 262144), "a KV length's range")
    need(sum(-(-length // block_size) for length in lengths) <= len(key), "the lengths need more blocks than exist")
    widest = max(end - start for start, end in pairwise([0, *ends]))
    need(not (latent and device.old_cann and widest > 16), f"{widest} tokens a request")
    band = {0: (_UNLIMITED, _UNLIMITED), 3: (_UNLIMITED, 0), 4: (pre_tokens, next_tokens)}[sparse_mode]
    return (
        query,
        key,
        value,
        atten_mask,
        block_table,
        ends,
        lengths,
        scale,
        band,
        (query_rope, key_rope) if latent else None,
    )


def checked_v2(
    device,
    query,
    key,
    value,
    *,
    atten_mask=None,
    actual_seq_qlen=None,
    actual_seq_kvlen=None,
    block_table=None,
    learnable_sink=None,
    num_query_heads=1,
    num_key_value_heads=0,
    softmax_scale=1.0,
    pre_tokens=_UNLIMITED,
    next_tokens=_UNLIMITED,
    input_layout="BSH",
    sparse_mode=0,
    block_size=0,
):
    """The second version renames four arguments, and takes sinks. The limits are the manual's and CANN's together."""
    if learnable_sink is not None:
        require(not device.old_cann, "aclnnFusedInferAttentionScoreV4 is not in libopapi.so.")
        one_dtype((torch.bfloat16,), query, learnable_sink)
        require(
            learnable_sink.shape == (num_query_heads,) and query.shape[-1] in (64, 128),
            "error code is 561002: sinks are one for each head, at head sizes 64 and 128.",
        )
    return checked_attention(
        device,
        query,
        key,
        value,
        atten_mask=atten_mask,
        actual_seq_lengths=actual_seq_qlen,
        actual_seq_lengths_kv=actual_seq_kvlen,
        block_table=block_table,
        num_heads=num_query_heads,
        scale=softmax_scale,
        pre_tokens=pre_tokens,
        next_tokens=next_tokens,
        input_layout=input_layout,
        num_key_value_heads=num_key_value_heads,
        sparse_mode=sparse_mode,
        block_size=block_size,
    )


def forms(name):
    """One version of the op, its `.out` form and its workspace query."""
    checked = CHECKS[name]

    def attention(device, query, key, value, **options):
        require(device.current.group is None, "A task group takes the .out form, which allocates nothing.")
        arguments = checked(device, query, key, value, **options)
        output = device.empty(_output_shape(query, options), query.dtype)
        log_sums = device.empty((*query.shape[:2], 1) if options.get("softmax_lse_flag") else (0,), torch.float32)
        device.launch(name, _attend, *arguments, output, None, *_softmax_operands(options, log_sums))
        return output, log_sums

    def attention_out(device, query, key, value, *, workspace=None, out, **options):
        arguments = checked(device, query, key, value, **options)
        expected = _output_shape(query, options), query.dtype
        require(len(out) == 2 and (out[0].shape, out[0].dtype) == expected, "out is [output, lse].")
        if options.get("softmax_lse_flag"):
            require((out[1].shape, out[1].dtype) == ((*query.shape[:2], 1), torch.float32), "lse is float32 (T, N, 1).")
        if device.current.group is not None:
            enough = workspace is not None and workspace.nbytes >= _workspace_size(device, query)
            require(enough, "The workspace is too small.")
        device.launch(name, _attend, *arguments, out[0], workspace, *_softmax_operands(options, out[1]))
        return tuple(out)

    def workspace(device, query, key, value, **options):
        checked(device, query, key, value, **options)
        return device.empty((_workspace_size(device, query),), torch.uint8)

    return {name: attention, f"{name}.out": attention_out, f"_{name}_get_max_workspace": workspace}


CHECKS = {NAME: checked_attention, V2: checked_v2}


def _softmax_operands(options, log_sums):
    return options.get("learnable_sink"), log_sums if options.get("softmax_lse_flag") else None


def _workspace_size(device, query):
    return device.workspace + 4 * query.numel()


def _output_shape(query, options):
    return (query.transpose(0, 1) if options["input_layout"] == "TND_NTD" else query).shape


def _attend(query, key, value, mask, table, ends, lengths, scale, band, rope, output, workspace, sinks, log_sums):
    """Lengths come from the host lists alone. A row that sees no key is NaN."""
    if mask is not None:
        require(torch.equal(mask[::127].bool(), _causal_rows()), "The mask must be 1 strictly above the diagonal.")
    if workspace is not None:
        workspace.fill_(0xFF)
    _, heads, size = query.shape
    if rope:
        query, output = torch.cat([query, rope[0]], 2), output.transpose(0, 1)
    for (start, end), length, row in zip(pairwise([0, *ends]), lengths, table.tolist(), strict=False):
        blocks = row[: -(-length // key.shape[1])]
        require(all(0 <= block < len(key) for block in blocks), f"Block ids {blocks} are outside the cache.")
        keys, values = (pages[blocks].flatten(0, 1)[:length].unflatten(1, (-1, size)).float() for pages in (key, value))
        if rope:
            keys = torch.cat([keys, rope[1][blocks].flatten(0, 1)[:length, None]], 2)
        for rows in torch.arange(start, end).split(max(1, _MOST_SCORES // (heads * max(1, length)))):
            grouped = query[rows].float().unflatten(1, (keys.shape[1], -1))
            behind = (rows + length - end)[:, None] - torch.arange(length)
            hidden = (behind > band[0]) | (behind < -band[1])
            scores = (torch.einsum("qhgd,khd->hgqk", grouped, keys) * scale).masked_fill(hidden, -torch.inf)
            if sinks is not None:
                scores = torch.cat(
                    [scores, sinks.float().view(*scores.shape[:2], 1, 1).expand(-1, -1, len(rows), 1)], 3
                )
            if log_sums is not None:
                log_sums[rows] = scores.logsumexp(-1).flatten(0, 1).T[..., None]
            mixed = torch.einsum("hgqk,khd->qhgd", scores.softmax(-1)[..., :length], values).reshape(-1, heads, size)
            output[rows] = mixed.masked_fill(hidden.all(1)[:, None, None], torch.nan).to(output.dtype)


@cache
def _causal_rows() -> Tensor:
    """Every 127th row of the right mask: comparing all 4 MB would take longer than the attention."""
    return torch.arange(2048) > torch.arange(0, 2048, 127)[:, None]
