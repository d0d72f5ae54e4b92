"""The supported families, by the `model_type` in a checkpoint's config."""

from collections.abc import Callable
from typing import Any, TypeVar

import transformers

from specdec.common import checks
from specdec.errors import SpecdecError
from specdec.models.architecture import MAX_LAYERS
from specdec.models.families import gemma, gpt_oss, nemotron_h, table
from specdec.models.families.base import Family

T = TypeVar("T")

# How the name of a class ends if its weights can be a text generator's. A bare trunk's are, with a tied head.
_GENERATORS = ("ForCausalLM", "ForConditionalGeneration", "WithValueHead", "Model")

FAMILIES = table.FAMILIES | gemma.FAMILIES | gpt_oss.FAMILIES | nemotron_h.FAMILIES


def read_family(name: str, raw: dict[str, Any]) -> Family:
    """`raw` is a config.json in any of the spellings that transformers reads. `name` is for messages."""
    family = _family(name, raw)
    return read_config(name, family.respelt(raw), family)


def read_config(name: str, raw: dict[str, Any], reader: Callable[[Any], T]) -> T:
    """What `reader` makes of transformers' config object for `raw`."""
    try:
        for section in (raw, raw.get("text_config") or {}):
            checks.integer("num_hidden_layers", section.get("num_hidden_layers", 1), 1, MAX_LAYERS)
        return reader(transformers.AutoConfig.for_model(**raw))
    except Exception as error:  # transformers raises many types for a bad config
        raise SpecdecError(f"The config of {name} cannot be used: {' '.join(str(error).split())}") from error


def _family(name: str, raw: dict[str, Any]) -> type[Family]:
    """As in transformers, `model_type` decides. `architectures` is only what saved the weights."""
    kind, classes = raw.get("model_type"), raw.get("architectures") or []
    classes = classes if isinstance(classes, list) else [classes]
    if isinstance(kind, str) and kind in FAMILIES:
        title, family = FAMILIES[kind]
        if not classes or title in classes:
            return family
        if any(f".{each}'" in repr(raw.get("auto_map")) for each in classes):
            raise SpecdecError(
                f"{name} has an unsupported architecture: {classes!r:.200} is defined by code in the checkpoint, "
                "which is never run."
            )
        if all(str(each).endswith(_GENERATORS) and "eagle" not in str(each).lower() for each in classes):
            return family
    for usual, (title, _) in FAMILIES.items():
        if title in classes:
            found = "no model_type" if kind is None else f"an unsupported model_type, {kind!r:.60}"
            raise SpecdecError(f"{name} has {found}. {title} is supported only with the model_type {usual!r}.")
    raise SpecdecError(
        f"{name} has an unsupported architecture: {classes or kind!r:.200} (model_type {kind!r:.60}). "
        f"Supported: {', '.join(title for title, _ in FAMILIES.values())}."
    )
