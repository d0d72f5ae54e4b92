import dataclasses

import numpy as np
import pytest

from specdec import SamplingParams
from specdec.engine.plan import Chunk, StepPlan
from specdec.engine.prompt_image import PromptImage
from specdec.engine.request import Request
from specdec.parallel import messages


def test_a_plan_arrives_as_it_was_sent():
    params = SamplingParams(seed=2**64 - 1, temperature=1 / 3, logit_bias={7: -1.5}, stop="\ud800é", logprobs=2)
    admission = Request([1, 2, 3], params, 9, frozenset({4})).admission(5)
    plan = StepPlan(
        2, [9], [admission], [], [(0, 5, 0, 8)], [Chunk(1, 4, 2)], [1, 2], [6, 7], [Chunk(5, 0, 3, alone=True)]
    )
    arrived = messages.decode(messages.encode(plan))
    assert (arrived.wiped_blocks, arrived.admissions) == ([9], [admission])
    assert (arrived.depth, arrived.new_blocks, arrived.decode_slots, arrived.decode_starts) == (
        2,
        [[0, 5, 0, 8]],
        [1, 2],
        [6, 7],
    )
    assert [dataclasses.astuple(chunk) for chunk in arrived.catch_ups + arrived.prefills] == [
        (1, 4, 2, [], False),
        (5, 0, 3, [], True),
    ]


def test_images_arrive_and_shared_pixels_are_sent_once():
    pixels = np.random.default_rng(0).integers(256, size=(2, 40, 56, 3), dtype=np.uint8)
    first, second = (PromptImage(at, 5, 7, own, bytes([at, 0, 255])) for at, own in enumerate(pixels))
    images = first, second, dataclasses.replace(first, pixels=first.pixels[:0])
    body = messages.encode([Chunk(slot, 0, 3, images) for slot in range(2)])
    assert pixels.size < len(body) < 1.2 * pixels.size
    for chunk in messages.decode(body):
        np.testing.assert_equal([vars(image) for image in chunk.images], [vars(image) for image in images])


def test_only_a_plans_records_can_be_made():
    with pytest.raises(KeyError):
        messages.decode(b'{"@record": "Request"}')
