"""The vision tower. It is transformers' own module, run eagerly on plain torch: no two images need have one shape."""

import threading
from dataclasses import dataclass
from importlib import import_module
from typing import Any

import torch
from torch import Tensor, nn

from specdec.common import checks
from specdec.errors import SpecdecError
from specdec.models.architecture import MAX_LAYERS, Architecture
from specdec.models.names import TOWER
from specdec.models.weights import Weights

# `no_init_weights` patches torch. Two threads that were inside it at once could leave it patched for good.
_PATCHING = threading.Lock()


@dataclass(frozen=True, kw_only=True)
class Vision:
    """A model's tower, as its config describes it."""

    config: Any  # transformers' vision config
    module: tuple[str, str]  # its `model_type` and class in transformers, imported only to be built
    placeholder: int  # the token that stands for an image
    levels: int  # features for each token: its embedding, then one to add after each of the first layers
    normalisation: tuple[tuple[float, ...], tuple[float, ...]]  # each colour's mean and deviation, unless stated

    @classmethod
    def read(cls, config: Any, arch: Architecture, module: str, normalisation: Any = ((0.5,) * 3,) * 2) -> "Vision":
        """`config` is the whole model's."""
        own = config.vision_config
        for key in ("patch_size", "temporal_patch_size", "spatial_merge_size", "depth"):
            checks.integer(f"vision_config.{key}", getattr(own, key), 1, MAX_LAYERS)
        if own.out_hidden_size != arch.hidden:
            raise SpecdecError(f"The tower's out_hidden_size is {own.out_hidden_size}, not {arch.hidden}.")
        own._attn_implementation = "sdpa"
        return cls(
            config=own,
            module=(config.model_type, module),
            placeholder=config.image_token_id,
            levels=1 + len(getattr(own, "deepstack_visual_indexes", ())),
            normalisation=normalisation,
        )

    def working_bytes(self, tokens: int, item_size: int) -> int:
        """About the most that encoding an image of `tokens` holds at once. Queries and keys turn in float32."""
        own = self.config
        pixels = 3 * own.temporal_patch_size * own.patch_size**2
        channels = (6 * own.hidden_size + 3 * own.intermediate_size + pixels) * item_size + 20 * own.hidden_size
        return tokens * own.spatial_merge_size**2 * channels


class Tower:
    def __init__(self, weights: Weights, vision: Vision) -> None:
        self._context = context = weights.context
        self.levels = vision.levels
        module = _unloaded(vision, context.device.type == "meta")
        empty = module.state_dict()
        module.load_state_dict({name: weights.take(TOWER + name, *empty[name].shape) for name in empty}, assign=True)
        weights.finish()
        module.patch_embed = _PatchProduct(module.patch_embed.proj)
        for part in module.modules():  # rotary frequencies, which no checkpoint holds
            for name, buffer in list(part.named_buffers(recurse=False)):
                setattr(part, name, buffer.to(context.device))
        self._module = module.eval()

    @torch.no_grad()
    def __call__(self, patches: Tensor, grid: Tensor) -> Tensor:
        """One image's patches and (1, 3) grid, on the host -> (tokens, levels, hidden) on the device."""
        context = self._context
        output = self._module(patches.to(context.dtype).to(context.device), grid_thw=grid.to(context.device))
        return torch.stack([output.pooler_output, *(output.get("deepstack_features") or ())], 1)


class _PatchProduct(nn.Module):
    """A convolution over one whole patch is a matrix product, which is faster and is never rounded to TF32."""

    def __init__(self, convolution: nn.Conv3d) -> None:
        super().__init__()
        self._weight, self._bias = convolution.weight.detach().flatten(1), convolution.bias

    def forward(self, patches: Tensor) -> Tensor:
        return nn.functional.linear(patches, self._weight, self._bias)


def _unloaded(vision: Vision, meta: bool) -> Any:
    """On the host its parameters are never written, so they take no memory, while its buffers are real."""
    from transformers.initialization import no_init_weights

    kind, name = vision.module
    build = getattr(import_module(f"transformers.models.{kind}.modeling_{kind}"), name)
    try:
        with _PATCHING, torch.device("meta" if meta else "cpu"), no_init_weights():
            return build(vision.config).requires_grad_(False)
    except Exception as error:  # transformers raises many types for a bad config
        raise SpecdecError(f"The vision_config cannot be used: {' '.join(str(error).split()):.300}") from error
