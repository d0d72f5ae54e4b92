"""Which passes over prompts get a graph."""

from collections.abc import Sequence

from specdec.worker.packing import MAX_CHUNK_PADDING, Layout

SMALL_PASS = 2048  # tokens; past this, the device takes longer over a pass than the host does to launch it
MOST_DRAFTS = 3  # beside prompts, where the engine has the choice
_CHUNKS = 16
_FEW_DECODES = 32


def rectangles(longest: int) -> tuple[Layout, ...]:
    """One chunk each, of up to `longest` tokens."""
    widths = [8, 16, 32, *range(64, 512, MAX_CHUNK_PADDING), *(2**power for power in range(9, 25))]
    return tuple(Layout(rectangles=((1, width),)) for width in _up_to(widths, longest))


def ragged(tokens: int, max_num_seqs: int, depths: Sequence[int]) -> tuple[Layout, ...]:
    """For passes of up to `tokens`, with no decoding requests and with some at each of `depths`. Smallest first.

    Padding among the decodes takes no rows, but is sampled. So a size has room for as many as it can hold, and where
    there is only one depth to capture, a second graph for a few.
    """
    # Products work in tiles of 128 tokens, so up to there padding is nearly free.
    sizes = [32, 64, 128, 192, *range(256, 1024, 128), *range(1024, 2048, 256), *range(2048, tokens, 1024)]
    widths = [1 + depth for depth in depths if depth <= max(MOST_DRAFTS, depths[0])]
    graphs = []
    for size in _up_to(sizes, tokens):
        shape = min(_CHUNKS, max_num_seqs, size), size
        graphs.append(Layout(ragged=shape))
        for width in widths:
            most = min(max_num_seqs - 1, (size - 1) // width)
            few = _FEW_DECODES if len(widths) == 1 and most > 2 * _FEW_DECODES else 0
            graphs += [Layout(decodes, width, ragged=shape) for decodes in (few, most) if decodes]
    return tuple(graphs)


def _up_to(sizes: Sequence[int], largest: int) -> list[int]:
    return [*(size for size in sizes if size < largest), largest]
