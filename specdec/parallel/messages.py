"""What rank 0 tells the others: JSON over Gloo. A plan's records go field by field, so a new field needs no code.

Images' pixels follow the JSON as they are.
"""

import json
import math
from typing import Any

import numpy as np
import torch

from specdec.engine.plan import Admission, Chunk, StepPlan
from specdec.engine.prompt_image import PromptImage
from specdec.sampling import SamplingParams

_FIRST_BYTES, _LENGTH_BYTES = 4096, 8  # most messages fit in the first part, and so take one broadcast
_RECORDS = {kind.__name__: kind for kind in (StepPlan, Admission, Chunk, PromptImage, SamplingParams)}
_TAG, _BYTES, _PIXELS = "@record", "@bytes", "@pixels"
_END = b"\0"  # of the JSON, which never holds one


def encode(message: object) -> bytes:
    pixels = bytearray()
    starts: dict[int, int] = {}

    def tagged(value: object) -> dict[str, Any]:
        if isinstance(value, bytes):
            return {_BYTES: value.hex()}
        if isinstance(value, np.ndarray):
            if id(value) not in starts:  # a prompt's samples share its images
                starts[id(value)] = len(pixels)
                pixels.extend(value.tobytes())
            return {_PIXELS: starts[id(value)], "shape": value.shape}
        return {_TAG: _RECORDS[type(value).__name__].__name__, **vars(value)}

    return json.dumps(message, separators=(",", ":"), default=tagged).encode() + _END + pixels


def decode(body: bytes | bytearray) -> Any:
    text, _, pixels = body.partition(_END)

    def untagged(fields: dict[str, Any]) -> object:
        if _BYTES in fields:
            return bytes.fromhex(fields[_BYTES])
        if _PIXELS in fields:
            return np.frombuffer(pixels, np.uint8, math.prod(fields["shape"]), fields[_PIXELS]).reshape(fields["shape"])
        return _RECORDS[fields.pop(_TAG)](**fields) if _TAG in fields else fields

    return json.loads(text, object_hook=untagged)


def send(group: Any, body: bytes) -> None:
    message = bytearray((len(body).to_bytes(_LENGTH_BYTES) + body).ljust(_FIRST_BYTES))
    for part in (message[:_FIRST_BYTES], message[_FIRST_BYTES:]):
        _broadcast(group, part)


def receive(group: Any) -> bytearray:
    first = _broadcast(group, bytearray(_FIRST_BYTES))
    end = _LENGTH_BYTES + int.from_bytes(first[:_LENGTH_BYTES])
    return (first + _broadcast(group, bytearray(max(0, end - _FIRST_BYTES))))[_LENGTH_BYTES:end]


def _broadcast(group: Any, part: bytearray) -> bytearray:
    if part:
        group.broadcast([torch.frombuffer(part, dtype=torch.uint8)]).wait()
    return part
