"""At real sizes the kit forgives what float32 may round either way, and no more."""

from contextlib import ExitStack

import pytest
import torch

import hal
from hal.conformance import routed
from hal.conformance.real.tokens import check_tokens
from hal.conformance.rig import Mismatch, Rig
from hal.conformance.tokens import Draw, random_state
from hal.ops.sampling import noise_bits


def draw_of(logits, **options):
    rig = Rig(hal.Backend, None, ExitStack())
    state = random_state(rig, {name: [value] for name, value in options.items()}, size=len(logits))
    return Draw(torch.tensor([[logits]]), state, torch.tensor([0]), torch.zeros(1, 0, dtype=torch.int64), None)


def noise(size):
    """What `draw_of` adds to each of `size` logits."""
    state = draw_of([0.0] * size).state
    index = state.lengths[0] - state.prompt_lengths[0]
    bits = noise_bits(state.seed_low[0], state.seed_high[0], index, torch.arange(size))
    return -(-((bits + 0.5) / 2**23).log()).log()


def accepted(draw):
    found = []
    for token in range(draw.logits.shape[2]):
        try:
            check_tokens("The choice", draw, torch.tensor([[token]]))
            found.append(token)
        except Mismatch:
            pass
    return found


@pytest.mark.parametrize(("lead", "tokens"), [(2e-5, [0, 1]), (1e-3, [0])])
def test_a_runner_up_passes_only_at_a_near_tie(lead, tokens):
    logits = torch.tensor([lead, 0, -1]) - noise(3)
    assert accepted(draw_of(logits.tolist())) == tokens


@pytest.mark.parametrize(("short_by", "forgiven"), [(3e-4, True), (1e-2, False)])
def test_the_token_past_the_edge_of_top_p_passes_only_if_it_is_near(short_by, forgiven):
    last = int(noise(2).argmax())  # It has the lower logit, and would win if it were kept.
    logits = [0.0 if token == last else 0.01 for token in range(2)]
    top_p = torch.tensor(0.01).sigmoid().item() - short_by
    assert accepted(draw_of(logits, top_p=top_p)) == ([0, 1] if forgiven else [1 - last])


def test_of_equal_logits_greedy_must_take_the_first():
    assert accepted(draw_of([1.0, 3.0, 3.0], temperature=0)) == [1]


def test_a_routers_closest_call_is_between_experts_or_between_groups():
    router = hal.Router(torch.eye(4), count=1, bias=torch.zeros(4), groups=2, kept_groups=1)
    merits = torch.tensor([[0.9, 0.89, 0.1, 0.2], [0.9, 0.1, 0.5, 0.48], [0.9, 0.6, 0.1, 0.2]])
    assert routed._closest_call(merits.logit(), router).tolist() == pytest.approx([0.01, 0.02, 0.3], abs=1e-6)
