"""The trainer computes what the engine computes, and it learns."""

import json
from dataclasses import replace

import pytest
import torch

import hal
from specdec import SamplingParams
from specdec.models.checkpoint.files import Checkpoint
from specdec.models.context import BuildContext
from specdec.models.source import ModelSource
from specdec.train import shards
from specdec.train.acceptance import measure
from specdec.train.checkpoints import load_checkpoint
from specdec.train.folder import Folder, Run
from specdec.train.head import Batch, Chains, HeadShape
from specdec.train.initial import initial_student
from specdec.train.samples import Sample
from specdec.train.student import TargetTables
from tests.support import eagle, models, training

CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def trained(tmp_path_factory, backend_name):
    """A target whose text can be learnt in a few steps, and a head with a reduced vocabulary."""
    work = tmp_path_factory.mktemp("trained")
    target = models.make_model(work / "target", num_hidden_layers=6, initializer_range=0.05)
    prompts = training.write_prompts(work / "prompts.jsonl", models.random_prompts([*range(3, 13)] * 5))
    for_target = HeadShape.for_target
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(HeadShape, "for_target", lambda shape: replace(for_target(shape), draft_vocabulary=100))
        patch.setattr(shards, "_HELD_OUT_EVERY", 6)
        report = training.train(target, work / "head", backend_name, data=prompts, passes=12, max_tokens=24)
    return target, work / "head", report


def distiller_of(target, head):
    tables = TargetTables.read(
        ModelSource(Checkpoint(str(target))), BuildContext(hal.Ops(), CPU, torch.float32, 0, int)
    )
    return load_checkpoint(Folder(head, Run(**training.stored_run(head))), tables), tables


def test_the_reported_acceptance_is_the_engines(trained, make_llm):
    target, head, report = trained
    held_out = training.stored_samples(head, ["held-out"])
    llm = make_llm(target, sanitize=False, speculative_config={"model": head, "num_speculative_tokens": 3})
    prompts = [{"prompt_token_ids": training.prompt_of(sample)} for sample in held_out]
    outputs = llm.generate(prompts, SamplingParams(temperature=0, max_tokens=24))

    accepted, steps = llm.stats()["accepted_per_position"], sum(each.outputs[0].decode_steps for each in outputs)
    assert report["held_out"] == {
        "steps": steps,
        "accepted_per_position": accepted,
        "tokens_per_step": 1 + sum(accepted) / steps,
    }
    assert steps > accepted[0] > accepted[1] > accepted[2] > 0


@torch.no_grad()
def test_three_steps_of_a_packed_batch_give_the_engines_logits(trained, make_llm, monkeypatch):
    target, head, _ = trained
    drafts = eagle.watch_drafts(monkeypatch)
    llm = make_llm(target, sanitize=False, speculative_config={"model": head, "num_speculative_tokens": 3})
    llm.generate(models.random_prompts([4, 11], seed=5), eagle.hot(5))
    (distiller, tables), model = distiller_of(target, head), models.oracle(target)
    student, samples = distiller.student, []
    for draft in drafts:
        tokens = torch.tensor(draft.history + draft.tokens)
        states = model(tokens[None], output_hidden_states=True).hidden_states
        samples.append(Sample(tokens, torch.stack([states[at][0] for at in (2, 3, 5, -1)], 1), len(draft.history), 0))

    batch = Batch(samples, CPU)
    chains = Chains(student.shape, student.weights(), tables.embedding, batch, batch.lessons)
    for step in range(3):
        logits = (chains.output @ student.lm_head(tables).T)[batch.ahead[chains.rows] == 3]
        expected = torch.stack([draft.logits[step] for draft in drafts])
        torch.testing.assert_close(logits, expected, atol=eagle.TOLERANCE, rtol=1e-3)
        chains.advance(chains.rows >= 0)


def test_training_beats_the_head_that_it_starts_from(trained):
    target, head, report = trained
    distiller, tables = distiller_of(target, head)
    samples = training.stored_samples(head, ["train"])
    counts = torch.cat([sample.tokens for sample in samples]).bincount(minlength=models.VOCABULARY)
    start = initial_student(distiller.student.shape, tables, counts, [Batch(samples, CPU)])
    before = measured(start, tables, training.stored_samples(head, ["held-out"]))
    assert report["held_out"]["tokens_per_step"] > before.tokens_per_step + 0.1


def measured(student, tables, samples):
    weights = student.weights() | {"lm_head": student.lm_head(tables), "ids": student.fixed["vocabulary"]}
    return measure(student.shape, weights, tables.embedding, samples, 3)


def test_an_untrained_head_copies_from_far_back():
    """Its data is random tokens whose states say nothing of the future, so only the built-in circuit can draft."""
    torch.manual_seed(0)
    shape = HeadShape(hidden=256, taps=(1, 2), heads=2, intermediate=8, draft_vocabulary=2000, eps=1e-6)
    embedding = torch.randn(2000, 256)
    tables = TargetTables(embedding, embedding @ torch.randn(256, 256) / 16)

    def sample(tokens, prompt_length=1):
        states = [tables.embedding[tokens], tables.embedding[tokens.roll(1)], torch.randn(len(tokens), 256) / 16]
        return Sample(tokens, torch.stack(states, 1), prompt_length, 0)

    data = Batch([sample(torch.randint(2000, (4000,)))], CPU)
    student = initial_student(shape, tables, torch.ones(2000, dtype=torch.int64), [data])
    passage = torch.randint(2000, (600,))
    copied, novel = (
        measured(student, tables, [sample(torch.cat([passage, answer]), 600)])
        for answer in (passage[:60], torch.randint(2000, (60,)))
    )
    assert copied.tokens_per_step > 1.7
    assert novel.tokens_per_step < 1.05


@pytest.mark.parametrize(
    ("hidden", "layers", "vocabulary", "expected"),
    [
        (576, 30, 49152, ((2, 15, 29), 4, 768, 16384)),
        (4096, 32, 128256, ((2, 16, 31), 16, 5504, 32000)),
        (896, 24, 151936, ((2, 12, 23), 7, 1280, 32000)),
        (32, 1, 128, ((0,), 2, 128, 128)),
    ],
)
def test_the_heads_shape(tmp_path, hidden, layers, vocabulary, expected):
    config = {"model_type": "llama", "hidden_size": hidden, "num_hidden_layers": layers, "vocab_size": vocabulary}
    (tmp_path / "config.json").write_text(json.dumps(config | {"num_attention_heads": 8}))
    shape = HeadShape.for_target(ModelSource(Checkpoint(str(tmp_path)), dummy=True).arch)
    assert (shape.taps, shape.heads, shape.intermediate, shape.draft_vocabulary) == expected


@pytest.mark.parametrize("tied", [False, True])
def test_a_dummy_targets_tables_give_its_own_logits(tmp_path, tied):
    source = ModelSource(Checkpoint(str(models.make_model(tmp_path, tie_word_embeddings=tied))), dummy=True)
    context, hidden = BuildContext(hal.Ops(), CPU, torch.float32, 0, int), torch.eye(source.arch.hidden)
    torch.testing.assert_close(TargetTables.read(source, context).head.T, source.build(context).logits(hidden))
