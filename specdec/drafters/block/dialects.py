"""How each publisher of block drafters spells its config, and what it leaves unsaid."""

from dataclasses import dataclass, field
from typing import Any

from specdec.common import checks
from specdec.drafters.source import HeadSource
from specdec.errors import SpecdecError


@dataclass(frozen=True, kw_only=True)
class Dialect:
    defaults: dict[str, Any]  # for the drafter's keys
    layer_defaults: dict[str, Any] = field(default_factory=dict)
    second: bool = False  # DFlash 2
    spreads_taps: bool = False  # unless it names them, it has one for each of its layers, evenly spaced
    own_tables: bool = False  # its files hold an embedding and an output head
    scaled_rows: bool = False  # it was trained on the target's embedding as the target scales it
    window_slack: int = 0  # 1 where a key that is a whole window away is still seen
    fc: str = "fc"
    context_norm: str = "hidden_norm"


_DFLASH2 = {"conv_kernel_size": 2, "conv_group_size": 16, "selector_rank": 256, "selector_top_k": 16}
_DSPARK = {"block_size": 16, "sample_from_anchor": True, "markov_rank": 0}
_BY_ARCHITECTURE = {
    "DFlashDraftModel": Dialect(defaults={"block_size": 16}, spreads_taps=True, scaled_rows=True),
    "DFlash2DraftModel": Dialect(
        defaults={"block_size": 16} | _DFLASH2, second=True, spreads_taps=True, scaled_rows=True
    ),
    "DSparkDraftModel": Dialect(defaults=_DSPARK, spreads_taps=True),
    "Qwen3DSparkModel": Dialect(defaults=_DSPARK, own_tables=True),
    "MuseGlimmerAssistantModel": Dialect(
        defaults={"block_size": 16, "is_causal": False},
        layer_defaults={"rope_theta": 500_000.0, "rms_norm_eps": 1e-5, "use_sliding_window": True},
        window_slack=1,
        fc="encoder.fc",
        context_norm="encoder.output_norm_enc",
    ),
}
_SPECULATORS = {
    "dflash": Dialect(defaults={"block_size": 8}),
    "dflash2": Dialect(defaults={"block_size": 8, "sliding_window_non_causal": True} | _DFLASH2, second=True),
    "dspark": Dialect(
        defaults={
            "block_size": 8,
            "markov_rank": 256,
            "enable_confidence_head": True,
            "confidence_head_with_markov": True,
        }
    ),
}


def dialect_of(source: HeadSource) -> Dialect:
    """speculators comes first, since its `architectures` repeats the others'."""
    if source.speculators:
        return _SPECULATORS[source.config["speculators_model_type"]]
    if source.architecture not in _BY_ARCHITECTURE:
        raise SpecdecError(
            f"{source.name} is not a block drafter: its architecture is {source.architecture!r:.80}. "
            f"Known: {', '.join(_BY_ARCHITECTURE)}, and speculators' {', '.join(_SPECULATORS)}."
        )
    name = source.architecture
    return _BY_ARCHITECTURE[
        "DSparkDraftModel" if name.startswith("DFlash") and source.recognise() == "dspark" else name
    ]


class Keys:
    """A drafter's settings: those in `dflash_config`, then at the top level, then its layers', then the dialect's."""

    def __init__(self, source: HeadSource, dialect: Dialect) -> None:
        self.layers = source.section("transformer_layer_config") if source.speculators else source.config
        self._name = source.name
        self._sections = source.section("dflash_config"), source.config, self.layers, dialect.defaults

    def get(self, key: str) -> Any:
        return next((each[key] for each in self._sections if each.get(key) is not None), None)

    def flag(self, key: str, default: bool = False) -> bool:
        value = self.get(key)
        return default if value is None else checks.flag(f"{key} of {self._name}", value)

    def integer(self, key: str, low: int, high: int) -> int:
        return checks.integer(f"{key} of {self._name}", self.get(key), low, high)

    def number(self, key: str, default: float) -> float:
        value = self.get(key)
        return default if value is None else checks.number(f"{key} of {self._name}", value, 0, 1e6)
