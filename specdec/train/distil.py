"""Teaching a head the target's distribution, one batch at a time."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from specdec.errors import SpecdecError
from specdec.train.head import Batch, Chains
from specdec.train.student import Student, TargetTables

DRAFT_STEPS = 3
_RATE = 1.0  # over the hidden size, or over this if that is less:
_LEAST_WIDTH = 256
_NORM_RATE = 0.01
_DECAY = 0.1
_TEACHER_TEMPERATURE = 0.7  # a draft counts only if it is the target's own choice
_OTHER_CANDIDATES = 1024
_WARM_UP_STEPS = 10


@dataclass
class Tally:
    """How much training there has been."""

    steps: int = 0
    tokens: int = 0
    seconds: float = 0


class Distiller:
    def __init__(self, student: Student, tables: TargetTables, tally: Tally) -> None:
        self.student, self._embedding, self.tally = student, tables.embedding, tally
        self._vocabulary = student.fixed["vocabulary"]
        self._lm_head, self._teacher_head = student.lm_head(tables), tables.head[self._vocabulary].float()
        self._popularity = (student.fixed["counts"].cpu() + 0.1).log()
        parameters = [parameter.requires_grad_() for parameter in student.parameters.values()]
        self._rates = _RATE / max(student.shape.hidden, _LEAST_WIDTH), _NORM_RATE
        groups = [
            {"params": [parameter for parameter in parameters if parameter.ndim == 2], "weight_decay": _DECAY},
            {"params": [parameter for parameter in parameters if parameter.ndim == 1], "weight_decay": 0},
        ]
        self.optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.98))

    def learn(self, batch: Batch, done: float) -> float:
        """One update, with the share `done` of training behind. Returns the first draft step's loss."""
        self.tally.steps += 1
        self.tally.tokens += len(batch.tokens)
        for group, rate in zip(self.optimizer.param_groups, self._rates, strict=True):
            group["lr"] = rate * min(self.tally.steps / _WARM_UP_STEPS, 1) * max(1 - done, 0.02)
        losses = self._losses(batch)
        self.optimizer.zero_grad()
        loss = torch.stack(losses).sum()
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(self.student.parameters.values(), 1.0)
        if not (loss + norm).isfinite():
            raise SpecdecError(
                f"The training loss or its gradient is not finite at step {self.tally.steps}, so this head was not "
                "saved. The answers and any earlier save are kept. If the same command fails again, check the "
                "target's weights for NaN, or start afresh with --dtype float32 and another --output."
            )
        self.optimizer.step()
        return float(losses[0].detach())

    def _losses(self, batch: Batch) -> list[Tensor]:
        chosen = self._candidates(batch)
        ids, lm_head, teacher_head = self._vocabulary[chosen], self._lm_head[chosen], self._teacher_head[chosen]
        chains = Chains(self.student.shape, self.student.weights(), self._embedding, batch, batch.lessons)
        losses = []
        while True:
            logits = chains.output @ lm_head.T
            wanted = (chains.teacher / _TEACHER_TEMPERATURE @ teacher_head.T).softmax(-1)
            losses.append(functional.cross_entropy(logits, wanted, reduction="sum") / len(batch.lessons))
            if len(losses) == DRAFT_STEPS or not chains.advance(ids[logits.argmax(-1)] == chains.wanted):
                return losses

    def _candidates(self, batch: Batch) -> Tensor:
        """The draft tokens that the softmax runs over: all in the batch, and others drawn by frequency.

        `lm_head` is fixed, so a sample of its rows teaches nearly what all would, at a fraction of the cost.
        """
        noise = torch.rand(len(self._popularity), generator=torch.Generator().manual_seed(self.tally.steps))
        present = torch.isin(self._vocabulary.cpu(), batch.tokens.cpu())
        scores = (self._popularity - (-noise.log()).log()).masked_fill(present, torch.inf)
        count = min(len(scores), int(present.sum()) + _OTHER_CANDIDATES + len(batch.tokens) // 4)
        return scores.topk(count).indices.to(self._vocabulary.device)
