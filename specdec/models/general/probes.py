"""Recognising modules that one of our ops can stand for. Each is tried on inputs: a name proves nothing."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

import hal
from specdec.models.general.skeleton import Call, Skeleton

SILU = hal.Activation("silu")


@dataclass(frozen=True)
class NormForm:
    eps: float
    offset: float  # the gain is the weight plus this


@dataclass(frozen=True)
class MlpForm:
    first: tuple[str, ...]  # paths: the gate's and up's, or one that has both, or up's alone
    down: str
    gated: bool
    activation: hal.Activation


def is_linear(skeleton: Skeleton, module: nn.Module) -> bool:
    if type(module) in (nn.Linear, Conv1D):
        return True
    if not isinstance(module, nn.Linear) or module.state_dict().keys() - {"weight", "bias"}:
        return False
    x = _wide_noise(skeleton, 2, module.in_features)
    with skeleton.running():
        found, plain = module(x), nn.Linear.forward(module, x)
    return isinstance(found, Tensor) and _close(plain, found)


def norm_form(skeleton: Skeleton, call: Call) -> NormForm | None:
    module = skeleton.modules[call.path]
    eps = getattr(module, "variance_epsilon", getattr(module, "eps", None))
    if not (_is_unary(call) and isinstance(eps, float) and list(module.state_dict()) == ["weight"]):
        return None
    if module.weight.shape != call.args[0].shape[-1:]:
        return None
    size = len(module.weight)
    x = (skeleton.noise(2, size) + 1) * torch.tensor([[1], [math.sqrt(eps)]])
    with skeleton.running():
        found = module(x)
    forms = NormForm(eps, 0), NormForm(eps, 1)
    normed = (hal.Ops().rms_norm(x, hal.Norm(module.weight + form.offset, eps)) for form in forms)
    return next((form for form, own in zip(forms, normed, strict=True) if _close(own, found)), None)


def mlp_form(skeleton: Skeleton, call: Call, inner: Sequence[Call]) -> MlpForm | None:
    """`inner` are the calls of the module's own linear layers."""
    module, paths = skeleton.modules[call.path], [each.path for each in inner]
    if not (_is_unary(call) and len(paths) in (2, 3) and len(set(paths)) == len(paths)):
        return None
    if len(module.state_dict()) != sum(len(skeleton.modules[path].state_dict()) for path in paths):
        return None
    *first, down = paths
    x, seen = call.args[0][..., :1, :] if call.args[0].ndim > 1 else call.args[0], {}

    def stand_in(own: Call) -> Tensor:
        seen[own.path] = own.args[0].clone(), (y := _wide_noise(skeleton, *own.output.shape))
        return y.clone()

    with skeleton.watching(paths, stand_in), skeleton.running():
        output = module(x.clone())
    if not (torch.equal(output, seen[down][1]) and all(torch.equal(seen[path][0], x) for path in first)):
        return None
    for order in dict.fromkeys([tuple(first), tuple(reversed(first))]):
        y, found = torch.cat([seen[path][1] for path in order], -1), seen[down][0]
        gated = y.shape[-1] == 2 * found.shape[-1]
        if (gated or y.shape == found.shape) and (activation := _activation(module, y, found, gated)):
            return MlpForm(order, down, gated, activation)
    return None


def experts_activation(skeleton: Skeleton, module: Any) -> hal.Activation | None:
    """Of a module that is written for transformers' experts interface, if that describes it in full."""
    if not hasattr(module, "is_transposed") or getattr(module, "has_post_expert_norm", False):
        return None
    if len(module.state_dict()) != (4 if module.has_bias else 2):
        return None
    y = _wide_noise(skeleton, 1, 512)
    if not module.has_gate:
        return _activation(module, y, module.act_fn(y.clone()), False)
    given = y if module.is_concatenated else torch.stack(y.chunk(2, -1), -1).flatten(1)
    return _activation(module, y, module._apply_gate(given.clone()), True)


def embedding_scale(skeleton: Skeleton) -> float | None:
    """What the token embedding multiplies its rows by, if that is all that it does."""
    module, tokens = skeleton.modules[skeleton.anatomy.embedding], torch.arange(2)[None]
    with skeleton.running():
        found = module(tokens)
    rows = module.weight[tokens]
    scale = float((found.double() / rows).median())
    return scale if _close(rows * scale, found) else None


def _activation(module: nn.Module, y: Tensor, found: Tensor, gated: bool) -> hal.Activation | None:
    slopes, limits = _numbers(module, "alpha", 1.0), _numbers(module, "limit", math.inf)
    for kind, slope, limit, shift in product(hal.Activation.KINDS, slopes, limits, (0.0, 1.0)):
        activation = hal.Activation(kind, slope=slope, limit=limit, shift=shift)
        if _close(activation(y, gated), found):
            return activation
    return None


def _numbers(module: nn.Module, word: str, default: float) -> list[float]:
    """Candidates: the module's attributes with `word` in their names."""
    named = (value for name, value in vars(module).items() if word in name)
    return [default, *(float(value) for value in named if isinstance(value, int | float))]


def _wide_noise(skeleton: Skeleton, *shape: int) -> Tensor:
    """From about 0.1 to 1,000, so that both a curve and a clamp show."""
    return skeleton.noise(*shape) * (2 * skeleton.noise(*shape) + 1).exp().clamp(0.3, 1000)


def _is_unary(call: Call) -> bool:
    tensors = (isinstance(x, Tensor) and x.is_floating_point() for x in (*call.args, call.output))
    return len(call.args) == 1 and not call.kwargs and all(tensors) and call.args[0].shape == call.output.shape


def _close(ours: Tensor, theirs: Tensor) -> bool:
    return ours.shape == theirs.shape and torch.allclose(ours, theirs, rtol=2e-5, atol=1e-4)
