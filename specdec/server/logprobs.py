"""Logprobs in the shapes of OpenAI's two APIs."""

from collections import Counter
from typing import Any

from specdec.outputs import Delta, Logprob

Scored = list[tuple[Logprob, list[Logprob]]]  # each token, and its position's candidates from the likeliest down

_LOWEST_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks


def text_logprobs(deltas: list[Delta], index: int, lengths: Counter[int]) -> dict[str, Any]:
    scored, offsets = _scored(deltas), []
    for token, _ in scored:
        offsets.append(lengths[index])
        lengths[index] += len(token.decoded_token)
    return {
        "tokens": [token.decoded_token for token, _ in scored],
        "token_logprobs": [_finite(token) for token, _ in scored],
        # Reversed, so that of tokens spelt alike the likeliest stays.
        "top_logprobs": [{each.decoded_token: _finite(each) for each in reversed(top)} for _, top in scored],
        "text_offset": offsets,
    }


def chat_logprobs(deltas: list[Delta], most: int | None) -> dict[str, Any]:
    content = [_entry(token) | {"top_logprobs": list(map(_entry, top[:most]))} for token, top in _scored(deltas)]
    return {"content": content, "refusal": None}


def _scored(deltas: list[Delta]) -> Scored:
    return [
        (candidates[token], sorted(candidates.values(), key=lambda each: each.rank))
        for delta in deltas
        for token, candidates in zip(delta.token_ids, delta.logprobs or (), strict=True)
    ]


def _entry(token: Logprob) -> dict[str, Any]:
    text = token.decoded_token  # part of a character decodes to U+FFFD, whose bytes are not the token's
    return {"token": text, "logprob": _finite(token), "bytes": None if "\ufffd" in text else list(text.encode())}


def _finite(token: Logprob) -> float:
    return token.logprob if token.logprob > _LOWEST_LOGPROB else _LOWEST_LOGPROB
