"""The drafters that a benchmark compares, checked before any weight is read."""

from collections.abc import Sequence
from pathlib import PurePath
from typing import Any

from specdec.config import SpeculativeConfig
from specdec.drafters.select import select_drafter
from specdec.models.source import ModelSource


def contenders(
    configs: Sequence[dict[str, Any]], depths: Sequence[int], target: ModelSource
) -> list[tuple[str, dict[str, Any]]]:
    """A name and a `speculative_config` for each drafter at each of `depths`, or at its own if there are none."""
    found: list[tuple[str, dict[str, Any]]] = []
    for number, config in enumerate(configs, 1):
        name = ""
        for each in [config | {"num_speculative_tokens": k} for k in depths] or [config]:
            parsed = SpeculativeConfig.parse("speculative_config", each)
            method = select_drafter(parsed, target).method
            if method is None or any(each == known for _, known in found):  # plain decoding is always run
                continue
            if not name:
                name = f"{method}:{PurePath(parsed.model).name}" if parsed.model else method
                name += f"#{number}" if any(name == known for known, _ in found) else ""
            found.append((name, each))
    return found
