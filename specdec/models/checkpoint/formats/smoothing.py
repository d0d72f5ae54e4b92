"""Smoothing may add a bias to an RMS norm, and take it back out in the projections that read the norm."""

from functools import partial

from torch import Tensor

from specdec.models.checkpoint.tensors import Stored

FOLDED_BIAS = "folded_bias"  # stands for a projection's `bias`, and counts even where the config calls for none

_READERS = {
    "input_layernorm.bias": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    "post_attention_layernorm.bias": ("mlp.gate_proj", "mlp.up_proj"),
}


def fold_norm_biases(stored: dict[str, Stored]) -> None:
    """W (x + b) + c is W x + (W b + c). A bias that cannot be folded stays, for the model to refuse."""
    for name, shift in list(stored.items()):
        own = ".".join(name.split(".")[-2:])
        modules = [name.removesuffix(own) + reader for reader in _READERS.get(own, ())]
        if not modules or not all(_fits(stored, module, shift) for module in modules) or not shift.read().any():
            continue
        del stored[name]
        for module in modules:
            weight, bias = stored[f"{module}.weight"], stored.pop(f"{module}.bias")
            stored[f"{module}.{FOLDED_BIAS}"] = Stored(bias.shape, "F32", partial(_folded, weight, bias, shift))


def _fits(stored: dict[str, Stored], module: str, shift: Stored) -> bool:
    weight, bias = stored.get(f"{module}.weight"), stored.get(f"{module}.bias")
    if not (weight and bias and bias.is_float and shift.is_float):
        return False
    return len(bias.shape) == len(shift.shape) == 1 and weight.shape == bias.shape + shift.shape


def _folded(weight: Stored, bias: Stored, shift: Stored) -> Tensor:
    return weight.read().float() @ shift.read().float() + bias.read().float()
