"""`attention` and `latent_attention` over long contexts, far blocks, full batches and real heads."""

from hal.conformance.case import real_variants
from hal.conformance.masks import CAUSAL, Mask
from hal.conformance.real.needles import Scene
from hal.conformance.real.pages import FAR, Grouped, Latent, Layer, Pages
from hal.conformance.rig import Rig


def attention(rig: Rig, layer: Layer, lengths: list[int], width: int, mask: Mask = CAUSAL, **cache: int) -> None:
    pages = Pages(rig, layer, lengths, **cache)
    scene = Scene(rig, layer, pages, lengths, width, mask)
    output = layer.attend(
        rig.ops, rig.input(scene.queries), pages.cache, rig.input(scene.batch), **rig.input(scene.seen)
    )
    scene.check("The output", rig.result(output))


def mixed_lengths(requests: int, width: int) -> list[int]:
    return [width + 37 * at % 150 for at in range(requests)]


CASES = [
    *real_variants(
        "ops/attention",
        attention,
        {
            "decode": {"layer": Grouped(32, 8, 128), "lengths": [3100, 1025], "width": 1},
            "verify": {"layer": Grouped(28, 4, 128), "lengths": [4099, 1026, 7], "width": 5},
            "chunk": {"layer": Grouped(28, 4, 128), "lengths": [2600], "width": 150},
            "prompt": {"layer": Grouped(4, 2, 64), "lengths": [2100], "width": 2100},
            "window": {"layer": Grouped(8, 2, 128, window=4096), "lengths": [6200, 4098], "width": 4},
            "chunk-window": {"layer": Grouped(4, 2, 64, window=1024), "lengths": [3300, 1100], "width": 300},
            "33k-keys": {"layer": Grouped(4, 1, 64), "lengths": [33000, 8193], "width": 1},
            "66k-keys": {"layer": Grouped(4, 1, 64), "lengths": [66000], "width": 3},
            "head-256": {"layer": Grouped(16, 4, 256), "lengths": [2500, 300], "width": 4},
            "head-512": {"layer": Grouped(8, 2, 512), "lengths": [1100, 70], "width": 4},
            "chunk-head-512": {"layer": Grouped(4, 1, 512), "lengths": [300], "width": 70},
            "256-requests": {"layer": Grouped(4, 2, 64), "lengths": mixed_lengths(256, 1), "width": 1},
            "70-verifying": {"layer": Grouped(16, 2, 128), "lengths": mixed_lengths(70, 4), "width": 4},
            "far-slots": {"layer": Grouped(4, 2, 64), "lengths": [300, 77], "width": 4, "slots": 2 * FAR},
            "far-blocks": {
                "layer": Grouped(4, 1, 64),
                "lengths": [300, 77],
                "width": 4,
                "block_size": 4,
                "blocks": FAR,
            },
        },
    ),
    *real_variants(
        "ops/latent_attention",
        attention,
        {
            "decode": {"layer": Latent(128), "lengths": [4100, 1025], "width": 1},
            "verify": {"layer": Latent(16), "lengths": [3100, 1026, 7], "width": 3},
            "chunk": {"layer": Latent(16), "lengths": [2600], "width": 70},
            "33k-keys": {"layer": Latent(4, 64, 32), "lengths": [33000], "width": 1},
            "130-requests": {"layer": Latent(4, 64, 32), "lengths": mixed_lengths(130, 2), "width": 2},
            "far-blocks": {
                "layer": Latent(4, 64, 32),
                "lengths": [300, 77],
                "width": 2,
                "block_size": 4,
                "blocks": FAR,
            },
        },
    ),
]
