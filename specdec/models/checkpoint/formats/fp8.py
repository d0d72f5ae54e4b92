"""`quant_method: fp8`: 8-bit floats, with a scale for each tensor, row or block."""

from typing import Any

from specdec.models.checkpoint.codes import Scheme
from specdec.models.checkpoint.formats.parts import CHANNEL, FLOATS, TENSOR, scaled_bytes
from specdec.models.checkpoint.formats.quantized import Quantized, block_size, module_names, one_of, optional
from specdec.models.checkpoint.tensors import Stored

_INPUTS = ("dynamic", "static", "none")


class Fp8(Quantized):
    names = ("fp8",)

    def _read_settings(self) -> None:
        settings = self.settings
        one_of("fmt", settings.get("fmt") or "e4m3", ("e4m3", "e4m3fn", "float8_e4m3fn"))
        inputs = one_of("activation_scheme", settings.get("activation_scheme") or "dynamic", _INPUTS)
        self._activations = inputs != "none"
        self._blocks = optional(settings, "weight_block_size", block_size, None)
        self.ignored = ["lm_head", *module_names(settings, "ignored_layers", "modules_to_not_convert")]

    def _dtype(self, stated: list[Any]) -> str:
        return self.dtype if self._blocks else super()._dtype(stated)  # models trained in blocks overflow float16

    def _gather(self, name: str, tensor: Stored, stored: dict[str, Stored]) -> None:
        if not tensor.dtype.startswith("F8_E") or len(tensor.shape) < 2 or name.endswith(("_scale", "_scale_inv")):
            return
        parts = self._parts(stored, name)
        weight = parts.take("", ["F8_E4M3"])
        # Under either name, they multiply.
        suffixes = ("_scale_inv", "_scale") if self._blocks else ("_scale", "_scale_inv")
        suffix = next(filter(parts.peek, suffixes), suffixes[0])
        choices = [self._blocks] if self._blocks else [TENSOR, CHANNEL]
        scales, blocks = parts.take_scales(suffix, (*FLOATS, "F8_E8M0"), weight.shape, choices)
        stored[name] = scaled_bytes(weight, scales, blocks, self._activations)

    def _dummy_scheme(self, module: str) -> Scheme:
        return Scheme("e4m3", (self._blocks or CHANNEL).columns, activations=self._activations)
