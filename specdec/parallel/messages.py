"""What rank 0 tells the others: plain JSON over Gloo, which for a step holds just what `Runner.launch` reads."""

import json
from typing import Any

import torch

from specdec.engine.request import Placement, Request
from specdec.engine.scheduler import Schedule, Work
from specdec.sampling import SamplingParams

_FIRST_BYTES, _LENGTH_BYTES = 4096, 8  # most orders fit in the first part, and so take one broadcast
_HOST_OPTIONS = ("seed", "stop", "logprobs")
_PASSES = ("prefills", "catch_ups", "decodes")

_NOBODY = Request([], SamplingParams(), 0)


def send(group: Any, order: object) -> None:
    body = json.dumps(order, separators=(",", ":")).encode()
    message = bytearray((len(body).to_bytes(_LENGTH_BYTES) + body).ljust(_FIRST_BYTES))
    for part in (message[:_FIRST_BYTES], message[_FIRST_BYTES:]):
        _broadcast(group, part)


def receive(group: Any) -> Any:
    first = _broadcast(group, bytearray(_FIRST_BYTES))
    end = _LENGTH_BYTES + int.from_bytes(first[:_LENGTH_BYTES])
    return json.loads((first + _broadcast(group, bytearray(max(0, end - _FIRST_BYTES))))[_LENGTH_BYTES:end])


def encode(schedule: Schedule) -> dict[str, Any]:
    passes = {name: getattr(schedule, name) for name in _PASSES}
    return {
        "depth": schedule.depth,
        "admitted": [(slot, _describe(request)) for slot, request in schedule.admitted],
        "new_blocks": schedule.new_blocks,
        **{name: [(work.placement.slot, work.start, work.count) for work in works] for name, works in passes.items()},
    }


def decode(order: dict[str, Any]) -> Schedule:
    schedule = Schedule(order["depth"], [(slot, _request(**fields)) for slot, fields in order["admitted"]])
    schedule.new_blocks = order["new_blocks"]
    for name in _PASSES:
        works = [Work(_NOBODY, Placement(slot, [], 0, 0, 0), start, count) for slot, start, count in order[name]]
        setattr(schedule, name, works)
    return schedule


def _describe(request: Request) -> dict[str, Any]:
    params = {name: value for name, value in vars(request.params).items() if name not in _HOST_OPTIONS}
    return {
        "prompt": request.tokens[: request.prompt_length],
        "output": request.tokens[request.prompt_length :],
        "params": params | {"logit_bias": list((request.params.logit_bias or {}).items())},
        "limit": request.limit,
        "stop_ids": list(request.stop_ids),
        "noise_key": request.noise_key,
    }


def _request(
    prompt: list[int], output: list[int], params: dict[str, Any], limit: int, stop_ids: list[int], noise_key: list[int]
) -> Request:
    params["logit_bias"] = dict(params["logit_bias"])
    request = Request(prompt, SamplingParams(**params), limit, frozenset(stop_ids))
    request.tokens += output
    request.noise_key = noise_key[0], noise_key[1]
    return request


def _broadcast(group: Any, part: bytearray) -> bytearray:
    if part:
        group.broadcast([torch.frombuffer(part, dtype=torch.uint8)]).wait()
    return part
