"""A reader for each way of storing quantized weights."""

from typing import Any

from specdec.common.textfiles import read_json_object
from specdec.errors import SpecdecError
from specdec.models.checkpoint.files import Checkpoint
from specdec.models.checkpoint.formats.base import Format
from specdec.models.checkpoint.formats.compressed_tensors import CompressedTensors
from specdec.models.checkpoint.formats.fp8 import Fp8
from specdec.models.checkpoint.formats.gptq import AutoRoundAwq, AutoRoundGptq, Awq, Gptq
from specdec.models.checkpoint.formats.modelopt import ModelOpt
from specdec.models.checkpoint.formats.modelslim import ModelSlim
from specdec.models.checkpoint.formats.mxfp4 import Mxfp4
from specdec.models.checkpoint.formats.quantized import Quantized
from specdec.models.checkpoint.tensors import stored_tensors

_METHODS: dict[str, type[Quantized]] = {
    "fp8": Fp8,
    "compressed-tensors": CompressedTensors,
    "awq": Awq,
    "gptq": Gptq,
    "auto-round": AutoRoundGptq,
    "modelopt": ModelOpt,
    "mxfp4": Mxfp4,
    "ascend": ModelSlim,
}
_ALIASES = {"compressed_tensors": "compressed-tensors", "modelopt_fp4": "modelopt", "modelslim": "ascend"}
# Where older writers put their settings: the file, the method that it implies, and keys of which it has one.
_SIDE_FILES = (
    ("hf_quant_config.json", "modelopt", {"quantization", "quant_algo"}),
    ("quantize_config.json", "gptq", {"bits"}),
    ("quant_config.json", "awq", {"w_bit", "bits"}),
)


def read_format(checkpoint: Checkpoint) -> Format:
    if checkpoint.gguf:
        from specdec.models.checkpoint.formats.gguf import Gguf

        return Gguf(checkpoint)
    if not (settings := _settings(checkpoint)):
        return Format(checkpoint)
    method = _method(settings) if isinstance(settings, dict) else None
    if method not in _METHODS:
        label = settings.get("quant_method") or settings if isinstance(settings, dict) else settings
        raise SpecdecError(
            f"{checkpoint.name} uses unsupported quantization ({label!r:.100}). Supported: {', '.join(_METHODS)}, GGUF."
        )
    if method == "auto-round" and "awq" in str(settings.get("packing_format")):
        return AutoRoundAwq(checkpoint, settings)
    return _METHODS[method](checkpoint, settings)


def _settings(checkpoint: Checkpoint) -> Any:
    # ModelSlim may copy the config of the model that it started from, with that one's quantization.
    if descriptions := sorted(checkpoint.folder.glob("quant_model_description*.json")):
        return read_json_object(descriptions[0]) | {"quant_method": "ascend"}
    sections = [each for each in (checkpoint.config, checkpoint.config.get("text_config")) if isinstance(each, dict)]
    if settings := next(filter(None, (each.get("quantization_config") for each in sections)), None):
        return settings
    for old in (each.get("compression_config") for each in sections):
        if isinstance(old, dict) and old.get("config_groups"):  # without them, it tells only of pruning
            return old | {"quant_method": "compressed-tensors"}
    for name, method, keys in _SIDE_FILES:
        if (path := checkpoint.folder / name).is_file() and keys & (side := read_json_object(path)).keys():
            return None if _is_plain(checkpoint) else side | {"quant_method": side.get("quant_method") or method}
    return None


def _is_plain(checkpoint: Checkpoint) -> bool:
    """A dequantized or merged copy may keep its source's side file. Nothing is downloaded to find out."""
    try:
        tensors = {} if checkpoint.commit else stored_tensors(checkpoint)
    except SpecdecError:  # the format may have its own name for the weights
        return False
    return bool(tensors) and all(each.is_float and not name.endswith("_scale") for name, each in tensors.items())


def _method(settings: dict[str, Any]) -> str | None:
    if isinstance(method := settings.get("quant_method"), str):
        return _ALIASES.get(method.lower(), method.lower())
    if method is None and "quant_algo" in settings:
        return "modelopt"
    return "ascend" if method is None and "model_quant_type" in settings else None
