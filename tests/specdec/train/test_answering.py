"""The stored samples are the target's own greedy answers and hidden states."""

from contextlib import closing
from itertools import islice

import pytest
import torch

from specdec.config import EngineConfig
from specdec.models.checkpoint.files import Checkpoint
from specdec.models.source import ModelSource
from specdec.train.answering import Answerer
from specdec.train.questions import Question, Questions
from specdec.train.seeds import seed
from tests.support import models, training
from tests.support.engine import backend_with

TAPS = (2, 3, 5)


def answer(target, backend, asked, steps=10**6, **options):
    config = EngineConfig.parse("config", training.ENGINE | {"model": target, "backend": backend} | options)
    questions = Questions(ModelSource(Checkpoint(str(target))), None, False, 100)
    allowed = iter(range(steps))
    with closing(Answerer(config, TAPS, questions, 12)) as answerer:
        samples = list(answerer.answers(asked(questions), lambda: next(allowed, None) is not None))
        return samples, answerer._engine.stats()


@torch.no_grad()
def assert_the_targets_own(model, samples):
    for sample in samples:
        models.assert_greedy(model, training.prompt_of(sample), sample.tokens[sample.prompt_length :].tolist())
        states = model(sample.tokens[None, :-1], output_hidden_states=True).hidden_states
        expected = torch.stack([states[at][0] for at in (*TAPS, -1)], 1)
        torch.testing.assert_close(sample.states[:-1], expected, atol=2e-3, rtol=1e-3)


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("steps", [10**6, 14], ids=["whole", "cut short"])
def test_states_survive_shared_blocks_chunks_preemption_and_reuse(target, backend_name, overlap, steps):
    prompts = [[*range(20, 29), *each["prompt_token_ids"]] for each in models.random_prompts([1, 9, 2, 14, 3, 5, 8, 4])]
    tight = {"max_num_seqs": 3, "block_size": 4, "num_blocks": 12, "max_model_len": 40, "max_num_batched_tokens": 16}
    backend = backend_with(backend_name, overlap=True) if overlap else backend_name
    samples, stats = answer(target, backend, lambda _: enumerate(map(Question, prompts), 1), steps, **tight)

    assert_the_targets_own(models.oracle(target), samples)
    assert stats["prefix_cache_hit_tokens"]
    if steps == 14:
        assert any(len(each) < each.prompt_length + 12 and each.tokens[-1] != 7 for each in samples)
    else:
        assert stats["preemptions"]
        assert sorted(map(training.prompt_of, samples)) == sorted(prompts)
        assert [each.boilerplate for each in samples] == [0] + [9] * 7


def test_a_written_prompt_is_a_whole_user_turn_and_is_read_once(target, backend_name):
    numbers = [number for number in range(1, 40) if seed(number).least < 20 and len(seed(number).opening) < 25][:4]
    samples, stats = answer(
        target, backend_name, lambda questions: islice(questions.remaining(0, numbers), 4), block_size=4
    )

    assert_the_targets_own(models.oracle(target), samples)
    texts = ["".join(map(chr, training.prompt_of(sample))) for sample in samples]
    for number in numbers:
        opening = f"user: {seed(number).opening}"
        (text,) = (text for text in texts if text.startswith(opening))
        assert text.endswith("\nassistant:")
        assert len(text) >= len(f"{opening}\nassistant:") + seed(number).least
    assert stats["prefix_cache_hit_tokens"] >= sum(len(text) - len("\nassistant:") - 4 for text in texts)


def test_seeds_vary_and_some_carry_a_passage():
    seeds = [seed(number) for number in range(1000)]
    assert len(set(seeds)) > 750
    assert 250 < sum(each.least >= 40 for each in seeds) < 400
    assert not any("{" in each.opening or "  " in each.opening or not each.opening for each in seeds)


def test_a_long_prompt_loses_its_middle(target, tmp_path):
    path = tmp_path / "prompts.txt"
    path.write_text("a" * 50 + "b" * 50)
    ((_, question),) = Questions(ModelSource(Checkpoint(str(target))), path, True, 25).remaining(0, [])
    assert "".join(map(chr, question.tokens)) == "user: aaaaaa" + "bb\nassistant:"
