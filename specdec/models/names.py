"""One name for each of a decoder's tensors, however the checkpoint spells it."""

import re
from collections.abc import Callable, Mapping
from dataclasses import replace

import torch

from specdec.errors import SpecdecError
from specdec.models.checkpoint.tensors import Stored

EMBEDDING, HEAD, TOWER = "model.embed_tokens", "lm_head", "model.visual."

# The modules around the trunk, which differ with the class that saved it and with transformers' version.
_WRAPPERS = re.compile(r"^((model|language_model)\.)*")
_OUTSIDE_TRUNK = (f"{HEAD}.", "mtp.")
# Modules that the next token's logits never pass through: other heads, and towers for a prompt's images.
_BESIDE_DECODER = (
    "mtp.",
    TOWER,
    *(f"model.{name}." for name in ("v_head", "value_head", "score", "classifier", "qa_outputs", "medusa_head")),
    *(f"model.{name}." for name in ("vision_tower", "mm_projector", "multi_modal_projector")),
)


def standard_name(name: str) -> str:
    """`norm.weight` and `model.language_model.norm.weight` are both `model.norm.weight`."""
    bare = _WRAPPERS.sub("", name)
    return bare if bare.startswith(_OUTSIDE_TRUNK) else f"model.{bare}"


def standardised(
    model: str, stored: Mapping[str, Stored], tied: bool, renamed: Callable[[str], str | None] = lambda name: name
) -> dict[str, Stored]:
    """`stored` by standard names. A `tied` table that is stored once is the embedding. `model` is for messages."""
    tensors: dict[str, Stored] = {}
    for name, tensor in stored.items():
        if (known := renamed(standard_name(name))) is None:
            continue
        own = replace(tensor, alias=tensor.alias or name)
        first = tensors.setdefault(known, own)
        if first is not own and not (first.dtype == own.dtype and torch.equal(first.read(), own.read())):
            raise SpecdecError(f"{model} holds one tensor twice, with different values: {first.alias} and {name}.")
    if tied and f"{EMBEDDING}.weight" not in tensors and f"{HEAD}.weight" in tensors:
        tensors[f"{EMBEDDING}.weight"] = tensors.pop(f"{HEAD}.weight")
    return tensors


def of_decoder(tensors: Mapping[str, Stored], others: tuple[str, ...]) -> dict[str, Stored]:
    """Without the modules beside the decoder, and those under the prefixes in `others`."""
    # An MTP layer is numbered like the trunk's, and a config may have stopped mentioning it.
    mtp_layers = (name.removesuffix("eh_proj.weight") for name in tensors if name.endswith(".eh_proj.weight"))
    beside = (*_BESIDE_DECODER, *others, *(prefix for prefix in mtp_layers if prefix.startswith("model.layers.")))
    return {name: tensor for name, tensor in tensors.items() if not name.startswith(beside)}
