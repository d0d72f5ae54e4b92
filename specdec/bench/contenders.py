"""The drafters that a benchmark compares, checked before any weight is read."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import PurePath
from typing import Any

from specdec.config import SpeculativeConfig
from specdec.drafters.choice import Choice
from specdec.drafters.registry import select_drafter
from specdec.models.checkpoint.files import is_folder
from specdec.models.source import ModelSource

_K = "num_speculative_tokens"


def contenders(
    configs: Sequence[dict[str, Any]], depths: Sequence[int | str], target: ModelSource
) -> list[tuple[str, dict[str, Any]]]:
    """A name and a `speculative_config` for each drafter at each of `depths`.

    With no `depths`, a drafter runs at the depth in its config, or else at its usual depth and at "auto".
    """
    found: list[tuple[str, dict[str, Any]]] = []
    for number, config in enumerate(configs, 1):
        parsed = _parse(config)
        if parsed.checkpoint and not is_folder(parsed.checkpoint):  # each depth loads it again
            config = config | {"revision": Choice(parsed, target).checkpoint.commit}
            parsed = _parse(config)
        spec = select_drafter(replace(parsed, num_speculative_tokens="auto"), target)
        if spec.method is None:
            continue
        name = f"{spec.method}:{PurePath(parsed.model).name}" if parsed.model else spec.method
        name += " lookup" * bool(parsed.lookup) + f" tree={parsed.tree_nodes}" * bool(parsed.tree_nodes)
        name += f"#{number}" if any(name == known for known, _ in found) else ""
        usual: list[int | str] = [spec.depth] if target.dummy else [spec.depth, "auto"]
        for depth in depths or (usual if config.get(_K) is None else [config[_K]]):
            each = config | {_K: _parse({_K: depth}).num_speculative_tokens}
            if each[_K] and all(each != known for _, known in found):  # plain decoding is always run
                found.append((name, each))
    return found


def _parse(config: dict[str, Any]) -> SpeculativeConfig:
    return SpeculativeConfig.parse("speculative_config", config)
