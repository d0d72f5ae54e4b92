"""What rounding may change in an output, and what it may not.

Outputs here hold the log-probability of every token in the vocabulary, and their requests have no filter or penalty.
"""

from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor

from hal.conformance.rig import require
from hal.ops.sampling import noise_bits
from specdec.engine.request import Request
from specdec.outputs import CompletionOutput
from specdec.sampling import SamplingParams

# How far a log-probability may move when passes of other shapes round differently.
BOUND = {torch.float64: 1e-6, torch.float32: 1e-3, torch.float16: 2**-5, torch.bfloat16: 2**-2}


def require_same(
    what: str, actual: CompletionOutput, expected: CompletionOutput, params: SamplingParams, dtype: torch.dtype
) -> None:
    """Tokens are equal, except that in 16-bit types they may part ways at a near-tie."""
    gaps, scores = (_logprobs(actual) - _logprobs(expected)).abs().amax(1), _scores(expected, params)
    for index, (token, wanted) in enumerate(zip(actual.token_ids, expected.token_ids, strict=True)):
        require(
            gaps[index] <= BOUND[dtype],
            f"{what}: the log-probabilities of output {index} are off by {gaps[index]:.3g}, over {BOUND[dtype]:g}.",
        )
        if token != wanted:
            lead = scores[index, wanted] - scores[index, token]
            require(
                _near_tie(lead, dtype), f"{what}: output {index} is {token}, not {wanted}, which leads by {lead:.3g}."
            )
            return


def require_full_steps(
    what: str, output: CompletionOutput, steps: Sequence[int], width: int, params: SamplingParams, dtype: torch.dtype
) -> None:
    """Each of `steps` between the first and the last adds `width` tokens, or in 16-bit types ends at a near-tie."""
    best = _scores(output, params).topk(2).values
    for added, end in list(zip(steps, accumulate(steps), strict=True))[1:-1]:
        lead = best[end - 1, 0] - best[end - 1, 1]
        require(
            added == width or _near_tie(lead, dtype),
            f"{what}: the draft of output {end - 1} was rejected, where the target's token leads by {lead:.3g}.",
        )


def _near_tie(lead: Tensor, dtype: torch.dtype) -> bool:
    return dtype.itemsize == 2 and bool(lead.abs() <= BOUND[dtype])


def _logprobs(output: CompletionOutput) -> Tensor:
    rows = [[row[token].logprob for token in range(len(row))] for row in output.logprobs or ()]
    return torch.tensor(rows, dtype=torch.float64)


def _scores(output: CompletionOutput, params: SamplingParams) -> Tensor:
    """(outputs, vocabulary): what the sampler maximises, in units of log-probability."""
    logprobs = _logprobs(output)
    low, high = torch.tensor(Request([], params, limit=0).noise_key)
    bits = noise_bits(low, high, torch.arange(len(logprobs))[:, None], torch.arange(logprobs.shape[1]))
    return logprobs - params.temperature * (-((bits.double() + 0.5) / 2**23).log()).log()
