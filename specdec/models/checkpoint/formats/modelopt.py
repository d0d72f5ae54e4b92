"""FP8 and NVFP4 as NVIDIA's Model Optimizer exports them."""

from functools import cached_property
from typing import Any

from specdec.common import checks
from specdec.models.checkpoint.codes import Codes, Scheme
from specdec.models.checkpoint.formats.parts import CHANNEL, FLOATS, TENSOR, Blocks, Parts, read_fp4, scaled_bytes
from specdec.models.checkpoint.formats.patterns import Modules
from specdec.models.checkpoint.formats.quantized import (
    Quantized,
    distinct,
    group_size,
    module_names,
    one_of,
    section,
)
from specdec.models.checkpoint.tensors import Stored

_FP8 = ("FP8", "FP8_PER_CHANNEL_PER_TOKEN")
_FP4 = ("NVFP4", "W4A16_NVFP4")
_MIXED = "MIXED_PRECISION"


class ModelOpt(Quantized):
    names: tuple[str, ...] = ("modelopt",)

    def _read_settings(self) -> None:
        # hf_quant_config.json has a section for what a config.json has at its top.
        settings = section(self.settings, "quantization") or self.settings
        self.ignored = module_names(settings, "exclude_modules", "ignore")
        cache = settings.get("kv_cache_quant_algo") or settings.get("kv_cache_scheme") or "FP8"
        self.fp8_cache = cache == "FP8" or (isinstance(cache, dict) and cache.get("num_bits") == 8)
        self._layers: dict[str, Scheme] = {}
        if settings.get("quant_algo") == _MIXED:
            layers = checks.mapping("quantized_layers", settings.get("quantized_layers"))
            self._layers = {name: _scheme(checks.mapping("A quantized layer", own)) for name, own in layers.items()}
        elif settings.get("quant_algo") is not None or not settings.get("kv_cache_quant_algo"):
            self._layers = {"*_proj*": _scheme(settings)}
        self._schemes = distinct(self._layers.values())
        if settings.get("quant_algo") == _MIXED:
            self.names = ("modelopt", "modelopt_mixed")
        elif any(scheme.kind == "e2m1" for scheme in self._schemes):
            self.names = ("modelopt_fp4", "modelopt")

    def _gather(self, name: str, tensor: Stored, stored: dict[str, Stored]) -> None:
        kind = {"F8_E4M3": "e4m3", "U8": "e2m1"}.get(tensor.dtype)
        if not kind or not name.endswith((".weight", "_proj")):
            return
        parts = self._parts(stored, name)
        if parts.peek("_weight_scale"):
            raise parts.refuse("", "is a stack of experts, and ModelOpt's are read only if stored one by one")
        weight = parts.take("", [tensor.dtype])
        if not (groups := [scheme.group for scheme in self._schemes if scheme.kind == kind]):
            raise parts.refuse("", f"is {tensor.dtype}, which the config's quant_algo does not call for")
        if kind == "e2m1":
            stored[name] = _fp4(parts, weight, groups)
        else:
            scales, blocks = parts.take_scales("_scale", FLOATS, weight.shape, [TENSOR, CHANNEL])
            stored[name] = scaled_bytes(weight, scales, blocks, activations=True)

    @cached_property
    def _modules(self) -> list[tuple[Modules, Scheme]]:
        return [(Modules(name for name, own in self._layers.items() if own == each), each) for each in self._schemes]

    def _dummy_scheme(self, module: str) -> Scheme | None:
        return next((scheme for modules, scheme in self._modules if module in modules), None)


def _scheme(settings: dict[str, Any]) -> Scheme:
    if one_of("quant_algo", settings.get("quant_algo"), (*_FP8, *_FP4)) in _FP8:
        return Scheme("e4m3", activations=True)
    return Scheme("e2m1", group_size("group_size", settings.get("group_size") or 16))


def _fp4(parts: Parts, packed: Stored, groups: list[int | None]) -> Stored:
    shape = (*packed.shape[:-1], 2 * packed.shape[-1])
    scales, blocks = parts.take_scales("_scale", ["F8_E4M3"], shape, [Blocks(1, group) for group in groups])
    factor = parts.take("_scale_2", FLOATS, TENSOR.shapes(shape))

    def read() -> Codes:
        return Codes(read_fp4(packed), blocks.by_row(scales.read(), shape) * TENSOR.by_row(factor.read(), shape))

    return Stored.quantized(shape, Scheme("e2m1", blocks.columns), read)
