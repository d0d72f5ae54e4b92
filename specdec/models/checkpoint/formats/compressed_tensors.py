"""`quant_method: compressed-tensors`, which llm-compressor writes."""

from dataclasses import replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from specdec.common import checks
from specdec.errors import SpecdecError
from specdec.models.checkpoint.codes import Codes, Scheme
from specdec.models.checkpoint.formats.parts import (
    CHANNEL,
    FLOATS,
    TENSOR,
    Blocks,
    Parts,
    Shape,
    read_fp4,
    read_scales,
    with_zeros,
)
from specdec.models.checkpoint.formats.patterns import Modules
from specdec.models.checkpoint.formats.quantized import (
    Quantized,
    block_size,
    distinct,
    group_size,
    module_names,
    one_of,
    optional,
    section,
)
from specdec.models.checkpoint.formats.unpacking import unpacked
from specdec.models.checkpoint.tensors import Stored

_FORMATS = (
    *(f"{kind}-quantized" for kind in ("float", "int", "naive", "pack", "nvfp4-pack", "mxfp4-pack", "mxfp8")),
    "mixed-precision",
)
_KINDS = {("int", 4): "int4", ("int", 8): "int8", ("float", 4): "e2m1", ("float", 8): "e4m3"}
# The kinds of code that a tensor may hold, by its type.
_PLAIN = {"I8": ("int8", "int4"), "F8_E4M3": ("e4m3",)}
_PACKED = {"I32": ("int4", "int8"), "U8": ("e2m1",)}


class _Group(NamedTuple):
    """One of the config's groups, less its targets."""

    scheme: Scheme
    blocks: Blocks
    global_scale: bool  # NVFP4's, which divides the others
    reordered: bool


class CompressedTensors(Quantized):
    """The config says which schemes there are, and a module's tensors say which of them is its own."""

    names = ("compressed-tensors", "compressed_tensors")

    def _read_settings(self) -> None:
        settings = self.settings
        if settings.get("transform_config"):
            raise SpecdecError("it has a transform_config, and transforms of the activations are not supported.")
        if (sparsity := section(settings, "sparsity_config").get("format", "dense")) != "dense":
            raise SpecdecError(f"it has a sparsity_config, and sparse storage ({sparsity!r:.60}) is not supported.")
        cache = section(settings, "kv_cache_scheme")
        self.fp8_cache = (cache.get("type", "float"), cache.get("num_bits", 8)) == ("float", 8)
        self.ignored = module_names(settings, "ignore")
        self._targets: dict[_Group, list[str]] = {}
        for name, group in section(settings, "config_groups").items():
            if (group := checks.mapping(f"config_groups[{name!r:.60}]", group)).get("weights") is not None:
                one_of("format", group.get("format") or settings.get("format"), _FORMATS)
                self._targets.setdefault(_read_group(group), []).extend(module_names(group, "targets"))
        self._groups = distinct(self._targets)

    def _gather(self, name: str, tensor: Stored, stored: dict[str, Stored]) -> None:
        packed = name.endswith("_packed")
        if not packed and not (name.endswith((".weight", "_proj")) and tensor.dtype in _PLAIN):
            return
        parts, suffix = self._parts(stored, name.removesuffix("_packed")), "_packed" * packed
        if packed and parts.peek(""):
            raise parts.refuse(suffix, "must be its module's only weight")
        kinds = _PACKED if packed else _PLAIN
        weight = parts.take(suffix, kinds)
        if not (groups := [each for each in self._groups if each.scheme.kind in kinds[weight.dtype]]):
            raise parts.refuse(suffix, f"is {weight.dtype}, which none of the config_groups calls for")
        shape, groups = _shape(parts, weight, groups)
        group, scales = _take_scales(parts, shape, groups)
        stored[parts.stem] = _weight(parts, weight, shape, group, scales)

    @cached_property
    def _targeted(self) -> list[tuple[Modules, Scheme]]:
        """Modules that are named come before those of a class."""
        named = [(Modules(targets), group.scheme) for group, targets in self._targets.items()]
        linear = [(Modules(["*"]), group.scheme) for group, targets in self._targets.items() if "Linear" in targets]
        return named + linear

    def _dummy_scheme(self, module: str) -> Scheme | None:
        return next((scheme for modules, scheme in self._targeted if module in modules), None)


def _read_group(group: dict[str, Any]) -> _Group:
    weights = checks.mapping("weights", group["weights"])
    number = one_of("type", weights.get("type", "int"), ("int", "float"))
    bits = one_of("num_bits", weights.get("num_bits", 8), (4, 8))
    size = optional(weights, "group_size", group_size, None)
    implied = "tensor" if weights.get("group_size") is None else "group" if size else "channel"
    strategies = ("tensor", "channel", "group", "tensor_group", "block")
    strategy = one_of("strategy", weights.get("strategy") or implied, strategies)
    if strategy == "block":
        blocks = block_size("block_structure", weights.get("block_structure"))
    elif strategy.endswith("group"):
        blocks = Blocks(1, group_size("group_size", weights.get("group_size")))
    else:
        blocks = TENSOR if strategy == "tensor" else CHANNEL
    offsets = not optional(weights, "symmetric", checks.flag, True)
    if offsets and number == "float":
        raise SpecdecError("weights of type float must be symmetric.")
    inputs = section(group, "input_activations")
    activations = bool(inputs and bits == inputs.get("num_bits", 8) == 8 and inputs.get("type", "int") == number)
    scheme = Scheme(_KINDS[number, bits], blocks.columns, offsets, activations)
    return _Group(scheme, blocks, strategy == "tensor_group", weights.get("actorder") in ("group", "dynamic", True))


def _bits(group: _Group) -> int:
    return 4 if group.scheme.kind in ("int4", "e2m1") else 8


def _shape(parts: Parts, weight: Stored, groups: list[_Group]) -> tuple[Shape, list[_Group]]:
    """That of the codes, and the groups whose width agrees with it."""
    *rows, width = weight.shape
    if weight.dtype != "I32":
        parts.drop("_shape")
        return (*rows, width * (2 if weight.dtype == "U8" else 1)), groups
    shape = tuple(parts.take("_shape", ("I64", "I32"), [(len(weight.shape),)]).read().tolist())
    groups = [each for each in groups if (*shape[:-1], -(-shape[-1] * _bits(each) // 32)) == weight.shape]
    if not groups:
        raise parts.refuse("_shape", f"is {shape}, which the config's num_bits do not pack into {weight.shape}")
    return shape, [each for each in groups if _bits(each) == _bits(groups[0])]


def _take_scales(parts: Parts, shape: Shape, groups: list[_Group]) -> tuple[_Group, Stored]:
    """Where several groups fit, the result is what is safe for all of them."""
    groups = [each for each in groups if each.global_scale == bool(parts.peek("_global_scale"))] or groups
    if groups[0].global_scale:
        dtypes: tuple[str, ...] = ("F8_E4M3", *FLOATS)
    elif groups[0].scheme.kind == "e2m1":
        dtypes = ("U8", "F8_E8M0")
    else:
        dtypes = (*FLOATS, "U8", "F8_E8M0") if any(map(_is_mxfp8, groups)) else FLOATS
    scales, _ = parts.take_scales("_scale", dtypes, shape, [each.blocks for each in groups])
    groups = [each for each in groups if scales.shape in each.blocks.shapes(shape)]
    widest = max(groups, key=_bits)
    offsets = widest.scheme.kind.startswith("int") and all(each.scheme.offsets for each in groups)
    scheme = replace(widest.scheme, offsets=offsets, activations=all(each.scheme.activations for each in groups))
    return widest._replace(scheme=scheme, reordered=all(each.reordered for each in groups)), scales


def _is_mxfp8(group: _Group) -> bool:
    return group.scheme.kind == "e4m3" and group.blocks == (1, 32)


def _weight(parts: Parts, weight: Stored, shape: Shape, group: _Group, scales: Stored) -> Stored:
    scheme, blocks = group.scheme, group.blocks
    index = parts.peek("_g_idx")
    if index and index.dtype == "I32" and bool((index.read() == -1).all()):  # never filled in
        parts.drop("_g_idx")
    elif index or (group.reordered and blocks.columns):
        parts.check_order("_g_idx", shape[-1], blocks.columns)
    divisor = parts.take("_global_scale", FLOATS, TENSOR.shapes(shape)) if group.global_scale else None
    zeros = _take_zeros(parts, shape, group)

    def read() -> Codes:
        by_row = blocks.by_row(read_scales(scales), shape)
        if divisor:
            by_row = by_row / TENSOR.by_row(divisor.read(), shape)
        codes = _read_codes(parts, weight, _bits(group))[..., : shape[-1]].contiguous()
        return with_zeros(codes, by_row, blocks.by_row(zeros(), shape) if zeros else None)

    return Stored.quantized(shape, replace(scheme, offsets=zeros is not None), read)


def _read_codes(parts: Parts, weight: Stored, bits: int) -> Tensor:
    if weight.dtype == "U8":
        return read_fp4(weight)
    if weight.dtype == "I32":
        return unpacked(weight.read(), bits)
    codes = weight.read().view(torch.int8)
    if bits == 4 and not -8 <= int(codes.min()) <= int(codes.max()) < 8:
        raise parts.refuse("", "holds values that do not fit the config's 4 bits")
    return codes


def _take_zeros(parts: Parts, shape: Shape, group: _Group) -> partial[Tensor] | None:
    """What reads them, unless the weight is symmetric. Some writers store zeros of 0 even then."""
    found, bits = parts.peek("_zero_point"), _bits(group)
    if not group.scheme.kind.startswith("int") or not (found or group.scheme.offsets):
        parts.drop("_zero_point")
        return None
    *stack, rows, columns = group.blocks.grid(shape)
    if found and found.dtype == "I32":
        zeros = parts.take("_zero_point", ["I32"], [(*stack, -(-rows * bits // 32), columns)])
    else:
        zeros = parts.take("_zero_point", ["I8"], group.blocks.shapes(shape))
    read = partial(_read_zeros, zeros, bits, rows)
    return read if group.scheme.offsets or read().any() else None


def _read_zeros(zeros: Stored, bits: int, rows: int) -> Tensor:
    if zeros.dtype == "I8":
        return zeros.read()
    return unpacked(zeros.read().mT, bits)[..., :rows].mT  # they are packed along the outputs
