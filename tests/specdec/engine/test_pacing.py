"""The share of a step that prompts get while requests decode."""

import pytest

from specdec.engine.pacing import Pacer


def paced(decode_seconds, token_seconds, retimes=False):
    pacer = Pacer(retimes)
    pacer.read(1024, 1024 * token_seconds, mixed=False)
    pacer.decoded(decode_seconds)
    return pacer


def test_there_is_no_limit_before_a_prompt_has_been_timed():
    pacer = Pacer(retimes=False)
    pacer.decoded(0.01)
    assert pacer.prompt_tokens() is None


@pytest.mark.parametrize(
    ("decode_seconds", "token_seconds", "tokens"),
    [(1 / 64, 1 / 1024, 128), (1 / 1024, 1 / 2**16, 3276), (1 / 64, 1, 32)],
    ids=["eight usual steps", "50 ms", "never too few"],
)
def test_the_share_follows_the_measured_times(decode_seconds, token_seconds, tokens):
    assert paced(decode_seconds, token_seconds).prompt_tokens() == tokens


def test_one_slow_decode_step_does_not_widen_it():
    pacer = paced(1 / 64, 1 / 1024)
    pacer.decoded(2.0)
    assert pacer.prompt_tokens() == 128


def test_a_short_chunk_does_not_narrow_it_and_a_full_one_does():
    pacer = paced(1 / 64, 1 / 1024)
    pacer.read(4, 1 / 64, mixed=True)
    assert pacer.prompt_tokens() == 128
    pacer.read(128, 1 / 4, mixed=True)
    assert pacer.prompt_tokens() == 64


@pytest.mark.parametrize(("retimes", "held"), [(False, [2]), (True, [2, 35, 68])])
def test_under_constant_arrivals_prompts_wait_for_a_decode_step_to_be_timed(retimes, held):
    pacer, steps = Pacer(retimes), []
    for step in range(100):
        if pacer.prompt_tokens() == 0:
            steps.append(step)
            pacer.decoded(0.01)
        else:
            pacer.read(100, 0.05, mixed=True)
    assert steps == held
