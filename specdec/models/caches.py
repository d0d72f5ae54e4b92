"""A model's memory of earlier tokens, as the worker sees it: sizes in bytes, and no layout."""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor


@dataclass(frozen=True, kw_only=True)
class CacheSpec:
    """One layer's needs, on one rank."""

    token_bytes: int = 0  # of the paged cache, for each token
    window: int | None = None  # it reads only this many of the latest tokens
    state_bytes: int = 0  # of recurrent state, for each request
    state_size: int = 0  # the longer side of one head's or channel's state
    pending_bytes: int = 0  # for each token of a verify pass, held until its drafts are accepted
    attention_op: str | None = None  # the op that reads the paged cache, once a pass
    attention_shape: tuple[int, int, int] | None = None  # heads, KV heads and head size, if that op is `attention`
    latent_shape: tuple[int, int, int] | None = None  # heads, latent and turned key sizes, if it is `latent_attention`

    @property
    def page_shape(self) -> Hashable:
        """Layers with the same can use each other's pages."""
        return self.attention_op, self.token_bytes, (self.attention_shape or self.latent_shape or ())[1:]


class LayerCache:
    """One layer's. It overrides the allocation of whichever it has: pages, or recurrent state."""

    cache_spec: CacheSpec
    cache: Any = None  # the pages, as the ops take them
    pages: Sequence[Tensor] = ()  # each indexed by block
    group: int = 0  # whose block table it goes by
    states: Sequence[Tensor] = ()  # each indexed by slot; all zeros is the start of a sequence

    def allocate_pages(self, blocks: int, block_size: int) -> None:
        raise NotImplementedError

    def share_pages(self, owner: "LayerCache") -> None:
        self.cache, self.pages = owner.cache, owner.pages

    def allocate_states(self, rows: int) -> None:
        raise NotImplementedError


class Caches:
    """Those of all layers of a target or a drafter."""

    def __init__(self, layers: Iterable[LayerCache] = (), state_copies: int = 1) -> None:
        """Copy c of a slot's recurrent state is at row `c * slots + slot`. The snapshots follow."""
        self._layers, self._copies = list(layers), state_copies
        self.specs = [layer.cache_spec for layer in self._layers]
        self.paged = [layer for layer in self._layers if layer.cache_spec.token_bytes]
        self.snapshot_bytes = sum(spec.state_bytes for spec in self.specs)
        self.state_bytes = self.snapshot_bytes * state_copies
        self.pending_bytes = sum(spec.pending_bytes for spec in self.specs)
        self.recurrent = self.state_bytes > 0
        self._first_snapshot = 0

    def with_state_copies(self, count: int) -> "Caches":
        return Caches(self._layers, count)

    def allocate_states(self, slots: int, snapshots: int) -> None:
        for layer in self._layers:
            if layer.cache_spec.state_bytes:
                self._first_snapshot = slots * self._copies
                layer.allocate_states(self._first_snapshot + snapshots)

    @property
    def states(self) -> list[Tensor]:
        return [state for layer in self._layers for state in layer.states] if self.recurrent else []

    def pages_by_group(self) -> dict[int, list[Tensor]]:
        groups = sorted({layer.group for layer in self.paged})
        return {at: [pages for layer in self.paged if layer.group == at for pages in layer.pages] for at in groups}

    def wipe(self, blocks: Tensor) -> None:
        """Fill these blocks with zeros."""
        for pages in (pages for layer in self.paged for pages in layer.pages):
            pages[blocks] = pages.new_zeros(())

    def reset(self, slot: int) -> None:
        """Start a new sequence in `slot`. The paged cache needs nothing, since it is written before it is read."""
        for state in self.states:
            state[slot].zero_()

    def save(self, slot: int, snapshot: int) -> None:
        for state in self.states:
            state[self._first_snapshot + snapshot].copy_(state[slot])

    def restore(self, slot: int, snapshot: int) -> None:
        for state in self.states:
            state[slot].copy_(state[self._first_snapshot + snapshot])
