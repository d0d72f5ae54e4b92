"""From a picture to the patches that a tower reads, through transformers' pillow-based processor."""

import hashlib
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor

from specdec.common import checks
from specdec.common.textfiles import read_json_object
from specdec.engine.prompt_image import PromptImage
from specdec.errors import SpecdecError
from specdec.models.checkpoint.files import Checkpoint
from specdec.models.vision.tower import Vision

_LEAST_TOKENS, _MOST_TOKENS = 4, 16384  # of an image, where the checkpoint does not say
_MOST_ASPECT = 200  # the processor's own limit
_KEYS = ("resample", "do_rescale", "rescale_factor", "do_normalize")


class Preprocessor:
    """A request holds its images scaled, as bytes. Patches are eight times as large, so they are made when needed."""

    def __init__(self, checkpoint: Checkpoint, vision: Vision) -> None:
        from transformers.models.qwen2_vl import image_processing_pil_qwen2_vl as processing

        self._side = vision.config.patch_size * vision.config.spatial_merge_size  # of a token, in pixels
        self._fit = processing.smart_resize
        try:
            self._inner = processing.Qwen2VLImageProcessorPil(**_options(_stated(checkpoint), vision, self._side))
            self._least, self._most = self._inner.size["shortest_edge"], self._inner.size["longest_edge"]
            self.patches(np.asarray(Image.new("RGB", (1, 1)).resize((self._side,) * 2, self._inner.resample)))
        except Exception as error:  # transformers raises many types for a bad config
            raise SpecdecError(f"The image processor's config of {checkpoint.name} cannot be used: {error}") from error
        self.most_tokens = max(1, self._most // self._side**2)

    def grid(self, picture: Image.Image, name: str) -> tuple[int, int]:
        """Its rows and columns of tokens."""
        width, height = picture.size
        if max(width, height) > _MOST_ASPECT * min(width, height):
            raise SpecdecError(
                f"{name} is too thin: it has {width} x {height} pixels, and one side may be at most {_MOST_ASPECT} "
                "times the other. Crop or pad it."
            )
        height, width = self._fit(height, width, self._side, self._least, self._most)
        return height // self._side, width // self._side

    def scaled(self, picture: Image.Image, start: int, rows: int, columns: int) -> PromptImage:
        pixels = np.asarray(picture.resize((columns * self._side, rows * self._side), self._inner.resample))
        digest = hashlib.sha256(f"{rows},{columns};".encode() + pixels.tobytes()).digest()
        return PromptImage(start, rows, columns, pixels, digest)

    def patches(self, pixels: np.ndarray) -> tuple[Tensor, Tensor]:
        """The tower's arguments."""
        made = self._inner(pixels, do_resize=False, input_data_format="channels_last", return_tensors="pt")
        return made["pixel_values"], made["image_grid_thw"]


def _stated(checkpoint: Checkpoint) -> dict[str, Any]:
    """Newer checkpoints nest it in the config of the whole processor."""
    whole, own = (
        read_json_object(path) if (path := checkpoint.folder / name).is_file() else {}
        for name in ("processor_config.json", "preprocessor_config.json")
    )
    given = checks.mapping("image_processor", whole.get("image_processor") or own)
    return {key: value for key, value in given.items() if value is not None}


def _options(stated: dict[str, Any], vision: Vision, side: int) -> dict[str, Any]:
    own = vision.config
    sizes = {
        "patch_size": own.patch_size,
        "temporal_patch_size": own.temporal_patch_size,
        "merge_size": own.spatial_merge_size,
    }
    for key, size in sizes.items():
        if stated.get(key, size) != size:
            raise SpecdecError(f"its {key} is {stated[key]!r:.40}, and the vision_config has {size}.")
    mean, deviation = vision.normalisation
    areas = {
        "shortest_edge": _area(stated, "min_pixels", "shortest_edge", _LEAST_TOKENS * side**2),
        "longest_edge": _area(stated, "max_pixels", "longest_edge", _MOST_TOKENS * side**2),
    }
    defaults = {"image_mean": mean, "image_std": deviation}
    return defaults | {key: stated[key] for key in (*defaults, *_KEYS) if key in stated} | sizes | {"size": areas}


def _area(stated: dict[str, Any], old: str, new: str, default: int) -> int:
    """A bound in pixels. Releases of transformers have written it in three places, and the outer one wins."""
    size = checks.mapping("size", stated.get("size", {}))
    for key, value in ((old, stated.get(old)), (new, size.get(new)), (old, size.get(old))):
        if value is not None:
            return checks.integer(key, int(value) if isinstance(value, float) else value, 1, 2**40)
    return default
