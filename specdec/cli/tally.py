"""The closing line of a run."""

import time
from dataclasses import dataclass, field

from specdec.outputs import Delta


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


@dataclass
class Tally:
    """Counts from when it is made, so reading the prompts is part of the time."""

    _start: float = field(default_factory=time.perf_counter)
    _tokens: int = 0
    _steps: int = 0
    _drafted: int = 0
    _accepted: int = 0
    _first: float | None = None

    def count(self, delta: Delta) -> None:
        self._tokens += len(delta.token_ids)
        self._first = self._first or time.perf_counter() - self._start
        if delta.output:
            self._steps += sum(sample.decode_steps for sample in delta.output.outputs)
            self._drafted += delta.output.drafted_tokens
            self._accepted += delta.output.accepted_tokens

    def __str__(self) -> str:
        seconds = time.perf_counter() - self._start
        first = f" (the first after {self._first:.2f} s)" if self._first else ""
        per_step = 1 + self._accepted / max(1, self._steps)
        drafts = f", {self._accepted} of {self._drafted} drafts accepted" if self._drafted else ""
        rates = f"{self._tokens / seconds:.1f} tokens/s, {per_step:.2f} tokens per step"
        return f"{counted(self._tokens, 'token')} in {seconds:.2f} s{first}: {rates}{drafts}"
