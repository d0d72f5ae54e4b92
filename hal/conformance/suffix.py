"""Cases for suffix lookup."""

import torch
from torch import Tensor

from hal.conformance.case import REAL, variants
from hal.conformance.rig import REFERENCE, Rig, require


def suffix_lookup(
    rig: Rig, lengths: list[int], capacity: int, alphabet: int, count: int, store: int = 0, apart: int = 1
) -> None:
    """Text with matches of every length, and `store` tokens more. What lies past a length matches too.

    Token ids are multiples of `apart`.
    """
    passage = rig.randint(alphabet, 40)
    tokens = torch.stack([_quoting(rig, passage, alphabet, capacity) for _ in lengths]) * apart
    tables = tokens, torch.tensor(lengths), rig.shuffled(len(lengths))
    shared = None
    if store:
        breaks = rig.randint(30, store) == 0
        shared = torch.where(breaks, -1, _quoting(rig, passage, alphabet, store) * apart).to(torch.int32)
    drafts, chances = rig.ops.suffix_lookup(*rig.input(tables), count, rig.input(shared))
    expected = REFERENCE.suffix_lookup(*tables, count, shared)
    rig.same("The draft", rig.result(drafts, torch.int64), expected[0])
    chances = rig.result(chances, torch.float32)
    rig.same("Whether there is a draft", chances > 0, expected[1] > 0)
    require(torch.allclose(chances, expected[1], rtol=1e-3, atol=0), "The chances differ by more than a thousandth.")


def _quoting(rig: Rig, passage: Tensor, alphabet: int, length: int) -> Tensor:
    """`passage` over and over, each time from a place of its own, with a token in twelve changed."""
    starts = rig.randint(len(passage), length // len(passage) + 1, 1)
    text = passage[(starts + torch.arange(len(passage))) % len(passage)].flatten()[:length]
    return torch.where(rig.randint(12, length) == 0, rig.randint(alphabet, length), text)


CASES = variants(
    "ops/suffix_lookup",
    suffix_lookup,
    {
        "short": {"lengths": [1, 2, 3, 4, 5, 6, 9, 12, 13, 13], "capacity": 13, "alphabet": 2, "count": 5},
        "one-token": {"lengths": [1, 2, 17, 40], "capacity": 40, "alphabet": 1, "count": 3, "store": 20},
        "rare-matches": {"lengths": [2, 9, 20, 31, 40, 55, 64, 70], "capacity": 70, "alphabet": 30, "count": 1},
        "close-votes": {"lengths": list(range(20, 200, 15)), "capacity": 190, "alphabet": 5, "count": 7},
        "long": {"lengths": [2100, 1026, 1025, 700], "capacity": 2100, "alphabet": 9, "count": 15},
        "store": {"lengths": [1, 2, 5, 19, 33, 50], "capacity": 50, "alphabet": 9, "count": 15, "store": 1100},
        "end-of-store": {"lengths": [1, 2, 3, 4, 5, 6], "capacity": 6, "alphabet": 3, "count": 9, "store": 7},
        f"{REAL}131k-tokens": {
            "lengths": [131072, 70000, 9000],
            "capacity": 131072,
            "alphabet": 9,
            "count": 15,
            "store": 2**16,
            "apart": 2**14,
        },
        f"{REAL}260-requests": {
            "lengths": [1 + 37 * at % 300 for at in range(260)],
            "capacity": 300,
            "alphabet": 9,
            "count": 7,
            "store": 3000,
            "apart": 2**14,
        },
    },
    features=("suffix_lookup",),
)
