"""The answers that suffix lookup shares between requests."""

import torch

from specdec.state.slots import Slots

SIZE = 2**16  # tokens
LONGEST = SIZE // 8  # of one answer, so that it cannot push out all the others
LEAD = 4  # of the prompt's last tokens go before an answer, so that its start can be found too


class AnswerStore:
    """A ring on the device: each answer overwrites the oldest tokens, and ends with -1."""

    def __init__(self, slots: Slots) -> None:
        self._slots, device = slots, slots.tokens.device
        self._cells = torch.full((SIZE + 1,), -1, dtype=torch.int32, device=device)  # the last takes unwanted writes
        self.tokens = self._cells[:SIZE]
        self._next = torch.zeros(1, dtype=torch.int64, device=device)
        self._column = torch.arange(min(LEAD + LONGEST + 1, slots.tokens.shape[1]), device=device)

    def add(self, slot: int) -> None:
        """Append the answer in `slot`. Its length is only known on the device, so the shapes are the longest's."""
        row, column = self._slots.tokens[slot], self._column
        start = (self._slots.sampling.prompt_lengths[slot : slot + 1] - LEAD).clamp(min=0)
        count = (self._slots.lengths[slot : slot + 1] - start).clamp(max=len(column) - 1)
        piece = torch.where(column < count, row.gather(0, (start + column).clamp(max=len(row) - 1)), -1)
        self._cells[torch.where(column <= count, (self._next + column) % SIZE, SIZE)] = piece.to(torch.int32)
        self._next.copy_((self._next + count + 1) % SIZE)
