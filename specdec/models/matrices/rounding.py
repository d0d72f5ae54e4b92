"""What the option `quantization` means for one checkpoint."""

from collections.abc import Callable, Mapping

from specdec.errors import SpecdecError
from specdec.models.checkpoint.codes import Scheme
from specdec.models.checkpoint.formats.base import Format
from specdec.models.checkpoint.tensors import Stored
from specdec.models.matrices.quantizers import MODES, scheme_for

Rounding = Callable[[str, int], Scheme | None]  # from a module's name and its inputs, what to round its floats to

DRAFTER_OPTION = "speculative_config.quantization"


class QuantizationOption:
    def __init__(self, stored: Format, asked: str | None, option: str = "quantization") -> None:
        """`option` is for messages."""
        self._format, self._asked, self._option = stored, asked or "auto", option
        if self._asked not in ("auto", *MODES, *stored.names):
            raise self._refusal()

    def rounding(self, tensors: Mapping[str, Stored] | None, listed_as: Callable[[str], str] = str) -> Rounding | None:
        """For these of its tensors, or for random ones. An MTP head may be in 16 bits where its model is not."""
        asked, agrees = self._asked, self._asked in ("auto", *self._format.names)
        if tensors is None and agrees:
            return (lambda module, inputs: self._format.dummy_scheme(listed_as(module))) if self._format.names else None
        if any(tensor.codes for tensor in (tensors or {}).values()):
            if not agrees:
                raise self._refusal()
            return None
        return (lambda module, inputs: scheme_for(asked, inputs)) if asked in MODES else None

    def _refusal(self) -> SpecdecError:
        start = f"{self._option} is {self._asked!r:.80}, but {self._format.checkpoint.name}"
        if names := self._format.names:
            return SpecdecError(f"{start} is quantized already, as {names[0]}. Leave {self._option} out.")
        return SpecdecError(f"{start} is not quantized. To quantize it as it loads, use one of: {', '.join(MODES)}.")
