"""Choosing what runs a checkpoint: a native family, or transformers' own code."""

import json
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import transformers

from specdec.common import checks
from specdec.errors import SpecdecError
from specdec.models.architecture import MAX_LAYERS, Declined
from specdec.models.families.base import Family
from specdec.models.families.table import FAMILIES
from specdec.models.general import UnsupportedError

T = TypeVar("T")

# How the name of a class ends if its weights can be a text generator's. A bare trunk's are, with a tied head.
_GENERATORS = ("ForCausalLM", "ForConditionalGeneration", "WithValueHead", "Model")


def read_family(name: str, raw: dict[str, Any], model_impl: str = "auto") -> Family:
    """`raw` is a config.json in any of the spellings that transformers reads. `name` is for messages."""
    kind, raw = _model_type(name, raw), json.loads(json.dumps(raw), object_hook=_untagged)
    why = f"there is no native family for the model_type {kind!r}"
    if kind in FAMILIES:
        family, why = FAMILIES[kind][1], "model_impl asks for it"
        raw = family.respelt(raw)
        if model_impl != "transformers":
            try:
                return read_config(name, raw, family)
            except SpecdecError as error:
                if model_impl == "native" or not isinstance(error.__cause__, Declined):
                    raise
                why = f"its native family declines it ({str(error.__cause__).removesuffix('.')})"
    elif model_impl == "native":
        raise SpecdecError(f"model_impl is native, but for {name} {why}. Leave it out to run transformers' code.")

    from specdec.models.families.general import General  # it imports transformers' model code, which takes seconds

    try:
        return read_config(name, raw, partial(General, why=why))
    except SpecdecError as error:
        if kind in FAMILIES and model_impl == "auto":
            raise SpecdecError(f"{error} transformers' code was tried since {why}.") from error
        raise


def read_config(name: str, raw: dict[str, Any], reader: Callable[[Any], T]) -> T:
    """What `reader` makes of transformers' config object for `raw`."""
    try:
        for section in (raw, raw.get("text_config") or {}):
            checks.integer("num_hidden_layers", section.get("num_hidden_layers", 1), 1, MAX_LAYERS)
        return reader(transformers.AutoConfig.for_model(**raw))
    except UnsupportedError as error:
        raise SpecdecError(f"{name} has an unsupported architecture, {raw['model_type']}: {error}.") from error
    except Exception as error:  # transformers raises many types for a bad config
        cause = " ".join(str(error).split()) + " is unknown or missing." * isinstance(error, KeyError)
        raise SpecdecError(f"The config of {name} cannot be used: {cause}") from error


def _untagged(section: dict[str, Any]) -> Any:
    """transformers saves an infinity as {"__float__": "Infinity"}."""
    tagged = section.get("__float__") if len(section) == 1 else None
    return float(tagged) if tagged in ("Infinity", "-Infinity", "NaN") else section


def _model_type(name: str, raw: dict[str, Any]) -> str:
    """As in transformers, `model_type` decides. `architectures` is only what saved the weights."""
    kind, classes = raw.get("model_type"), raw.get("architectures") or []
    classes = classes if isinstance(classes, list) else [classes]
    start = f"{name} has an unsupported architecture: {classes or kind!r:.200}"
    if not (isinstance(kind, str) and (kind in FAMILIES or kind in transformers.CONFIG_MAPPING)):
        for usual, (title, _) in FAMILIES.items():
            if title in classes:
                found = "no model_type" if kind is None else f"an unsupported model_type, {kind!r:.60}"
                raise SpecdecError(f"{name} has {found}. {title} is supported only with the model_type {usual!r}.")
        raise SpecdecError(
            f"{start}. transformers {transformers.__version__} does not know its model_type, {kind!r:.60}, and code in "
            "a checkpoint is never run."
        )
    if not classes or (kind in FAMILIES and FAMILIES[kind][0] in classes):
        return kind
    known = () if kind in FAMILIES else dir(transformers)  # a checkpoint may keep the code that transformers took in
    if any(f".{each}'" in repr(raw.get("auto_map")) and each not in known for each in classes):
        raise SpecdecError(f"{start} is defined by code in the checkpoint, which is never run.")
    if not all(str(each).endswith(_GENERATORS) and "eagle" not in str(each).lower() for each in classes):
        encoder = " It is an encoder, and only decoders are supported." * str(classes[0]).endswith("ForMaskedLM")
        raise SpecdecError(f"{start} does not generate text.{encoder}")
    return kind
