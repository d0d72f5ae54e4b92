"""The least squares from which every method's first head is solved."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from specdec.errors import SpecdecError
from specdec.train.batch import Batch
from specdec.train.shapes import Shape
from specdec.train.student import TargetTables

_RIDGE = 0.05
_FLOOR = 0.02  # of the mean variance: weaker directions are amplified no further
_STILL = 1.5e-3  # radians a token


class Axes(NamedTuple):
    """Principal axes as columns, the strongest first, and the size of the data along each."""

    directions: Tensor
    spread: Tensor

    @classmethod
    def of(cls, moments: Tensor) -> "Axes":
        """Solved on the host, which has float64."""
        if not moments.isfinite().all():
            raise SpecdecError(
                "The target's embedding, output rows or stored hidden states are not finite, so no head was trained. "
                "Check its weights for NaN."
            )
        variances, directions = (part.flip(-1) for part in torch.linalg.eigh(moments.cpu().double()))
        spread = (variances + _FLOOR * variances[len(variances) // 20 :].mean() + 1e-6 * variances[0]).sqrt()
        return cls(directions.float().to(moments.device), spread.float().to(moments.device))

    @property
    def whitening(self) -> Tensor:
        """For a row vector, from the right."""
        return self.directions / self.spread

    @property
    def colouring(self) -> Tensor:
        """The inverse of `whitening`, transposed."""
        return self.directions * self.spread


class Vocabulary:
    """The tokens that a head can draft, and the axes of their embeddings and output rows."""

    def __init__(self, shape: Shape, tables: TargetTables, counts: Tensor) -> None:
        # Tokenizers number their tokens roughly by frequency, which ranks those that the data lacks.
        ids = counts.argsort(descending=True, stable=True)[: shape.draft_vocabulary].sort().values
        self.ids, self.counts = ids.to(tables.head.device), counts[ids].to(tables.head.device)
        self._embedded, rows = unit(tables.embedding[self.ids], shape), tables.head[self.ids].float()
        self.head_mean = rows.mean(0)
        self._rows, emphasis = rows - self.head_mean, (self.counts + 1).sqrt()[:, None]
        self.embedding = Axes.of(self._embedded.T @ (self._embedded * emphasis / emphasis.sum()))
        self.head = Axes.of(self._rows.T @ self._rows / len(rows))

    def as_output(self, coding: Tensor) -> Tensor:
        """From a token's code, which is its unit embedding @ `coding`, to its whitened output row."""
        codes = self._embedded @ coding
        return solve(codes.T @ codes / len(codes), codes.T @ (self._rows @ self.head.whitening) / len(codes))


class Fit(NamedTuple):
    whitenings: Tensor  # (taps, hidden, hidden)
    fc: Tensor  # (outputs, taps x hidden), on whitened taps
    spread: Tensor  # the size of each output

    @classmethod
    def of(cls, shape: Shape, batches: Iterable[Batch], wanted: Callable[[Batch], Tensor]) -> "Fit":
        """The linear map from the taps at each batch's `lessons` to what is `wanted` there."""
        gram = cross = torch.zeros(())
        size, count = len(shape.taps) * shape.hidden, 0
        for batch in batches:
            taps = batch.states[batch.lessons, :-1]
            taps = unit(taps, shape) if shape.tap_norms else taps
            lengths = taps.norm(dim=-1, keepdim=True)
            x = (taps * (3 * lengths.median(0).values / lengths).clamp(max=1)).flatten(1)  # a few tokens are huge
            gram, cross, count = x.T @ x + gram, x.T @ wanted(batch) + cross, count + len(x)
        gram, cross = gram / count, cross / count
        blocks = [slice(at, at + shape.hidden) for at in range(0, size, shape.hidden)]
        whitenings = [Axes.of(gram[block, block]).whitening for block in blocks]
        whitening = torch.block_diag(*whitenings)
        gram = whitening.T @ gram @ whitening
        solution = solve(gram, whitening.T @ cross, _RIDGE + size / count)
        spread = (solution * (gram @ solution)).sum(0).clamp(min=1e-12).sqrt()
        return cls(torch.stack(whitenings), solution.T.contiguous(), spread)


def on_raw_taps(fc: Tensor, whitenings: Tensor) -> Tensor:
    parts = zip(fc.chunk(len(whitenings), 1), whitenings, strict=True)
    return torch.cat([part @ whitening.T for part, whitening in parts], 1)


def still_channels(shape: Shape) -> Tensor:
    """Those of an attention head that RoPE hardly turns."""
    return (shape.frequencies < _STILL).repeat(2).nonzero()[:, 0]


def idle_mlp(shape: Shape, prefix: str, generator: torch.Generator) -> dict[str, Tensor]:
    """Random features that write nothing yet."""
    gate, up = torch.randn(2, shape.intermediate, shape.hidden, generator=generator) * shape.hidden**-0.5
    parts = {"gate_proj": gate.clone(), "up_proj": up.clone(), "down_proj": torch.zeros(gate.T.shape)}
    return {prefix + name: part for name, part in parts.items()}


def solve(gram: Tensor, cross: Tensor, ridge: float = 1e-3) -> Tensor:
    return torch.linalg.solve(gram.cpu() + ridge * torch.eye(len(gram)), cross.cpu()).to(gram.device)


def unit(x: Tensor, shape: Shape) -> Tensor:
    return functional.rms_norm(x.float(), x.shape[-1:], eps=shape.eps)
