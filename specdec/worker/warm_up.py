"""Running each kind of pass once at load, on scratch, so that no request waits for a kernel to be compiled."""

from collections.abc import Iterator

from specdec.engine.executor import CatchUp
from specdec.engine.plan import Admission, Chunk, StepPlan
from specdec.sampling import SamplingParams
from specdec.state.slots import SCRATCH, SCRATCH_LENGTH
from specdec.worker.runner import Runner
from specdec.worker.settings import Settings

_SIZES = (1, *(2**power + 1 for power in range(13)))  # of a batch or a chunk; kernels change tiles at powers of two


def warm_up(runner: Runner, settings: Settings) -> None:
    """Graphs are captured already, and their kernels with them. This is for the passes that have none."""
    for plan in _plans(settings, runner.step.drafter.needs.catch_up):
        runner.submit(plan).wait()
    runner.reset_counters()


def _plans(settings: Settings, catch_up: CatchUp) -> Iterator[StepPlan]:
    first, longest = min(settings.plans), min(settings.token_budget, settings.max_model_len)
    # Scratch is a finished request, and is admitted as one.
    scratch = Admission(
        slot=SCRATCH,
        tokens=[0] * SCRATCH_LENGTH,
        prompt_length=SCRATCH_LENGTH,
        limit=SCRATCH_LENGTH,
        params=SamplingParams(temperature=0),
        stop_ids=[],
        noise_key=[0, 0],
        position_shift=0,
    )
    yield StepPlan(
        first,
        admissions=[scratch],
        new_blocks=[(0, SCRATCH, 0, 0)],
        prefills=[Chunk(SCRATCH, 0, 1)],
        logprobs={SCRATCH: 1},
    )
    for depth, plan in settings.plans.items():
        most = min(settings.max_num_seqs, settings.token_budget // (1 + depth))
        for count in _sizes(most) if depth == first or not plan.sizes else ():
            if not plan.padded(count * (1 + depth)):
                yield StepPlan(depth, decode_slots=[SCRATCH] * count, decode_starts=[SCRATCH_LENGTH - 1] * count)
    if len(settings.plans) > 1 and catch_up is not CatchUp.NOTHING:
        for count in _sizes(settings.max_num_seqs):
            yield StepPlan(first, catch_ups=[Chunk(SCRATCH, 0, 1)] * count)
    if not settings.ragged:  # Long passes would take a CPU seconds.
        return
    for count in _sizes(longest):
        yield StepPlan(first, prefills=[Chunk(SCRATCH, 0, count, alone=True)])
    yield StepPlan(
        first, prefills=[Chunk(SCRATCH, min(2 * longest, settings.max_model_len - longest), longest, alone=True)]
    )
    for count in _sizes(min(settings.max_num_seqs, longest)):
        yield StepPlan(first, prefills=[Chunk(SCRATCH, 0, 1)] * count)


def _sizes(most: int) -> list[int]:
    return [*(size for size in _SIZES if size < most), most]
