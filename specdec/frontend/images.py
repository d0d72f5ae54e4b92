"""Decoding users' pictures, within a limit, into upright RGB."""

import base64
import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from specdec.common import checks
from specdec.common.textfiles import unreadable
from specdec.errors import SpecdecError

MAX_PIXELS = 50_000_000
FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")  # of pillow's others, some run an outside program

_UPRIGHT = {  # by EXIF orientation
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def decode_data_url(url: str) -> Image.Image:
    """The picture in `data:image/png;base64,...`. No other kind of URL is ever opened."""
    header, comma, payload = checks.text("An image's URL", url).partition(",")
    if not (comma and header.lower().startswith("data:") and header.lower().endswith(";base64")):
        raise checks.refuse("An image's URL", "the image itself, as data:image/png;base64,DATA", url)
    try:
        data = base64.b64decode("".join(payload.split()), validate=True)
    except ValueError as error:
        raise SpecdecError(f"The image is unreadable: its data URL is not valid base64 ({error}).") from error
    return _decode(io.BytesIO(data), "The image")


def read_image(path: str) -> Image.Image:
    """The picture in a file. Only for paths that the person at the command line gave."""
    try:
        with Path(path).expanduser().open("rb") as file:
            return _decode(file, f"The image {path}")
    except (OSError, ValueError, RuntimeError) as error:
        raise unreadable(path, error) from error


def as_rgb(image: Any, name: str = "An image") -> Image.Image:
    """A copy as a viewer shows it: turned by its EXIF tag, and on white where it is transparent."""
    if isinstance(image, np.ndarray):
        image = _from_array(image, name)
    if not isinstance(image, Image.Image):
        raise checks.refuse(name, "a PIL image or a NumPy array (paths and URLs are never opened)", image)
    _check_size(image, name)
    with _reading(name):
        image = _upright(image)
        if image.mode.startswith("I;16"):  # `convert` would clip it, not scale it
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return image.convert("RGB")


def _from_array(array: np.ndarray, name: str) -> Image.Image:
    if array.dtype != np.uint8 or array.ndim < 2 or array.shape[2:] not in ((), (3,), (4,)):
        raise SpecdecError(
            f"{name} is an array of {array.dtype} with shape {array.shape}. It must be of uint8, with shape "
            "(height, width), (height, width, 3) or (height, width, 4)."
        )
    with _reading(name):
        return Image.fromarray(array)


def _upright(image: Image.Image) -> Image.Image:
    """pillow's `exif_transpose` also rewrites the other tags, and fails on a camera's malformed one."""
    image.load()  # a TIFF turns itself here
    turn = None
    with suppress(Exception):  # a viewer ignores tags that it cannot parse
        turn = _UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    return image if turn is None else image.transpose(turn)


def _decode(file: IO[bytes], name: str) -> Image.Image:
    with _reading(name):
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            image = Image.open(file, formats=FORMATS)  # reads the header alone
        _check_size(image, name)
        image.load()
    return image


def _check_size(image: Image.Image, name: str) -> None:
    width, height = image.size
    if not width * height:
        raise SpecdecError(f"{name} is empty: it has {width} x {height} pixels.")
    if width * height > MAX_PIXELS:
        raise _too_large(name, f"{width} x {height} pixels")


def _too_large(name: str, size: str) -> SpecdecError:
    return SpecdecError(f"{name} is too large: it has {size}, and the limit is {MAX_PIXELS:,} pixels. Scale it down.")


@contextmanager
def _reading(name: str) -> Iterator[None]:
    try:
        yield
    except SpecdecError:
        raise
    except Image.DecompressionBombError as error:
        raise _too_large(name, "more pixels than pillow will open") from error
    except UnidentifiedImageError as error:
        raise SpecdecError(f"{name} is unreadable: it is none of {', '.join(FORMATS)}.") from error
    except Exception as error:  # pillow's decoders raise many types for a damaged file
        raise SpecdecError(f"{name} is unreadable: {str(error) or type(error).__name__}.") from error
