"""From a checkpoint's tensors to those that the modules take, by transformers' own table of conversions."""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from copy import deepcopy
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.pytorch_utils import Conv1D

from specdec.errors import SpecdecError
from specdec.models.checkpoint.codes import StoredCodes
from specdec.models.checkpoint.tensors import Stored
from specdec.models.general.classes import construct, is_within
from specdec.models.general.plan import Plan
from specdec.models.matrices.matrix import mapped
from specdec.models.names import standard_name

_APART = re.compile(r"(?P<stack>.*)\.(?P<expert>\d+)\.(?P<matrix>gate|up|down)_proj\.weight")
_PARTS = {"gate": ("gate_up_proj", 0), "up": ("gate_up_proj", 1), "down": ("down_proj", 0)}
_Source = tuple[str, Stored]  # the converter's pattern that it matched, and the tensor


def converted(config: Any, plan: Plan, stored: Mapping[str, Stored]) -> dict[str, Stored]:
    """By standard names, with each matrix as (outputs, inputs) and each gate's rows before up's.

    Experts that are stored one by one stay so, and keep their codes, as `<stack>.<expert>.<part>`.
    """
    model = construct(config, torch.float32)
    blanks, transforms = model.state_dict(), get_model_conversion_mapping(model)
    renamings = [each for each in transforms if isinstance(each, loading.WeightRenaming)]
    converters = [each for each in transforms if isinstance(each, loading.WeightConverter)]
    tensors: dict[str, Stored] = {}
    sources: dict[str, list[_Source]] = defaultdict(list)
    for name in sorted(stored, key=loading.dot_natural_key):
        key, pattern = loading.rename_source_key(name, renamings, converters, model.base_model_prefix, blanks)
        key, pattern = (name, None) if key not in blanks and name in blanks else (key, pattern)
        tensor = replace(stored[name], alias=stored[name].alias or name)
        if pattern and key in blanks:
            sources[key].append((pattern, tensor))
        elif (apart := _APART.fullmatch(key)) and apart["stack"] in plan.experts:  # as quantizers save any model's
            stack, part = _PARTS[apart["matrix"]]
            tensors[f"{apart['stack']}.{stack}.{apart['expert']}.{part}"] = tensor
        else:
            tensors[key] = replace(tensor, optional=tensor.optional or _is_spare(model, plan, key))
    for key, own in sources.items():
        converter = next(each for each in converters if own[0][0] in each.source_patterns)
        if key.rpartition(".")[0] in plan.experts and isinstance(converter.operations[0], loading.MergeModulelist):
            tensors |= _one_by_one(key, converter, own)
        else:
            tensors |= _by_transformers(model, blanks, key, converter, own)
    modules = dict(model.named_modules())
    return {plan.anatomy.name(key): _laid_out(plan, modules, key, tensor) for key, tensor in tensors.items()}


def checkpoint_names(config: Any, plan: Plan) -> Callable[[str], str]:
    """From a module's standard name, the one that published checkpoints give it."""
    transforms = get_model_conversion_mapping(construct(config, torch.float32), add_legacy=False)
    backwards = [each.reverse_transform() for each in reversed(transforms) if isinstance(each, loading.WeightRenaming)]

    def name(module: str) -> str:
        key = f"{plan.anatomy.trunk}.{module.removeprefix('model.')}.weight"
        return loading.rename_source_key(key, backwards, [])[0].removesuffix(".weight")

    return name


def _is_spare(model: Any, plan: Plan, key: str) -> bool:
    """A tensor that transformers would skip, or a tower's."""
    if any(re.search(pattern, key) for pattern in model._keys_to_ignore_on_load_unexpected or ()):
        return True
    has_towers = model.config.get_text_config(decoder=True) is not model.config
    return has_towers and not is_within(key, plan.anatomy.trunk) and "layers" not in standard_name(key).split(".")[:2]


def _one_by_one(key: str, converter: Any, sources: list[_Source]) -> dict[str, Stored]:
    tensors: dict[str, Stored] = {}
    for part, pattern in enumerate(converter.source_patterns):
        own = (tensor for matched, tensor in sources if matched == pattern)
        tensors |= {f"{key}.{expert}.{part}": tensor for expert, tensor in enumerate(own)}
    return tensors


def _by_transformers(
    model: Any, blanks: Mapping[str, Tensor], key: str, converter: Any, sources: list[_Source]
) -> dict[str, Stored]:
    """Tensors that are split, joined or permuted as they load."""
    first = sources[0][1]
    if any(tensor.codes for _, tensor in sources):
        raise SpecdecError(f"{first.alias} is quantized, and transformers' code wants it rearranged. Use 16 bits.")

    def convert(meta: bool) -> dict[str, Tensor]:
        own = deepcopy(converter)
        for pattern, tensor in sources:
            own.add_tensor(
                key, key, pattern, partial(torch.empty, tensor.shape, device="meta") if meta else tensor.read
            )
        results = own.convert(key, model=model, config=model.config)
        return {name: each[0] if isinstance(each, list) else each for name, each in results.items()}

    def read(name: str) -> Tensor:
        return convert(meta=False)[name].contiguous()

    try:
        shapes = {name: tuple(tensor.shape) for name, tensor in convert(meta=True).items()}
    except Exception as error:  # transformers raises many types for tensors that do not fit together
        raise SpecdecError(f"{first.alias} does not fit its config: {' '.join(str(error).split()):.200}") from error
    return {name: Stored(shape, first.dtype, partial(read, name), alias=first.alias) for name, shape in shapes.items()}


def _laid_out(plan: Plan, modules: Mapping[str, Any], key: str, tensor: Stored) -> Stored:
    path, _, leaf = key.rpartition(".")
    module = modules.get(path)
    if isinstance(module, Conv1D) and leaf == "weight" and not tensor.codes:  # codes have a row for each output
        return tensor.transposed()
    if path not in plan.experts or module is None:
        return tensor
    if module.is_transposed and not leaf.endswith("_bias") and not tensor.codes:
        tensor = tensor.transposed()
    return _gate_first(tensor) if leaf.startswith("gate_up") and not module.is_concatenated else tensor


def _gate_first(tensor: Stored) -> Stored:
    """From rows that alternate."""

    def sort(rows: Tensor) -> Tensor:
        return torch.cat([rows[:, ::2], rows[:, 1::2]], 1)

    own = tensor.codes
    codes = StoredCodes(own.scheme, lambda: mapped(sort, own.read())) if own else None
    return replace(tensor, read=lambda: sort(tensor.read()), read_part=None, codes=codes)
