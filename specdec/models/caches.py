"""A model's memory of earlier tokens, as the worker sees it: sizes in bytes, and no layout."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor


@dataclass(frozen=True, kw_only=True)
class CacheSpec:
    """One layer's needs, on one rank."""

    token_bytes: int = 0  # of the paged cache, for each token
    state_bytes: int = 0  # of recurrent state, for each request
    pending_bytes: int = 0  # for each token of a verify pass, held until its drafts are accepted
    attention_op: str | None = None  # the op that reads the paged cache, once a pass
    attention_shape: tuple[int, int, int] | None = None  # heads, KV heads and head size, if that op is `attention`
    latent_shape: tuple[int, int, int] | None = None  # heads, latent and turned key sizes, if it is `latent_attention`


class LayerCache(Protocol):
    cache_spec: CacheSpec
    states: Sequence[Tensor]  # after `allocate`, each indexed by slot; all zeros is the start of a sequence
    pages: Sequence[Tensor]  # after `allocate`, each indexed by block

    def allocate(self, blocks: int, block_size: int, slots: int) -> None: ...


class Caches:
    """Those of all layers of a target or a drafter. One block id covers them all."""

    def __init__(self, layers: Iterable[LayerCache] = (), state_copies: int = 1) -> None:
        """Copy c of a slot's recurrent state is at row `c * slots + slot`."""
        self._layers, self._copies = list(layers), state_copies
        self.specs = [layer.cache_spec for layer in self._layers]
        self.token_bytes = sum(spec.token_bytes for spec in self.specs)
        self.state_bytes = sum(spec.state_bytes for spec in self.specs) * state_copies
        self.pending_bytes = sum(spec.pending_bytes for spec in self.specs)
        self.recurrent = self.state_bytes > 0

    def with_state_copies(self, count: int) -> "Caches":
        return Caches(self._layers, count)

    def allocate(self, blocks: int, block_size: int, slots: int) -> None:
        for layer in self._layers:
            layer.allocate(blocks, block_size, slots * self._copies)

    @property
    def states(self) -> list[Tensor]:
        return [state for layer in self._layers for state in layer.states]

    def wipe(self, blocks: Tensor) -> None:
        """Fill these blocks with zeros."""
        for pages in (pages for layer in self._layers for pages in layer.pages):
            pages[blocks] = pages.new_zeros(())

    def reset(self, slot: int) -> None:
        """Start a new sequence in `slot`. The paged cache needs nothing, since it is written before it is read."""
        for state in self.states if self.recurrent else ():
            state[slot].zero_()
