"""Counting what a decode step must read from memory, which sets a floor under its time."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Reads:
    """In bytes. Norms, biases and rows of embeddings are too small to count."""

    weights: int = 0
    cache: Counter[int | None] = field(default_factory=Counter)  # attention window -> for each token within it

    def __add__(self, other: "Reads") -> "Reads":
        return Reads(self.weights + other.weights, self.cache + other.cache)

    def __mul__(self, times: int) -> "Reads":
        return sum([self] * times, Reads())

    def as_json(self) -> dict[str, Any]:
        return {
            "weights": self.weights,
            "kv": [{"window": window, "per_token": count} for window, count in self.cache.items()],
        }
