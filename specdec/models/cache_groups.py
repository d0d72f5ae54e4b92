"""Dealing layers into cache groups, so that those with a sliding window can free blocks that the others still need.

Each group has its own block table, and all draw on one pool. So a block is a page in each of a few *columns*, and
whichever group holds it keeps one of its layers in each. Layers whose pages differ in shape cannot share a column.
"""

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from specdec.engine.executor import CacheGroup
from specdec.models.caches import Caches, CacheSpec, LayerCache

_MOST_GROUPS = 8
_MOST_WASTE = 1.25  # groups that leave columns empty take more bytes than one would, until a context passes the window
_WORTH_WASTE = 0.5  # more is allowed if the longest context then takes only this share of what it would


@dataclass(frozen=True)
class CacheLayout:
    groups: tuple[CacheGroup, ...]
    places: tuple[tuple[int, int], ...]  # the group and the column of each layer with pages, the target's first
    token_bytes: int  # of all columns

    def blocks_for(self, tokens: int, block_size: int, drafts: int) -> int:
        """That one request needs at the least, for each group on average."""
        whole = -(-tokens // block_size)
        held = [-(-(each.window + drafts + 2) // block_size) + 2 if each.window else whole for each in self.groups]
        return -(-sum(min(whole, count) for count in held) // len(held))

    def allocate(self, target: Caches, drafter: Caches, blocks: int, block_size: int) -> None:
        owners: dict[int, LayerCache] = {}
        for layer, (group, column) in zip(target.paged + drafter.paged, self.places, strict=True):
            layer.group = group
            if (owner := owners.setdefault(column, layer)) is layer:
                layer.allocate_pages(blocks, block_size)
            else:
                layer.share_pages(owner)


def lay_out(target: Caches, drafter: Caches, context: int) -> CacheLayout | None:
    """Groups by window, or None if any such would waste too much. A window of `context` or more counts as none."""
    specs = [layer.cache_spec for layer in target.paged + drafter.paged]
    windows = [spec.window if spec.window and spec.window < context else None for spec in specs]
    if len(set(windows)) <= 1:
        return _dealt(specs, windows, len(target.paged), len(specs))
    layouts = [_dealt(specs, windows, len(target.paged), size) for size in range(len(specs), 0, -1)]
    allowed = [each for each in layouts if len(each.groups) <= _MOST_GROUPS]
    least = sum(spec.token_bytes for spec in specs)
    for cost, most in (
        (lambda each: len(each.groups) * each.token_bytes, _MOST_WASTE * least),
        (lambda each: _bytes_at(each, context), _WORTH_WASTE * context * least),
    ):
        if allowed and cost(best := min(allowed, key=cost)) <= most:
            return best
    return None


def single_group(target: Caches, drafter: Caches) -> CacheLayout:
    """Every layer keeps every block."""
    specs = [layer.cache_spec for layer in target.paged + drafter.paged]
    return _dealt(specs, [None] * len(specs), len(target.paged), len(specs))


def _bytes_at(layout: CacheLayout, context: int) -> int:
    return sum(group.window or context for group in layout.groups) * layout.token_bytes


def _dealt(specs: Sequence[CacheSpec], windows: Sequence[int | None], targets: int, size: int) -> CacheLayout:
    """Each window's layers go round its groups, which have up to `size` of them."""
    group_windows = [window for window, count in Counter(windows).items() for _ in range(-(-count // size))]
    dealt: Counter[Hashable] = Counter()
    columns: dict[Hashable, int] = {}
    places, token_bytes = [], 0
    for spec, window in zip(specs, windows, strict=True):
        depth, turn = divmod(dealt[window, spec.page_shape], group_windows.count(window))
        dealt[window, spec.page_shape] += 1
        token_bytes += spec.token_bytes * ((spec.page_shape, depth) not in columns)
        places.append((group_windows.index(window) + turn, columns.setdefault((spec.page_shape, depth), len(columns))))
    drafters = {group for group, _ in places[targets:]}
    groups = tuple(CacheGroup(window, at in drafters) for at, window in enumerate(group_windows))
    return CacheLayout(groups or (CacheGroup(),), tuple(places), token_bytes)
