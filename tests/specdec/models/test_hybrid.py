"""Recurrent layers: transformers' logits, and a state that holds the committed tokens and nothing else."""

from itertools import pairwise, product

import pytest
import torch

from specdec.worker.runner import Runner
from tests.support import eagle
from tests.support.engine import greedy, step_of, use_script, worker_of
from tests.support.hybrids import assert_exact, make_hybrid
from tests.support.models import assert_greedy, make_similar, oracle, random_prompts, token_ids

K = 3


@pytest.fixture(scope="module", params=["jamba", "qwen3_5_text"])
def family(request):
    return request.param


@pytest.fixture(scope="module")
def target(family, tmp_path_factory):
    return make_hybrid(tmp_path_factory.mktemp(family), family)


@pytest.fixture(scope="module")
def model(target):
    return oracle(target)


@pytest.fixture(scope="module")
def similar(target, tmp_path_factory):
    return make_similar(target, tmp_path_factory.mktemp("draft"), noise=0.01)


def graphs(*requests, width=K + 1, mode="full_decode_only"):
    return {"mode": mode, "capture_sizes": [count * width for count in requests]}


def distinct_prompts(lengths):
    """The scripted drafter tells requests apart by their first token."""
    prompts = random_prompts(lengths)
    return [{"prompt_token_ids": [at, *prompt["prompt_token_ids"][1:]]} for at, prompt in enumerate(prompts)]


def states_of(owner):
    """A host copy of all the recurrent state of a model or drafter, one row a slot."""
    return torch.cat([state.flatten(1).cpu() for state in owner.caches.states], 1)


@pytest.fixture
def seen(monkeypatch):
    """Maps the tokens that a running request's target has read to its state, after every decode step."""
    states, decode = {}, Runner._run

    def watched(runner, plan):
        (depth, passes), slots = decode(runner, plan), runner.step.slots
        rows, tokens, lengths = states_of(runner.step.model), slots.tokens.tolist(), slots.lengths.tolist()
        for slot in plan.decode_slots:
            if lengths[slot] < slots.limits[slot]:
                states[tuple(tokens[slot][: lengths[slot] - 1])] = rows[slot]
        return depth, passes

    monkeypatch.setattr(Runner, "_run", watched)
    return states


def assert_same_states(actual, expected):
    assert actual
    for tokens, state in actual.items():
        torch.testing.assert_close(state, expected[tokens], atol=2e-4, rtol=2e-4)


def test_batches_of_one_to_nine_with_drafts_accepted_in_full_in_part_and_not_at_all(
    make_llm, monkeypatch, target, model
):
    prompts = distinct_prompts([9, 1, 20, 2, 3, 5, 4, 11, 7])
    # Request i has all i % 4 drafts accepted each step, and ends after 2 + i steps.
    params = [greedy(1 + (2 + at) * (1 + at % 4), logprobs=5) for at in range(9)]
    plain = make_llm(target, sanitize=False, max_num_seqs=9, graph_config=graphs(1, 2, 4, 8, width=1))
    assert_exact(model, expected := plain.generate(prompts, params))

    use_script(monkeypatch, expected, K, lambda request, _: (K, request % 4))
    llm = make_llm(target, max_num_seqs=9, graph_config=graphs(1, 2, 4, 8))
    assert_exact(model, llm.generate(prompts, params))
    stats = llm.stats()
    assert stats["accepted_tokens"] == sum((2 + at) * (at % 4) for at in range(9))
    assert 0 < stats["eager_decode_steps"] <= 3  # while there are nine


def test_the_state_follows_every_pair_of_outcomes(make_llm, monkeypatch, seen, target):
    steps = [step for pair in product([(0, 0), *((K, right) for right in range(K + 1))], repeat=2) for step in pair]
    plan, length = {}, 4
    for drafted, right in steps:
        plan[length] = drafted, right
        length += 1 + right
    prompts, params = distinct_prompts([3]), greedy(length - 1)
    plain = make_llm(target, sanitize=False, max_num_seqs=1).generate(prompts, params)
    expected = dict(seen)
    seen.clear()

    use_script(monkeypatch, plain, K, lambda _, length: plan.get(length, (0, 0)))
    assert token_ids(make_llm(target, sanitize=False, max_num_seqs=1).generate(prompts, params)) == token_ids(plain)
    advances = [after - before for before, after in pairwise([3, *map(len, seen)])]
    assert advances[: len(steps)] == [1 + right for _, right in steps]
    assert_same_states(seen, expected)


def test_requests_that_come_and_go_keep_their_own_states(make_llm, monkeypatch, seen, target):
    prompts, params = distinct_prompts([4] * 12), [greedy(3 + 5 * at % 11) for at in range(12)]
    plain = make_llm(target, sanitize=False, max_num_seqs=12, graph_config={"mode": "none"}).generate(prompts, params)
    expected = dict(seen)
    seen.clear()

    use_script(monkeypatch, plain, K, lambda request, _: (K, request % 4))
    llm = make_llm(target, max_num_seqs=3, graph_config=graphs(3))
    assert token_ids(llm.generate(prompts, params)) == token_ids(plain)
    assert_same_states(seen, expected)


def test_padding_leaves_the_state_of_an_absent_request_alone(make_llm, monkeypatch, target, similar, model):
    compared, decode = [], Runner._run

    def watched(runner, plan):
        step, count = runner.step, len(runner.step.slots.lengths)
        absent = sorted(set(range(1, count)) - {*plan.decode_slots, *(chunk.slot for chunk in plan.prefills)})
        before = states_of(step.model)[absent], states_of(step.drafter)[absent]
        depth, passes = decode(runner, plan)
        assert torch.equal(states_of(step.model)[absent], before[0])
        assert torch.equal(states_of(step.drafter)[absent], before[1])
        compared.append(bool(before[0].any()))
        return depth, passes

    monkeypatch.setattr(Runner, "_run", watched)
    drafter = eagle.drafting(similar, 2, method="draft_model")
    options = {"max_num_seqs": 4, "max_num_batched_tokens": 20, "graph_config": graphs(4, width=3)}
    # The long prompt is alive, and absent from the others' decode steps, while its chunks are read.
    outputs = make_llm(target, speculative_config=drafter, **options).generate(
        random_prompts([3, 2, 4, 45]), greedy(8, logprobs=3)
    )
    assert sum(compared) > 2
    assert_exact(model, outputs)


def test_capture_leaves_no_trace_and_a_reused_slot_starts_afresh(make_llm, target, similar, model):
    drafter = eagle.drafting(similar, 2, method="draft_model")
    llm = make_llm(
        target,
        sanitize=False,
        max_num_seqs=2,
        max_model_len=32,
        speculative_config=drafter,
        graph_config={"mode": "full"},
    )
    registry, step = worker_of(llm).registry, step_of(llm)
    for key in registry.uncaptured():
        registry.capture(*key)
    assert not states_of(step.model)[1:].any()
    assert not states_of(step.drafter)[1:3].any()
    for _ in range(3):
        assert_exact(model, llm.generate(random_prompts([6]), greedy(5, logprobs=5)))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "mode"), [("ngram", "full"), ("draft_model", "piecewise"), ("eagle", "piecewise"), ("eagle3", "full")]
)
def test_every_drafter_in_chunks(make_llm, tmp_path, target, tiny, method, mode):
    if method.startswith("eagle"):
        head = eagle.Head(version=3, taps=(0, 1, 2)) if method == "eagle3" else eagle.Head(version=1)
        head.save(tmp_path)
    folder = {"ngram": None, "draft_model": tiny}.get(method, tmp_path)
    prompts = random_prompts([19, 1, 6])
    few = dict.fromkeys(prompts[0]["prompt_token_ids"], 50)  # so that n-grams recur
    params = [greedy(6, logit_bias=few), eagle.hot(7), eagle.hot(4, seed=1)]
    llm = make_llm(
        target,
        speculative_config=eagle.drafting(folder, 2, method=method),
        graph_config=graphs(4, width=3, mode=mode),
        max_num_seqs=4,
        max_num_batched_tokens=16,
    )
    plain = make_llm(target, sanitize=False, graph_config={"mode": "none"})
    assert token_ids(llm.generate(prompts, params)) == token_ids(plain.generate(prompts, params))
    assert llm.stats()["drafted_tokens"] > 0
    assert llm.stats()["eager_decode_steps"] == 0


def test_a_hybrid_draft_model_drafts_from_the_committed_tokens(make_llm, monkeypatch, target, similar):
    drafts, decode = [], Runner._run

    def watched(runner, plan):
        slots = runner.step.slots
        tokens, lengths, limits = slots.tokens.tolist(), slots.lengths.tolist(), slots.limits.tolist()
        depth, passes = decode(runner, plan)
        rows = runner.step.buffers.drafts.view(len(plan.decode_slots)).tolist()
        for slot, row in zip(plan.decode_slots, rows, strict=True):
            if depth and lengths[slot] < limits[slot]:
                drafts.append((tokens[slot][: lengths[slot]], row[:depth]))
        return depth, passes

    monkeypatch.setattr(Runner, "_run", watched)
    drafter = eagle.drafting(similar, K, method="draft_model")
    llm = make_llm(
        target, sanitize=False, speculative_config=drafter, graph_config=graphs(4), max_num_batched_tokens=32
    )
    llm.generate(random_prompts([40, 1, 6]), greedy(20))
    assert 0 < llm.stats()["accepted_tokens"] < llm.stats()["drafted_tokens"]
    reference = oracle(similar)
    for history, tokens in drafts:
        assert_greedy(reference, history, tokens)


def test_a_preempted_request_rebuilds_its_state(make_llm, target, similar, model):
    drafter = eagle.drafting(similar, 2, method="draft_model")
    llm = make_llm(target, sanitize=False, speculative_config=drafter, block_size=4, num_blocks=12, max_model_len=32)
    assert_exact(model, llm.generate(random_prompts([5, 6, 7]), greedy(18, logprobs=3)))
    assert llm.stats()["preemptions"] > 0


def test_the_next_turn_starts_from_the_state_at_the_last_prompts_last_block_edge(make_llm, target, model):
    llm = make_llm(target, speculative_config=eagle.drafting(None, method="ngram"), block_size=4)
    (first,) = llm.generate(random_prompts([14]), greedy(6))
    turn = {"prompt_token_ids": [*first.prompt_token_ids, *first.outputs[0].token_ids, 1, 2]}
    assert_exact(model, llm.generate(turn, greedy(4, logprobs=5)))
    assert llm.stats()["prefix_cache_hit_tokens"] == 12
