"""ModelSlim's smoothing scales and may shift an RMS norm, and undoes that in the projections that read the norm."""

from functools import partial

import torch
from torch import Tensor

from specdec.errors import SpecdecError
from specdec.models.checkpoint.tensors import Stored

FOLDED_BIAS = "folded_bias"  # stands for a projection's `bias`, and counts even where the config calls for none

_READERS = {
    "input_layernorm": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    "post_attention_layernorm": ("mlp.gate_proj", "mlp.up_proj"),
}


def choose_norms(model: str, stored: dict[str, Stored]) -> None:
    """Older versions keep the original norm for float projections, and put the smoothed one under `module`."""
    for norm in [name.removesuffix(".module.weight") for name in stored if name.endswith("norm.module.weight")]:
        smoothed = {role: stored.pop(f"{norm}.module.{role}", None) for role in ("weight", "bias")}
        original, weight = stored.get(f"{norm}.weight"), smoothed["weight"]
        if original and weight and not torch.equal(original.read().float(), weight.read().float()):
            weights = (stored.get(f"{module}.weight") for module in _readers(norm))
            quantized = {bool(each.codes) for each in weights if each}
            if len(quantized) != 1:
                raise SpecdecError(
                    f"{model} holds {norm!r:.100} both smoothed and not, and both may be needed. "
                    "Quantize it again with a newer ModelSlim."
                )
            if not quantized.pop():
                continue
        stored |= {f"{norm}.{role}": tensor for role, tensor in smoothed.items() if tensor}


def fold_norm_biases(stored: dict[str, Stored]) -> None:
    """W (x + b) + c is W x + (W b + c). A bias that cannot be folded stays, for the model to refuse."""
    for name, shift in list(stored.items()):
        modules = _readers(name.removesuffix(".bias"))
        if not modules or not all(_fits(stored, module, shift) for module in modules) or not shift.read().any():
            continue
        del stored[name]
        for module in modules:
            weight, bias = stored[f"{module}.weight"], stored.pop(f"{module}.bias")
            stored[f"{module}.{FOLDED_BIAS}"] = Stored(bias.shape, "F32", partial(_folded, weight, bias, shift))


def _readers(norm: str) -> list[str]:
    layer, _, own = norm.rpartition(".")
    return [f"{layer}.{reader}" for reader in _READERS.get(own, ())]


def _fits(stored: dict[str, Stored], module: str, shift: Stored) -> bool:
    weight, bias = stored.get(f"{module}.weight"), stored.get(f"{module}.bias")
    if not (weight and bias and bias.is_float and shift.is_float):
        return False
    return len(bias.shape) == len(shift.shape) == 1 and weight.shape == bias.shape + shift.shape


def _folded(weight: Stored, bias: Stored, shift: Stored) -> Tensor:
    return weight.read().float() @ shift.read().float() + bias.read().float()
