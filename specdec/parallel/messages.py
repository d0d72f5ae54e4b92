"""What rank 0 tells the others: JSON over Gloo. A plan's records go field by field, so a new field needs no code."""

import json
from typing import Any

import torch

from specdec.engine.plan import Admission, Chunk, StepPlan
from specdec.sampling import SamplingParams

_FIRST_BYTES, _LENGTH_BYTES = 4096, 8  # most messages fit in the first part, and so take one broadcast
_RECORDS = {kind.__name__: kind for kind in (StepPlan, Admission, Chunk, SamplingParams)}
_TAG = "@record"


def encode(message: object) -> bytes:
    return json.dumps(message, separators=(",", ":"), default=_tagged).encode()


def decode(body: bytes | bytearray) -> Any:
    return json.loads(
        body, object_hook=lambda fields: _RECORDS[fields.pop(_TAG)](**fields) if _TAG in fields else fields
    )


def send(group: Any, body: bytes) -> None:
    message = bytearray((len(body).to_bytes(_LENGTH_BYTES) + body).ljust(_FIRST_BYTES))
    for part in (message[:_FIRST_BYTES], message[_FIRST_BYTES:]):
        _broadcast(group, part)


def receive(group: Any) -> bytearray:
    first = _broadcast(group, bytearray(_FIRST_BYTES))
    end = _LENGTH_BYTES + int.from_bytes(first[:_LENGTH_BYTES])
    return (first + _broadcast(group, bytearray(max(0, end - _FIRST_BYTES))))[_LENGTH_BYTES:end]


def _tagged(record: object) -> dict[str, Any]:
    return {_TAG: _RECORDS[type(record).__name__].__name__, **vars(record)}


def _broadcast(group: Any, part: bytearray) -> bytearray:
    if part:
        group.broadcast([torch.frombuffer(part, dtype=torch.uint8)]).wait()
    return part
