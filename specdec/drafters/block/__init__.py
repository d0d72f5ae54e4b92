"""DFlash, DFlash 2 and DSpark: drafters that fill a whole block of masked places in one pass."""

from specdec.config import MAX_DRAFT_TOKENS
from specdec.drafters.base import DrafterSpec
from specdec.drafters.block.drafter import BlockDrafter
from specdec.drafters.block.markov import DSpark
from specdec.drafters.block.selector import DFlash2
from specdec.drafters.block.wiring import block_wiring
from specdec.drafters.choice import Choice
from specdec.engine.depth import DEPTHS
from specdec.errors import SpecdecError

_DEPTHS = (*DEPTHS, 11, 15, 23, 31, 47)  # for `auto`, as far as the block reaches
_FIRST_DEPTH = 7


def drafter_spec(method: str, choice: Choice) -> DrafterSpec:
    source, asked = choice.head, choice.config.num_speculative_tokens
    wiring = block_wiring(method, source, choice.target.arch, choice.config)
    if isinstance(asked, int) and asked > wiring.drafts:
        raise SpecdecError(
            f"num_speculative_tokens is {asked}, but {source.name} drafts at most {wiring.drafts} tokens with its "
            f"block_size of {wiring.rows}. Lower it, or leave it out."
        )
    most = min(wiring.drafts, MAX_DRAFT_TOKENS)
    kind = DFlash2 if wiring.selector else DSpark if wiring.markov or wiring.confidence else BlockDrafter
    return DrafterSpec(
        method,
        min(most, _FIRST_DEPTH),
        lambda context, target: kind(source.weights(context, wiring.arch), wiring, target),
        depths=(*(depth for depth in _DEPTHS if depth < most), most),
    )
