"""The chains and trees of drafts that an engine gets ready for. Each goes by how many drafts it verifies."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field

from specdec.drafters.base import Drafter, DrafterSpec
from specdec.models.caches import Caches
from specdec.models.context import OpFeatures

log = logging.getLogger(__name__)

# The trees that `auto` tries, and how deep a drafter goes for each if every level takes a pass.
_AUTO_TREES = {6: 3, 15: 5, 31: 7}


@dataclass(frozen=True)
class Depths:
    first: int
    chains: frozenset[int]
    trees: Mapping[int, int] = field(default_factory=dict)  # nodes -> height, the most drafts on one path

    @property
    def all(self) -> list[int]:
        return sorted({*self.chains, *self.trees})

    def height(self, depth: int) -> int:
        return self.trees.get(depth, depth)

    def within(self, most: int) -> "Depths":
        """With no more than `most` drafts in any."""
        trees = {min(nodes, most): min(height, most) for nodes, height in self.trees.items() if most}
        chains = frozenset(min(depth, most) for depth in self.chains or {self.first}).difference(trees)
        return Depths(min(self.first, most), chains, trees)


def draft_features(spec: DrafterSpec, target: Caches, drafter: Caches) -> set[str]:
    """The op features that its trees, and the chances of its chains, would need."""
    if not spec.tree_nodes or target.recurrent:
        return {"candidates"} if spec.adaptive else set()
    return tree_features(target, drafter)


def tree_features(target: Caches, drafter: Caches) -> set[str]:
    latent = any(layer.latent_shape for layer in target.specs + drafter.specs)
    return {"tree", "candidates", *["latent_tree"] * latent}


def why_no_trees(target: Caches, drafter: Caches, features: OpFeatures, backend: str) -> str | None:
    if target.recurrent:
        return "the target has recurrent layers"
    if any(layer.window == 1 for layer in target.specs):
        return "the target's window holds one token"
    return None if all(map(features.offers, tree_features(target, drafter))) else f"{backend} has no tree mask"


def choose_depths(spec: DrafterSpec, target: Caches, drafter: Drafter, features: OpFeatures, backend: str) -> Depths:
    """`backend` is how a message names the ops."""
    chains = Depths(spec.depth, frozenset({*(spec.depths if spec.adaptive else ()), spec.depth}))
    if not spec.tree_nodes:
        return chains
    # A tree's mask ignores windows, so no path may be longer than one.
    tallest = min((layer.window - 1 for layer in target.specs if layer.window), default=max(chains.chains))
    tallest = min(tallest, max(chains.chains))
    if cause := why_no_trees(target, drafter.caches, features, backend):
        log.log(logging.WARNING if spec.asks_for_tree else logging.INFO, "Drafts are chains, not trees: %s.", cause)
        return chains

    def height(nodes: int) -> int:
        if spec.adaptive and drafter.is_serial:
            return min(nodes, tallest, _AUTO_TREES[min(_AUTO_TREES, key=lambda size: abs(size - nodes))])
        return min(nodes, tallest)

    if isinstance(nodes := spec.tree_nodes, int):
        return Depths(nodes, chains.chains - {nodes} if spec.adaptive else frozenset(), {nodes: height(nodes)})
    sizes = [nodes for nodes in _AUTO_TREES if nodes not in chains.chains and nodes > min(chains.chains)]
    return Depths(spec.depth, chains.chains, {nodes: height(nodes) for nodes in sizes})
