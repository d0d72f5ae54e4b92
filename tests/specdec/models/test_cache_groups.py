"""When layers with a window get groups of their own."""

import pytest

from specdec.models.cache_groups import lay_out
from specdec.models.caches import Caches, CacheSpec, LayerCache


def layers(count, token_bytes, window=None):
    layer = LayerCache()
    layer.cache_spec = CacheSpec(token_bytes=token_bytes, window=window)
    return [layer] * count


@pytest.mark.parametrize("head", [[], layers(1, 8192)], ids=["alone", "with a head"])
def test_pages_of_unlike_shapes_are_grouped_only_where_a_long_context_repays_the_waste(head):
    """The sizes are those of Gemma 4 26B."""
    target = Caches(layers(25, 8192, window=1024) + layers(5, 4096))
    assert lay_out(target, Caches(head), 2048) is None
    layout = lay_out(target, Caches(head), 2**17)
    whole = [group for group in layout.groups if group.window is None]
    assert 2 * len(whole) * layout.token_bytes < sum(spec.token_bytes for spec in target.specs)
