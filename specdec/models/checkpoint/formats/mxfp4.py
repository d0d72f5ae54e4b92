"""`quant_method: mxfp4`, as gpt-oss has it: stacks of experts in 4-bit floats, with a power of two for every 32."""

from specdec.models.checkpoint.codes import Codes, Scheme
from specdec.models.checkpoint.formats.parts import read_scales
from specdec.models.checkpoint.formats.quantized import Quantized, module_names
from specdec.models.checkpoint.formats.unpacking import unpacked
from specdec.models.checkpoint.tensors import Stored

STACKS = (".experts.gate_up_proj", ".experts.down_proj")

_GROUP = 32
_SCHEME = Scheme("e2m1", _GROUP)


class Mxfp4(Quantized):
    names = ("mxfp4", "gpt_oss_mxfp4")

    def _read_settings(self) -> None:
        self.ignored = module_names(self.settings, "modules_to_not_convert")

    def _gather(self, name: str, tensor: Stored, stored: dict[str, Stored]) -> None:
        """A stack becomes (experts, outputs, inputs), with its rows in the file's order."""
        stack, _, role = name.rpartition("_")
        if role not in ("blocks", "scales") or not stack.endswith(STACKS):
            return
        parts = self._parts(stored, stack)
        scales = parts.take("_scales", ["U8"])
        blocks = parts.take("_blocks", ["U8"], [(*scales.shape, _GROUP // 2)])

        def read() -> Codes:
            return Codes(unpacked(blocks.read().flatten(-2), 4, centred=False), read_scales(scales))

        *rows, groups = scales.shape
        stored[stack] = Stored.quantized((*rows, groups * _GROUP), _SCHEME, read)

    def _dummy_scheme(self, module: str) -> Scheme | None:
        return _SCHEME if ".experts." in module else None
