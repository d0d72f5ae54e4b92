"""What a model asks of transformers' attention interface, call by call."""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor, nn

from specdec.common import checks
from specdec.errors import SpecdecError
from specdec.models.general import UnsupportedError
from specdec.models.general.classes import use_attention
from specdec.models.general.skeleton import Skeleton

_NAME = "specdec_survey"
_FAR = 2**20
_HARMLESS = {"position_ids", "cache_position", "position_embeddings"}  # tensors that layers pass on with their kwargs


@dataclass(frozen=True, kw_only=True)
class AttentionCall:
    module: str  # its path
    heads: int
    kv_heads: int
    key_size: int
    value_size: int
    scale: float
    window: int | None
    chunk: int | None  # a token sees only those in its own run of this many
    softcap: float | None
    sinks: bool


class _Mask(NamedTuple):
    """Handed to the layers in place of a tensor."""

    sees: Callable[..., Tensor]  # from a request, a head, and the indices of a query and a key
    local: int | None


_survey: ContextVar[tuple[Skeleton, list[AttentionCall]]] = ContextVar("survey")


def survey_attention(skeleton: Skeleton) -> list[AttentionCall]:
    """Those of one pass, in order."""
    calls: list[AttentionCall] = []
    trunk, one = skeleton.modules[skeleton.anatomy.trunk], torch.ones(1, 1, dtype=torch.long)
    token = _survey.set((skeleton, calls))

    def run(implementation: str) -> None:
        use_attention(trunk, implementation)
        with skeleton.running():
            trunk(input_ids=one, position_ids=one, attention_mask=one, use_cache=False)

    try:
        run(_NAME)
    except (UnsupportedError, SpecdecError):
        raise
    except Exception as error:  # whatever code raises that takes the mask for a tensor, or indexes a table by our name
        run("eager")  # a bad config fails here too, with its own message
        if calls:
            raise
        raise _own_attention() from error
    finally:
        _survey.reset(token)
    if not calls:
        raise _own_attention()
    return calls


def _own_attention() -> UnsupportedError:
    return UnsupportedError("it computes attention or its mask in code of its own, not by transformers' interface")


def _described(
    path: str, module: nn.Module, queries: Tensor, keys: Tensor, values: Tensor, attention_mask: Any, **options: Any
) -> AttentionCall:
    (_, heads, _, key_size), (_, kv_heads, count, value_size) = queries.shape, values.shape
    known = _HARMLESS | {"s_aux"}
    if extra := [name for name, value in options.items() if isinstance(value, Tensor) and name not in known]:
        raise UnsupportedError(f"its attention takes {extra[0]}, which paged attention cannot express")
    if count != 1 or heads % kv_heads or keys.shape[1] != kv_heads:
        raise UnsupportedError(
            "its attention has other keys and values than one of each for a token and group of heads"
        )
    if attention_mask is None and options.get("is_causal", getattr(module, "is_causal", False)):
        window, chunk = options.get("sliding_window"), None
    else:
        window, chunk = _reach(attention_mask)
    scale, cap = options.get("scaling"), options.get("softcap")
    return AttentionCall(
        module=path,
        heads=heads,
        kv_heads=kv_heads,
        key_size=key_size,
        value_size=value_size,
        scale=key_size**-0.5 if scale is None else float(scale),
        window=window,
        chunk=chunk,
        softcap=None if cap is None else checks.number("Attention's soft cap", cap, 0, 2**31, above=True),
        sinks=options.get("s_aux") is not None,
    )


def _reach(mask: Any) -> tuple[int | None, int | None]:
    """The mask's window and its chunk. It is tried at distances that no short run would get to."""
    if isinstance(mask, _Mask):
        size = mask.local or _FAR
        at = torch.tensor([times * size + step for times in range(4) for step in (-1, 0, 1, 2)][1:])
        query, key, first = at[:, None], at[None], torch.zeros((), dtype=torch.long)
        seen, causal = mask.sees(first, first, query, key).expand(len(at), -1), key <= query
        for pattern, reach in (
            (causal, (None, None)),
            (causal & (key > query - size), (size, None)),
            (causal & (key // size == query // size), (None, size)),
        ):
            if torch.equal(seen, pattern):
                return reach
    raise UnsupportedError("its attention mask is neither causal nor a causal sliding window")


def _record(module: nn.Module, *args: Any, **kwargs: Any) -> tuple[Tensor, None]:
    skeleton, calls = _survey.get()
    calls.append(call := _described(skeleton.paths[module], module, *args, **kwargs))
    return torch.zeros(1, 1, call.heads, call.value_size), None


def _mask(mask_function: Callable[..., Tensor], local_size: int | None = None, **_: Any) -> _Mask:
    return _Mask(mask_function, local_size)


transformers.AttentionInterface.register(_NAME, _record)
transformers.AttentionMaskInterface.register(_NAME, _mask)
