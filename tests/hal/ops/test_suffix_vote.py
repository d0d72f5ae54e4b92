"""The reference's suffix lookup, against its definition written out and against small examples."""

import math
import random
from collections import Counter

import pytest
import torch

import hal
from hal.ops.lookup import DOUBT, LONGEST, OWN_WEIGHT, VOTERS


def looked_up(sequence, count, store=None, stale=()):
    shared = None if store is None else torch.tensor(store, dtype=torch.int32)
    tables = torch.tensor([[*sequence, *stale]]), torch.tensor([len(sequence)]), torch.tensor([0])
    return tuple(each[0].tolist() for each in hal.Ops().suffix_lookup(*tables, count, shared))


def as_defined(sequence, count, store):
    lanes = {}
    for own, text in ((False, store), (True, sequence[:-1])):
        for index in range(len(text)):
            match = max(n for n in range(LONGEST + 1) if n <= index + 1 and sequence[::-1][:n] == text[index::-1][:n])
            following = (sequence[index + 1 :] * count if own else store[index + 1 :]) + [-1]
            if match:
                lanes[index % VOTERS] = max(lanes.get(index % VOTERS, ()), (match, (own, index), following))
    voters, drafts, chances = list(lanes.values()), [], [1.0]
    for ahead in range(count):
        voters = [voter for voter in voters if voter[2][ahead] >= 0]
        votes, latest = Counter(), {}
        for match, place, following in sorted(voters, key=lambda voter: voter[1]):
            votes[following[ahead]] += (match + ahead) ** 2 * (OWN_WEIGHT if place[0] else 1)
            latest[following[ahead]] = place
        drafts.append(max(votes, key=lambda token: (votes[token], latest[token]), default=0))
        total = votes.total() or 1
        chances.append(chances[-1] * votes[drafts[-1]] / (total + DOUBT * math.sqrt(total)))
        voters = [voter for voter in voters if voter[2][ahead] == drafts[-1]]
    return drafts, chances[1:]


@pytest.mark.parametrize("alphabet", [1, 2, 3, 8])
def test_the_reference_is_the_definition(alphabet):
    rng = random.Random(alphabet)
    for _ in range(60):
        sequence, stale = ([rng.randrange(alphabet) for _ in range(rng.randint(1, 70))] for _ in range(2))
        store = [-1 if rng.random() < 0.1 else rng.randrange(alphabet) for _ in range(rng.choice([0, 5, 60]))]
        drafts, chances = looked_up(sequence, 6, store or None, stale)
        expected = as_defined(sequence, 6, store)
        assert (drafts, chances) == (expected[0], pytest.approx(expected[1], rel=1e-4))


@pytest.mark.parametrize(
    ("sequence", "store", "expected"),
    [
        pytest.param([1, 5, 1, 5, 1, 6, 1], None, [5, 1], id="the majority"),
        pytest.param([2, 1, 5, 1, 6, 1, 6, 2, 1], None, [5, 1], id="a longer match outweighs two"),
        pytest.param([1, 5, 1, 6, 1], None, [6, 1], id="the latest of equals"),
        pytest.param([9, 1, 2, 1], None, [2, 1, 2, 1, 2], id="round from the end"),
        pytest.param([1, 2], [1, 2, 3, -1, 4], [3, 0, 0], id="to the end of a stored piece"),
    ],
)
def test_what_wins(sequence, store, expected):
    assert looked_up(sequence, len(expected), store)[0] == expected


def test_what_lies_past_the_length_is_not_looked_up():
    assert looked_up([1, 2], 2, stale=[3, 1, 2, 3]) == ([0, 0], [0, 0])
