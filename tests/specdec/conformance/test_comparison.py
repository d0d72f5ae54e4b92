import pytest
import torch

from hal.conformance.rig import Mismatch
from specdec import SamplingParams
from specdec.conformance.comparison import require_full_steps, require_same
from specdec.outputs import CompletionOutput, Logprob

GREEDY = SamplingParams(temperature=0, seed=0)
CLEAR, CLOSE = [-0.1, -3.0], [-0.69, -0.70]


def output(tokens, rows):
    logprobs = [{token: Logprob(value, 0, "") for token, value in enumerate(row)} for row in rows]
    return CompletionOutput(0, "", tokens, "length", None, logprobs, 0, 0, 0, 0)


def test_outputs_may_part_at_a_near_tie_in_16_bit_types_only():
    expected, actual = output([0, 0, 0], [CLEAR, CLOSE, CLEAR]), output([0, 1, 1], [CLEAR, CLOSE, CLEAR[::-1]])
    require_same("It", actual, expected, GREEDY, torch.float16)
    with pytest.raises(Mismatch, match=r"output 1 is 1, not 0, which leads by 0\.01"):
        require_same("It", actual, expected, GREEDY, torch.float32)


def test_outputs_may_not_part_anywhere_else():
    with pytest.raises(Mismatch, match=r"leads by 2\.9"):
        require_same("It", output([1], [CLEAR]), output([0], [CLEAR]), GREEDY, torch.bfloat16)


@pytest.mark.parametrize("row", [[-0.1, -2.0], [-0.1, torch.nan]])
def test_equal_tokens_do_not_excuse_other_logprobs(row):
    with pytest.raises(Mismatch, match="log-probabilities of output 0 are off"):
        require_same("It", output([0], [row]), output([0], [CLEAR]), GREEDY, torch.bfloat16)


def test_a_step_may_end_early_only_at_a_16_bit_near_tie():
    made = output([0] * 7, [CLEAR, CLEAR, CLOSE, *[CLEAR] * 4])
    require_full_steps("It", made, [1, 2, 3, 1], 3, GREEDY, torch.bfloat16)
    with pytest.raises(Mismatch, match="draft of output 2 was rejected"):
        require_full_steps("It", made, [1, 2, 3, 1], 3, GREEDY, torch.float32)
    with pytest.raises(Mismatch, match="draft of output 5 was rejected"):
        require_full_steps("It", made, [1, 3, 2, 1], 3, GREEDY, torch.bfloat16)
