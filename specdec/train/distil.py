"""Teaching a head the target's distribution, one batch at a time."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from specdec.errors import SpecdecError
from specdec.train.arithmetic import Arithmetic
from specdec.train.batch import Batch
from specdec.train.student import Student
from specdec.train.world import World

_RATE = 1.0  # over the hidden size, or over this if that is less:
_LEAST_WIDTH = 256
_NORM_RATE, _TABLE_RATE = 0.01, 0.03
_DECAY = 0.1
_TEACHER_TEMPERATURE = 0.7  # a draft counts only if it is the target's own choice
_CONFIDENCE_WEIGHT = 0.3
_OTHER_CANDIDATES = 1024
_WARM_UP_STEPS = 10


@dataclass
class Tally:
    """How much training there has been, on all ranks together."""

    steps: int = 0
    tokens: int = 0
    seconds: float = 0


class Loss(nn.Module):
    """A module, since that is what `DistributedDataParallel` takes."""

    def __init__(self, student: Student) -> None:
        super().__init__()
        student.parameters = {name: nn.Parameter(tensor) for name, tensor in student.parameters.items()}
        self._student, self._trained = student, nn.ParameterList(student.parameters.values())
        self._vocabulary = student.fixed["vocabulary"]
        self._popularity = (student.fixed["counts"].cpu() + 0.1).log()

    def forward(self, batch: Batch, seed: int) -> Tensor:
        """Summed over a chain's drafts, for as long as they are right."""
        student, chosen = self._student, self._candidates(batch, seed)
        ids, total = self._vocabulary[chosen], batch.states.new_zeros(())
        teacher = (student.tables.logits(batch.states[:, -1], ids) / _TEACHER_TEMPERATURE).softmax(-1)
        chains = student.chains(student.shape, student.weights(batch.tokens, chosen), batch, batch.lessons)
        while True:
            logits = chains.logits().float()
            right = ids[logits.argmax(-1)] == chains.wanted
            total = total + functional.cross_entropy(logits, teacher[chains.sources], reduction="sum")
            if (confidence := chains.confidence()) is not None:  # a prompt's tokens are not the target's choices
                misses = functional.softplus(torch.where(right, -confidence, confidence).float())  # cross-entropy
                total = total + _CONFIDENCE_WEIGHT * (misses * batch.answering[chains.rows]).sum()
            if chains.step + 1 == student.shape.drafts or not chains.advance(right):
                return total / len(batch.lessons)

    def _candidates(self, batch: Batch, seed: int) -> Tensor:
        """The draft tokens that the softmax runs over: all in the batch, and others drawn by frequency.

        The output rows are fixed, so a sample of them teaches nearly what all would, at a fraction of the cost.
        """
        noise = torch.rand(len(self._popularity), generator=torch.Generator().manual_seed(seed))
        present = torch.isin(self._vocabulary.cpu(), batch.tokens.cpu())
        scores = (self._popularity - (-noise.log()).log()).masked_fill(present, torch.inf)
        count = min(len(scores), int(present.sum()) + _OTHER_CANDIDATES + len(batch.tokens) // 4)
        return scores.topk(count).indices.to(self._vocabulary.device)


class Distiller:
    def __init__(self, student: Student, tally: Tally, arithmetic: Arithmetic, world: World) -> None:
        self.student, self.tally, self._arithmetic, self._world = student, tally, arithmetic, world
        self._loss = world.replicate(Loss(student))
        matrix_rate = _RATE / max(student.shape.hidden, _LEAST_WIDTH)
        groups: dict[tuple[float, int], dict[str, Any]] = {}
        for name, parameter in student.parameters.items():
            # A row of a table learns only in the steps that hold its token.
            rate = _NORM_RATE if parameter.ndim == 1 else _TABLE_RATE if name.endswith("_table") else matrix_rate
            group = {"params": [], "peak": rate, "weight_decay": _DECAY if parameter.ndim == 2 else 0}
            groups.setdefault((rate, parameter.ndim), group)["params"].append(parameter)
        self.optimizer = torch.optim.AdamW(list(groups.values()), betas=(0.9, 0.98))

    def learn(self, batch: Batch, done: float) -> float:
        """One update, with the share `done` of training behind. Returns this rank's loss."""
        self.tally.steps += 1
        self.tally.tokens += sum(self._world.gather(len(batch.tokens)))
        for group in self.optimizer.param_groups:
            group["lr"] = group["peak"] * min(self.tally.steps / _WARM_UP_STEPS, 1) * max(1 - done, 0.02)
        while (loss := self._gradients(batch)) is None:
            if not self._arithmetic.back_off():
                raise SpecdecError(
                    f"The training loss or its gradient is not finite at step {self.tally.steps}, so this head was not "
                    "saved. The answers and any earlier save are kept. If the same command fails again, check the "
                    "target's weights for NaN, or start afresh with --dtype float32 and another --output."
                )
        self._arithmetic.went_well()
        self.optimizer.step()
        return loss

    def _gradients(self, batch: Batch) -> float | None:
        """Returns the loss, or None if they are not finite. They are averaged by then, so all ranks agree on that."""
        parameters, scale = list(self.student.parameters.values()), self._arithmetic.loss_scale
        self.optimizer.zero_grad()
        with self._arithmetic.autocast():
            loss = self._loss(batch, self.tally.steps * self._world.size + self._world.rank)
        (loss * scale).backward()
        gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
        norm = float(torch.nn.utils.get_total_norm(gradients)) / scale
        if not norm < torch.inf:
            return None
        for gradient in gradients:
            gradient /= scale * max(norm, 1)  # and so clipped to a norm of 1
        return float(loss.detach())
