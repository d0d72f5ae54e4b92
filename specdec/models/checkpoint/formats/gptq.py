"""GPTQ and AWQ: unsigned codes in 32-bit words, stored inputs first, with a zero and a scale for each group."""

import re
from functools import cached_property, partial
from typing import Any, NamedTuple

from torch import Tensor

from specdec.common import checks
from specdec.models.checkpoint.codes import Codes, Scheme
from specdec.models.checkpoint.formats.parts import FLOATS, Blocks, Parts, with_zeros
from specdec.models.checkpoint.formats.patterns import Modules
from specdec.models.checkpoint.formats.quantized import (
    Quantized,
    distinct,
    group_size,
    module_names,
    one_of,
    optional,
    section,
)
from specdec.models.checkpoint.formats.unpacking import unpacked, unpacked_awq
from specdec.models.checkpoint.tensors import Stored

_ONES = {4: 0x11111111, 8: 0x01010101}  # a 1 in each field of a word


class _Setting(NamedTuple):
    bits: int
    group: int | None
    symmetric: bool


class _Words(Quantized):
    """The config's overrides say which settings there are, and a module's shapes say which of them is its own."""

    dtype = "float16"
    widths: tuple[int, ...]

    def _read_settings(self) -> None:
        settings = self.settings
        one_of("data_type", settings.get("data_type") or "int", ["int", "int_sym", "int_asym"])
        self._usual = self._setting(settings)
        self.ignored = module_names(settings, "modules_to_not_convert")
        if not optional(settings, "lm_head", checks.flag, False):
            self.ignored.append("lm_head")
        self._overrides: list[tuple[str, _Setting | None]] = []
        for key in ("dynamic", "extra_config"):  # GPTQModel's and auto-round's
            for pattern, own in section(settings, key).items():
                own = checks.mapping(f"{key}[{pattern!r:.80}]", own or {})
                skipped = pattern.startswith("-:") or own.get("bits") in (16, 32)
                if key == "dynamic" or "\\" in pattern or "*" in pattern:
                    pattern = "re:" + pattern.removeprefix("-:").removeprefix("+:")
                self._overrides.append((pattern, None if skipped else self._setting(settings | own)))
        self._choices = distinct([self._usual, *(own for _, own in self._overrides if own)])

    def _setting(self, settings: dict[str, Any]) -> _Setting:
        bits = one_of("bits", settings.get("bits", settings.get("w_bit")), self.widths)
        group = group_size("group_size", settings.get("group_size", settings.get("q_group_size", 128)))
        return _Setting(bits, group, self._symmetric(settings))

    def _gather(self, name: str, tensor: Stored, stored: dict[str, Stored]) -> None:
        if not name.endswith(".qweight"):
            return
        parts = self._parts(stored, name.removesuffix("qweight"))
        words = parts.take("qweight", ["I32"])
        if len(words.shape) != 2 or parts.peek("weight"):
            raise parts.refuse("qweight", "must be one matrix, and its module's only weight")
        bits = self._bits(parts)
        outputs, inputs = self._shape(words, bits)
        groups = [each.group for each in self._choices if each.bits == bits]
        # Transposed, a group is a block of rows.
        scales, blocks = parts.take_scales("scales", FLOATS, (inputs, outputs), [Blocks(each, 1) for each in groups])
        zeros = parts.take("qzeros", ["I32"], [(blocks.grid((inputs, outputs))[0], -(-outputs * bits // 32))])
        if parts.peek("g_idx") or (self.settings.get("desc_act") and len(scales.shape) > 1 and scales.shape[0] > 1):
            parts.check_order("g_idx", inputs, blocks.rows)
        read_zeros = partial(self._read_zeros, zeros, bits, outputs)
        # Zeros are a small part of a file, and writers do not always say that all are in the middle of the range.
        offsets = bool(read_zeros().any())

        def read() -> Codes:
            by_row = scales.read().view(-1, outputs).T.float().contiguous()
            return with_zeros(self._codes(words.read(), bits), by_row, read_zeros() if offsets else None)

        scheme = Scheme(f"int{bits}", blocks.rows, offsets)
        stored[f"{parts.stem}weight"] = Stored.quantized((outputs, inputs), scheme, read)

    def _bits(self, parts: Parts) -> int:
        """A row of zeros is packed, and one of scales is not."""
        zeros, scales = parts.peek("qzeros"), parts.peek("scales")
        for bits, *_ in self._choices:
            if zeros and scales and zeros.shape[1:] == tuple(-(-size * bits // 32) for size in scales.shape[1:]):
                return bits
        return self._usual.bits

    @cached_property
    def _overridden(self) -> list[tuple[Modules, _Setting | None]]:
        settings = dict.fromkeys(own for _, own in self._overrides)
        return [(Modules(pattern for pattern, own in self._overrides if own == each), each) for each in settings]

    def _dummy_scheme(self, module: str) -> Scheme | None:
        setting = next((own for modules, own in self._overridden if module in modules), self._usual)
        return Scheme(f"int{setting.bits}", setting.group, not setting.symmetric) if setting else None

    def _symmetric(self, settings: dict[str, Any]) -> bool:
        return optional(settings, "sym", checks.flag, True)

    def _shape(self, words: Stored, bits: int) -> tuple[int, int]:
        raise NotImplementedError

    def _codes(self, words: Tensor, bits: int) -> Tensor:
        raise NotImplementedError

    def _read_zeros(self, zeros: Stored, bits: int, outputs: int) -> Tensor:
        """(outputs, groups), centred like the codes."""
        raise NotImplementedError


class Gptq(_Words):
    names: tuple[str, ...] = ("gptq", "gptq_marlin", "auto_gptq", "moe_wna16")
    widths = (4, 8)

    def _read_settings(self) -> None:
        super()._read_settings()
        settings = self.settings
        optional(settings, "desc_act", checks.flag, False)
        layout = "marlin" if settings.get("is_marlin_format") else settings.get("checkpoint_format")
        self._version_1 = self._is_version_1(layout or settings.get("format") or "gptq")
        base = settings.get("model_file_base_name")  # AutoGPTQ's name for the weights
        if not (isinstance(base, str) and re.fullmatch(r"\w[\w.-]{0,200}", base, re.ASCII)):
            base = f"gptq_model-{self._usual.bits}bit-{self._usual.group or -1}g"
        self.checkpoint.weight_names += (f"{base}.safetensors",)

    def _is_version_1(self, layout: Any) -> bool:
        return one_of("checkpoint_format", layout, ("gptq", "gptq_v2")) == "gptq"

    def _shape(self, words: Stored, bits: int) -> tuple[int, int]:
        return words.shape[1], words.shape[0] * 32 // bits

    def _codes(self, words: Tensor, bits: int) -> Tensor:
        return unpacked(words.T, bits)

    def _read_zeros(self, zeros: Stored, bits: int, outputs: int) -> Tensor:
        # Version 1 takes 1 from each zero. It does so a word at a time, so a zero of 0 has borrowed from the next.
        words = zeros.read() + _ONES[bits] * self._version_1
        return unpacked(words, bits)[:, :outputs].T.contiguous()


class Awq(_Words):
    names: tuple[str, ...] = ("awq", "awq_marlin", "auto_awq", "moe_wna16")
    widths = (4,)

    def _read_settings(self) -> None:
        super()._read_settings()
        for key in ("version", "format", "checkpoint_format"):
            one_of(key, self.settings.get(key) or "gemm", ["gemm"])

    def _symmetric(self, settings: dict[str, Any]) -> bool:
        return optional(settings, "sym", checks.flag, not optional(settings, "zero_point", checks.flag, True))

    def _shape(self, words: Stored, bits: int) -> tuple[int, int]:
        return words.shape[1] * 8, words.shape[0]

    def _codes(self, words: Tensor, bits: int) -> Tensor:
        return unpacked_awq(words)

    def _read_zeros(self, zeros: Stored, bits: int, outputs: int) -> Tensor:
        return self._codes(zeros.read(), bits)


class AutoRoundGptq(Gptq):
    names = ("auto-round", "inc", *Gptq.names)

    def _is_version_1(self, layout: Any) -> bool:
        packings = ("auto_round:auto_gptq", "auto_round:gptq", "auto_round:gptqmodel", "auto_round")
        return one_of("packing_format", self.settings.get("packing_format") or packings[0], packings) in packings[:2]


class AutoRoundAwq(Awq):
    names = ("auto-round", "inc", *Awq.names)
