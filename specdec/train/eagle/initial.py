"""A head that already drafts before training, solved for by least squares.

Its stream starts as [codes of the last two tokens ; a linear guess at the next logits]. Half of its attention heads
look at their own slot, which is the only way for the newest token to reach the stream. The others find the last two
tokens earlier in the text and copy what followed: gradient descent needs far more data to discover that circuit.
"""

from collections.abc import Iterable

import torch
from torch import Tensor

from specdec.train.batch import Batch
from specdec.train.regression import Fit, Vocabulary, idle_mlp, still_channels, unit
from specdec.train.shapes import Shape
from specdec.train.student import TargetTables

_COPY_LOGITS = 10.0  # what a copied token gains
_MATCH_SCORE = 14.0  # the attention score of a full match


def solve_head(
    shape: Shape, tables: TargetTables, counts: Tensor, batches: Iterable[Batch]
) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """The parameters, and what is fixed."""
    vocabulary = Vocabulary(shape, tables, counts)
    embedding = vocabulary.embedding.whitening
    codes = _Codes(shape, embedding)

    def wanted(batch: Batch) -> Tensor:
        rows, code = batch.lessons, unit(tables.embedding[batch.tokens], shape) @ codes.from_embedding
        logits = batch.states[rows + 1, -1] @ vocabulary.head.colouring
        return torch.cat([code[rows], code[rows - 1, : codes.earlier], logits], 1)

    fit = Fit.of(shape, batches, wanted)
    # Each channel of the stream has unit size, and its column of `lm_head` carries the scale.
    spread = fit.spread[codes.width :]
    scale = spread.clamp(min=float(spread.median()) / 2)
    fc = (fit.fc / torch.cat([fit.spread[: codes.width], scale])[:, None])[: shape.hidden]
    head, scale = vocabulary.head.whitening.roll(codes.width, 1), scale.roll(codes.width)
    as_output = vocabulary.as_output(embedding).roll(codes.width, 1)

    generator = torch.Generator().manual_seed(0)
    parameters = {"fc": fc, **_attention(shape, codes, as_output.cpu(), scale.cpu(), generator)}
    parameters |= idle_mlp(shape, "", generator)
    parameters |= {name: torch.ones(shape.hidden) for name in ("hidden_norm", "post_attention_layernorm", "norm")}
    parameters["norm"][: codes.width] = 0
    fixed = {"taps": fit.whitenings, "embedding": embedding, "head": head * scale, "head_mean": vocabulary.head_mean}
    return parameters, fixed | {"vocabulary": vocabulary.ids, "counts": vocabulary.counts}


class _Codes:
    """Short random projections that tell tokens apart, sized to fit the channels that RoPE leaves still."""

    def __init__(self, shape: Shape, whitening: Tensor) -> None:
        self.channels = still_channels(shape)[: shape.hidden // 4]
        self.width = len(self.channels)
        self.earlier = self.width // 3  # of the channels, for the token before the last
        self.last = self.width - self.earlier
        noise = torch.randn(shape.hidden, self.last, generator=torch.Generator().manual_seed(1))
        self.projection = torch.linalg.qr(noise).Q  # from a whitened embedding
        self.from_embedding = whitening @ self.projection.to(whitening.device)


def _attention(
    shape: Shape, codes: _Codes, as_output: Tensor, scale: Tensor, generator: torch.Generator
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
