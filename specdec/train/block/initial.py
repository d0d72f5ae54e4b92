"""A block drafter that already drafts before training, solved for by least squares.

The context starts as [codes of its token and the three before ; a linear guess at the logits ; a flag]. A block's rows
hold only embeddings, so the first layer looks by position alone: two heads fetch the codes of the one and two tokens
before the row, and the others fetch the guess from the context's last entry. In the last layer, half of the heads find
those tokens earlier in the text and copy what followed. A token that the mask hides just drops out of the match.
"""

from collections.abc import Iterable

import torch
from torch import Tensor

from specdec.train.batch import Batch
from specdec.train.regression import Fit, Vocabulary, idle_mlp, still_channels, unit
from specdec.train.shapes import Shape
from specdec.train.student import TargetTables

_LOUDNESS = 3.0  # of what the layers write, beside the embedding
_FLAG = 8.0  # tells the context from the block's own rows, in a channel where embeddings are about 1
_COPY_LOGITS = 6.0  # what a copied token gains
_MATCH_SCORE, _POSITION_SCORE = 16.0, 68.0  # the attention scores of a full match
_BIAS = 4.0  # so large that the first updates leave a head looking where it did
_TURNING = 16  # how many of RoPE's frequencies tell positions apart


class _Layout:
    """Which channels hold what, in the context and in the stream alike. They follow the embedding's principal axes."""

    def __init__(self, shape: Shape) -> None:
        hidden = shape.hidden
        self.still = still_channels(shape)[: hidden // 6]
        lags = [len(self.still) * ninths // 9 for ninths in (4, 3, 2)]
        # A few axes are far stronger than the rest, and the layers hardly write to them.
        sizes = [hidden // 36, hidden // 4, *lags]
        self.strong, self.token, *self.lags, self.guess = torch.arange(hidden - 1).split(
            [*sizes, hidden - 1 - sum(sizes)]
        )
        self.flag = hidden - 1
        # The stream's channels, in the order in which the axes of the logits are dealt to them.
        self.outputs = torch.cat(
            [self.guess, torch.tensor([self.flag]), self.token.flip(0), *self.lags[::-1], self.strong]
        )


def solve_head(
    shape: Shape, tables: TargetTables, counts: Tensor, batches: Iterable[Batch]
) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """The parameters, and what is fixed."""
    vocabulary, layout = Vocabulary(shape, tables, counts), _Layout(shape)
    coding = vocabulary.embedding.whitening[:, len(layout.strong) :][:, : len(layout.token)]

    def wanted(batch: Batch) -> Tensor:
        rows, code = batch.lessons, unit(tables.embedding[batch.tokens], shape) @ coding
        earlier = [code[(rows - lag).clamp(min=0), : len(channels)] for lag, channels in enumerate(layout.lags, 1)]
        logits = batch.states[rows + 1, -1] @ vocabulary.head.colouring
        return torch.cat([code[rows], *earlier, code.new_ones(len(rows), 1), logits], 1)

    fit = Fit.of(shape, batches, wanted)
    solved, spread, known = fit.fc.cpu(), fit.spread.cpu(), torch.cat([layout.token, *layout.lags])
    # Each channel has unit size, and its column of `lm_head` carries the scale.
    scale = spread[-shape.hidden :].clamp(min=float(spread[-shape.hidden :].median()) / 2)
    fc, clarity = torch.zeros(shape.hidden, solved.shape[1]), torch.zeros(shape.hidden)
    fc[known], clarity[known] = (solved / spread[:, None])[: len(known)], spread[: len(known)]
    fc[layout.flag] = _FLAG * solved[len(known)] / spread[len(known)]
    fc[layout.guess] = (solved[-shape.hidden :] / scale[:, None])[: len(layout.guess)]
    order = layout.outputs.argsort()
    scale, as_output = scale[order], vocabulary.as_output(coding).cpu()[:, order]

    sizes = vocabulary.embedding.spread.cpu()
    write = sizes.clamp(max=2 * float(sizes.median()))
    # The norms' gains undo their division, for a stream in which only the first layer has written.
    context_gain = (write * torch.ones(shape.hidden).index_fill(0, torch.tensor(layout.flag), _FLAG)).square().mean()
    stream_gain = (_LOUDNESS**-2 + write.square().mean() / 2).sqrt()
    parameters = {"fc": fc, "hidden_norm": context_gain.sqrt()[None], "norm": stream_gain.repeat(shape.hidden)}
    parameters["norm"][torch.cat(layout.lags[:2])] = 0
    generator = torch.Generator().manual_seed(0)
    for at in range(shape.layers):
        attention = _Attention(shape, layout, _MATCH_SCORE if at else _POSITION_SCORE, generator)
        if at == 0:
            attention.fetch()
        elif at == shape.layers - 1:
            attention.copy(clarity, as_output / scale)
        parameters |= attention.parameters(f"layers.{at}.self_attn.") | idle_mlp(shape, f"layers.{at}.mlp.", generator)
        parameters[f"layers.{at}.input_layernorm"] = stream_gain.repeat(1) if at else torch.ones(1)
        parameters[f"layers.{at}.post_attention_layernorm"] = stream_gain.repeat(1)

    embedding_size = float(tables.embedding[vocabulary.ids].float().square().mean(1).median().sqrt())
    return parameters, {
        "taps": fit.whitenings,
        "axes": vocabulary.embedding.directions,
        "read": 1 / sizes,
        "write": _LOUDNESS * embedding_size * write,
        "head": vocabulary.head.whitening.cpu()[:, order] * scale,
        "head_mean": vocabulary.head_mean,
        "scale": scale,
        "mask": _faintest_token(shape, tables, coding),
        "vocabulary": vocabulary.ids,
        "counts": vocabulary.counts,
    }


def _faintest_token(shape: Shape, tables: TargetTables, coding: Tensor) -> Tensor:
    """The one whose code is nearest to nothing, to serve as the mask."""
    sizes = torch.cat([(unit(rows, shape) @ coding).norm(dim=1) for rows in tables.embedding.split(2**14)])
    return sizes.cpu().nan_to_num(torch.inf).argmin()[None]


class _Attention:
    """One layer's. Every head starts on the end of the context, and writes nothing."""

    def __init__(self, shape: Shape, layout: _Layout, score: float, generator: torch.Generator) -> None:
        self._shape, self._layout, self._score = shape, layout, score
        size = shape.heads, shape.head_size, shape.hidden
        self._q, self._k, self._o = torch.zeros(3, *size)
        self._v = torch.randn(size, generator=generator) * shape.hidden**-0.5
        self._q_bias, self._k_bias = torch.zeros(2, shape.heads, shape.head_size)
        for head in range(shape.heads):
            self._look_at_the_last_entry(head)

    def fetch(self) -> None:
        layout, size = self._layout, self._shape.head_size
        for head, channels in enumerate(layout.lags[:2]):
            self._look_back(head, head + 1, slice(_TURNING))
            self._carry(head, layout.token[:size])
            self._o[head, torch.arange(len(channels)), channels] = 1
        for head, channels in zip(range(2, self._shape.heads), layout.guess.split(size), strict=False):
            self._carry(head, channels)
            self._o[head, torch.arange(len(channels)), channels] = 1

    def copy(self, clarity: Tensor, as_output: Tensor) -> None:
        """`clarity` is how much of each code the taps reveal. `as_output` maps a code to the stream that drafts it."""
        layout, copiers = self._layout, self._shape.heads // 2
        keys = torch.cat(layout.lags)
        # A row's own token is in the stream only as its embedding. Each key is one token further back than its query.
        sources = zip([layout.token, *layout.lags], layout.lags, strict=False)
        queries = torch.cat([source[: len(lag)] for source, lag in sources])
        places, carried = layout.still[: len(keys)], torch.arange(len(layout.token))[: copiers * self._shape.head_size]
        for head, part in enumerate(carried.chunk(copiers)):
            self._q_bias[head] = self._k_bias[head] = self._k[head] = 0
            self._q[head, places, queries] = torch.where(torch.isin(queries, layout.token), _LOUDNESS, 1.0)
            self._k[head, places, keys] = clarity[keys] / clarity[keys].max()
            self._carry(head, layout.token[part])
            self._o[head, : len(part)] = as_output[part] * _COPY_LOGITS / len(carried)

    def parameters(self, prefix: str) -> dict[str, Tensor]:
        size = self._shape.head_size
        gain = torch.full((size,), (self._score / size**0.5) ** 0.5)
        parts = {"q_proj": self._q, "k_proj": self._k, "v_proj": self._v, "o_proj": self._o}
        parts |= {"q_proj.bias": self._q_bias, "k_proj.bias": self._k_bias, "v_proj.bias": self._k_bias * 0}
        parts = {name: part.flatten(0, 1) for name, part in parts.items()}
        parts |= {"o_proj": parts["o_proj"].T, "o_proj.bias": torch.zeros(self._shape.hidden)}
        return {prefix + name: part.clone() for name, part in (parts | {"q_norm": gain, "k_norm": gain}).items()}

    def _carry(self, head: int, channels: Tensor) -> None:
        self._v[head, : len(channels)] = 0
        self._v[head, torch.arange(len(channels)), channels] = 1

    def _look_back(self, head: int, distance: int, turning: slice) -> None:
        """Constant keys, and a constant query that RoPE lines up with the one at `distance`."""
        angles, size = -distance * self._shape.frequencies[turning], _BIAS * (self._shape.head_size / _TURNING) ** 0.5
        self._q_bias[head] = self._k_bias[head] = self._k[head] = 0
        query, key = self._q_bias[head].view(2, -1), self._k_bias[head].view(2, -1)
        query[0, turning], query[1, turning], key[0, turning] = size * angles.cos(), size * angles.sin(), size

    def _look_at_the_last_entry(self, head: int) -> None:
        """Scores fall with distance, and the flag, which has a quarter of the score, rules out the block's rows."""
        self._look_back(head, -1, slice(2, 2 + _TURNING))
        size = _BIAS * (self._shape.head_size / 3) ** 0.5
        self._q_bias[head, -1], self._k_bias[head, -1] = size, -size
        self._k[head, -1, self._layout.flag] = 2 * size / _FLAG
