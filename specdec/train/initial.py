"""A head that already drafts before training, solved for by least squares.

Its stream starts as [codes of the last two tokens ; a linear guess at the next logits]. Half of its attention heads
look at their own slot, which is the only way for the newest token to reach the stream. The others find the last two
tokens earlier in the text and copy what followed: gradient descent needs far more data to discover that circuit.
"""

from collections.abc import Iterable

import torch
from torch import Tensor
from torch.nn import functional

from specdec.errors import SpecdecError
from specdec.train.head import Batch, HeadShape
from specdec.train.student import Student, TargetTables

_COPY_LOGITS = 6.0  # what a copied token gains
_MATCH_SCORE = 10.0  # the attention score of a full match
_RIDGE = 0.05
_FLOOR = 0.02  # of the mean variance: weaker directions are amplified no further
_STILL = 1.5e-3  # radians a token


def initial_student(shape: HeadShape, tables: TargetTables, counts: Tensor, batches: Iterable[Batch]) -> Student:
    """`counts` has an entry for each target token. `batches` are a sample of the data."""
    # Tokenizers number their tokens roughly by frequency, which ranks those that the data lacks.
    vocabulary = counts.argsort(descending=True, stable=True)[: shape.draft_vocabulary].sort().values
    device = tables.head.device
    counts, vocabulary = counts[vocabulary].to(device), vocabulary.to(device)
    rows = tables.head[vocabulary].float()
    mean = rows.mean(0)
    embedded = _unit(tables.embedding[vocabulary].float(), shape)
    emphasis = ((counts + 1).sqrt() / (counts + 1).sqrt().sum())[:, None]
    embedding = _whitening(embedded.T @ (embedded * emphasis))[0]
    head, unhead = _whitening((rows - mean).T @ (rows - mean) / len(rows))

    codes = _Codes(shape, embedding)
    taps, fc, spread = _fit_fc(shape, tables, codes, unhead, batches)
    # Each channel of the stream has unit size, and its column of `lm_head` carries the scale.
    scale = spread.clamp(min=float(spread.median()) / 2)
    fc[codes.width :] /= scale[: shape.hidden - codes.width, None]
    head, scale = head.roll(codes.width, 1), scale.roll(codes.width)
    white = embedded @ embedding
    as_output = _solve(white.T @ white / len(white), white.T @ ((rows - mean) @ head) / len(white))

    generator = torch.Generator().manual_seed(0)
    parameters = {"fc": fc, **_attention(shape, codes, as_output.cpu(), scale.cpu(), generator)}
    for name in ("gate_proj", "up_proj"):
        parameters[name] = torch.randn(shape.intermediate, shape.hidden, generator=generator) * shape.hidden**-0.5
    parameters["down_proj"] = torch.zeros(shape.hidden, shape.intermediate)
    parameters |= {name: torch.ones(shape.hidden) for name in ("hidden_norm", "post_attention_layernorm", "norm")}
    parameters["norm"][: codes.width] = 0
    fixed = {"taps": taps, "embedding": embedding, "head": head * scale, "head_mean": mean}
    fixed |= {"vocabulary": vocabulary, "counts": counts}
    return Student(shape, {name: value.to(device).contiguous() for name, value in parameters.items()}, fixed)


class _Codes:
    """Short random projections that tell tokens apart, sized to fit the channels that RoPE leaves still."""

    def __init__(self, shape: HeadShape, whitening: Tensor) -> None:
        self.channels = (shape.frequencies < _STILL).repeat(2).nonzero()[:, 0][: shape.hidden // 4]
        self.width = len(self.channels)
        self.earlier = self.width // 3  # of the channels, for the token before the last
        self.last = self.width - self.earlier
        noise = torch.randn(shape.hidden, self.last, generator=torch.Generator().manual_seed(1))
        self.projection = torch.linalg.qr(noise).Q  # from a whitened embedding
        self.from_embedding = whitening @ self.projection.to(whitening.device)


def _fit_fc(
    shape: HeadShape, tables: TargetTables, codes: _Codes, unhead: Tensor, batches: Iterable[Batch]
) -> tuple[Tensor, Tensor, Tensor]:
    """Each tap's whitening, `fc` on whitened taps, and the size of the guess at each whitened logit channel."""
    size = len(shape.taps) * shape.hidden
    gram, cross, count = unhead.new_zeros(size, size), unhead.new_zeros(size, codes.width + shape.hidden), 0
    for batch in batches:
        rows = batch.lessons
        taps = batch.states[rows, :-1]
        lengths = taps.norm(dim=-1, keepdim=True)
        x = (taps * (3 * lengths.median(0).values / lengths).clamp(max=1)).flatten(1)  # a few tokens are huge
        code = _unit(tables.embedding[batch.tokens].float(), shape) @ codes.from_embedding
        wanted = torch.cat([code[rows], code[rows - 1, : codes.earlier], batch.states[rows + 1, -1] @ unhead], 1)
        gram, cross, count = gram + x.T @ x, cross + x.T @ wanted, count + len(rows)
    gram, cross = gram / count, cross / count
    blocks = [slice(at, at + shape.hidden) for at in range(0, size, shape.hidden)]
    whitenings = [_whitening(gram[block, block])[0] for block in blocks]
    whitening = torch.block_diag(*whitenings)
    gram = whitening.T @ gram @ whitening
    solution = _solve(gram, whitening.T @ cross, _RIDGE + size / count)
    spread = (solution * (gram @ solution)).sum(0).clamp(min=1e-12).sqrt()
    solution[:, : codes.width] /= spread[: codes.width]
    return torch.stack(whitenings), solution.T[: shape.hidden], spread[codes.width :]


def _attention(
    shape: HeadShape, codes: _Codes, as_output: Tensor, scale: Tensor, generator: torch.Generator
) -> dict[str, Tensor]:
    """`as_output` maps a whitened embedding to the stream, up to `scale`, that raises the same token's logit."""
    hidden, size, copiers = shape.hidden, shape.head_size, shape.heads // 2
    q, k, v = (torch.zeros(shape.heads, size, 2 * hidden) for _ in range(3))
    o = torch.zeros(hidden, shape.heads, size)
    gain = (_MATCH_SCORE * size**0.5 / codes.width) ** 0.5
    last, earlier = codes.channels[: codes.last], codes.channels[codes.last :]
    stream = hidden + torch.arange(codes.width)
    q[:copiers, last, :hidden] = gain * codes.projection.T
    q[:copiers, earlier, stream[: codes.earlier]] = gain
    k[:copiers, codes.channels, stream] = gain
    carried = torch.arange(codes.width, hidden)[: copiers * size]
    for at, channels in enumerate(carried.split(size)):
        v[at, : len(channels), :hidden] = as_output[:, channels].T
        o[channels, at, torch.arange(len(channels))] = _COPY_LOGITS / len(carried) / scale[channels]

    # With equal queries and keys, a slot's best match is itself.
    lookers = shape.heads - copiers
    noise = torch.randn(lookers, size, 2 * hidden, generator=generator)
    q[copiers:] = k[copiers:] = noise * (_MATCH_SCORE / size**0.5 / (2 * hidden)) ** 0.5
    v[copiers:, :, :hidden] = torch.eye(lookers * size, hidden).view(lookers, size, hidden)
    return {"q_proj": q.flatten(0, 1), "k_proj": k.flatten(0, 1), "v_proj": v.flatten(0, 1), "o_proj": o.flatten(1)}


def _whitening(moments: Tensor) -> tuple[Tensor, Tensor]:
    """W, with the strongest direction first, and its inverse transposed. Solved on the host, which has float64."""
    if not moments.isfinite().all():
        raise SpecdecError(
            "The target's embedding, output rows or stored hidden states are not finite, so no head was trained. "
            "Check its weights for NaN."
        )
    variances, axes = (part.flip(-1) for part in torch.linalg.eigh(moments.cpu().double()))
    spread = (variances + _FLOOR * variances[len(variances) // 20 :].mean() + 1e-6 * variances[0]).sqrt()
    return (axes / spread).float().to(moments.device), (axes * spread).float().to(moments.device)


def _solve(gram: Tensor, cross: Tensor, ridge: float = 1e-3) -> Tensor:
    return torch.linalg.solve(gram.cpu() + ridge * torch.eye(len(gram)), cross.cpu()).to(gram.device)


def _unit(x: Tensor, shape: HeadShape) -> Tensor:
    return functional.rms_norm(x, x.shape[-1:], eps=shape.eps)
