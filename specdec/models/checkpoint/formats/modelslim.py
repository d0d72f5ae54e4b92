"""8-bit weights as Huawei's ModelSlim writes them for Ascend, with a description that gives each tensor's scheme."""

from dataclasses import replace
from functools import cached_property, partial

import torch
from torch import Tensor

from specdec.errors import SpecdecError
from specdec.models.checkpoint.codes import Codes, Scheme
from specdec.models.checkpoint.formats.parts import CHANNEL, FLOATS, TENSOR, Blocks, Parts, with_zeros
from specdec.models.checkpoint.formats.patterns import Modules
from specdec.models.checkpoint.formats.quantized import Quantized, group_size, one_of
from specdec.models.checkpoint.formats.smoothing import choose_norms, fold_norm_biases
from specdec.models.checkpoint.tensors import Stored

_SCHEMES = ("W8A8", "W8A8_DYNAMIC", "W8A8_MIX", "W8A16")
_STATIC_PARTS = ("input_scale", "input_offset", "deq_scale", "quant_bias")
_SAMPLED_ROWS = 8  # enough to tell whether a module has a bias
_SUMMED_ROWS = 256  # at a time, since torch widens what it sums


class ModelSlim(Quantized):
    names = ("ascend", "modelslim")

    def tensors(self) -> dict[str, Stored]:
        tensors = super().tensors()
        choose_norms(self.checkpoint.name, tensors)
        fold_norm_biases(tensors)
        return tensors

    def _read_settings(self) -> None:
        settings = self.settings
        if isinstance(metadata := settings.get("metadata"), dict) and metadata.get("quarot"):
            raise SpecdecError("it rotates activations as it runs (quarot), which is not supported.")
        self._schemes = {
            name: one_of(f"the scheme of {name!r:.100}", scheme, ("FLOAT", *_SCHEMES))
            for name, scheme in settings.items()
            if name.endswith(".weight")
        }
        if not self._schemes:
            raise SpecdecError("its quant_model_description.json is missing, or describes no weight.")
        size = settings.get("group_size")
        self._group = group_size("group_size", size) if size else None
        # Each version of the tool has its own name for the weights.
        indexes = self.checkpoint.folder.glob("quant_model_weight*.safetensors.index.json")
        endings = ("s", *(f"_{scheme.lower()}" for scheme in _SCHEMES), "")
        self.checkpoint.weight_names = (
            *sorted(path.name.removesuffix(".index.json") for path in indexes),
            *(f"quant_model_weight{ending}.safetensors" for ending in endings),
            *self.checkpoint.weight_names,
        )

    def _gather(self, name: str, tensor: Stored, stored: dict[str, Stored]) -> None:
        if not name.endswith(".weight"):
            return
        parts, scheme = self._parts(stored, name.removesuffix("weight")), self._schemes.get(name, "FLOAT")
        if scheme == "FLOAT":
            if tensor.dtype == "I8":
                raise parts.refuse("weight", "is I8, but quant_model_description.json gives it no such scheme")
            return
        if tensor.is_float and len(tensor.shape) == 1:  # a norm that takes the name of the scheme that it serves
            return
        weight = parts.take("weight", ["I8"])
        if len(weight.shape) != 2:
            raise parts.refuse("weight", "must be one matrix")
        if scheme == "W8A8":
            static = _Static(parts, weight)
            stored[name] = Stored.quantized(weight.shape, Scheme("int8", activations=True), static.codes)
            stored[f"{parts.stem}bias"] = static.stored_bias()  # the vendor's op ignores a float one beside it
        else:
            stored[name] = self._scaled(parts, weight, activations=scheme != "W8A16")
        parts.drop("weight_scale", "weight_offset", *_STATIC_PARTS)

    def _scaled(self, parts: Parts, weight: Stored, activations: bool) -> Stored:
        shape = weight.shape
        scales, blocks = parts.take_scales("weight_scale", FLOATS, shape, [CHANNEL, Blocks(1, self._group)])
        zeros = parts.take("weight_offset", FLOATS, blocks.shapes(shape)) if parts.peek("weight_offset") else None
        if zeros and not zeros.read().any():
            zeros = None

        def read() -> Codes:
            by_row = blocks.by_row(scales.read(), shape)
            return with_zeros(weight.read(), by_row, blocks.by_row(zeros.read(), shape) if zeros else None)

        return Stored.quantized(shape, Scheme("int8", blocks.columns, zeros is not None, activations), read)

    @cached_property
    def _modules(self) -> dict[str, Modules]:
        names = {name.removesuffix(".weight"): scheme for name, scheme in self._schemes.items()}
        return {each: Modules(name for name, scheme in names.items() if scheme == each) for each in _SCHEMES}

    def _dummy_scheme(self, module: str) -> Scheme | None:
        scheme = next((scheme for scheme, modules in self._modules.items() if module in modules), None)
        return Scheme("int8", self._group, activations=scheme != "W8A16") if scheme else None


class _Static:
    """A module that was made to compute (codes @ round(x / input_scale + input_offset) + quant_bias) * deq_scale.

    We round inputs by scales of our own, so the fixed one is taken back out of the weight's scale and the bias.
    """

    def __init__(self, parts: Parts, weight: Stored) -> None:
        self._weight, one, rows = weight, TENSOR.shapes(weight.shape), CHANNEL.shapes(weight.shape)
        self._input_scale = parts.take("input_scale", FLOATS, one)
        self._input_offset = parts.take("input_offset", (*FLOATS, "I8", "I32"), one)
        self._deq_scale = parts.take("deq_scale", ("F32", "I64"), rows)
        self._quant_bias = parts.take("quant_bias", ["I32"], rows)

    def codes(self) -> Codes:
        return Codes(self._weight.read(), (self._output_scales() / self._input_scale.read().float().view(()))[:, None])

    def stored_bias(self) -> Stored:
        """Every module has a `quant_bias`, so only its values show whether there is a bias in it."""
        rows = self._weight.shape[0]
        stored = Stored((rows,), "F32", partial(self._bias, rows))
        return replace(stored, optional=not self._bias(min(rows, _SAMPLED_ROWS)).any())

    def _output_scales(self) -> Tensor:
        scales = self._deq_scale.read().flatten()
        return scales if scales.is_floating_point() else scales.int().view(torch.float32)  # the bits of a float32

    def _bias(self, rows: int) -> Tensor:
        codes = self._weight.part((slice(0, rows), slice(0, self._weight.shape[1])))
        sums = torch.cat([some.sum(1, dtype=torch.int32) for some in codes.split(_SUMMED_ROWS)])
        correction = sums.double() * self._input_offset.read().double().view(())
        steps = self._quant_bias.read().flatten()[:rows] + correction
        steps[steps.abs() <= 0.5 + correction.abs() * 2**-23] = 0  # what the writer's rounding leaves of no bias
        return (steps * self._output_scales()[:rows]).float()
