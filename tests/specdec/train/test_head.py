"""The trainer computes what the engine computes, and it learns."""

import json

import pytest
import torch

import hal
from specdec import SamplingParams
from specdec.models.checkpoint.files import Checkpoint
from specdec.models.context import BuildContext
from specdec.models.source import ModelSource
from specdec.train import shards
from specdec.train.acceptance import measure
from specdec.train.arithmetic import Arithmetic
from specdec.train.batch import Batch
from specdec.train.checkpoints import load_checkpoint
from specdec.train.folder import Folder, Run
from specdec.train.methods import METHODS
from specdec.train.samples import Sample
from specdec.train.shapes import Shape
from specdec.train.student import LOOKUPS, TargetTables
from specdec.train.world import World
from tests.support import block, eagle, models, training

CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def learnable(tmp_path_factory):
    """A target whose text can be learnt in a few steps, its prompts, and the runs that have answered them."""
    work = tmp_path_factory.mktemp("learnable")
    target = models.make_model(work / "target", num_hidden_layers=6, initializer_range=0.05)
    return target, training.write_prompts(work / "prompts.jsonl", models.random_prompts([*range(3, 13)] * 5)), [None]


@pytest.fixture(scope="module", params=["eagle3", pytest.param("dflash", marks=pytest.mark.slow), "dspark"])
def trained(request, learnable, backend_name):
    """A head with a reduced vocabulary, and its student as the checkpoint has it."""
    (target, prompts, runs), method = learnable, request.param
    head, flags = target.with_name(method), {"method": method, "answers_from": runs[-1], "max_tokens": 24}
    with pytest.MonkeyPatch.context() as patch:
        training.reshape(patch, method, draft_vocabulary=100)
        patch.setattr(shards, "_HELD_OUT_EVERY", 6)
        report = training.train(target, head, backend_name, data=prompts, passes=12, **flags)
    runs.append(head)
    tables = TargetTables.read(
        ModelSource(Checkpoint(str(target))), BuildContext(hal.Ops(), CPU, torch.float32, 0, int)
    )
    student = load_checkpoint(Folder(head, Run(**training.stored_run(head))), tables, Arithmetic(CPU), World()).student
    return target, head, report, student


def chains_of(student, batch, rows):
    weights = student.weights(batch.tokens, torch.arange(student.shape.draft_vocabulary))
    return student.chains(student.shape, weights, batch, rows)


def test_the_reported_acceptance_is_the_engines(trained, make_llm):
    target, head, report, student = trained
    held_out = training.stored_samples(head, ["held-out"])
    llm = make_llm(target, sanitize=False, speculative_config=eagle.drafting(head, student.shape.drafts))
    prompts = [{"prompt_token_ids": training.prompt_of(sample)} for sample in held_out]
    outputs = llm.generate(prompts, SamplingParams(temperature=0, max_tokens=24))

    accepted, steps = llm.stats()["accepted_per_position"], sum(each.outputs[0].decode_steps for each in outputs)
    assert report["held_out"] == {
        "steps": steps,
        "accepted_per_position": accepted,
        "tokens_per_step": 1 + sum(accepted) / steps,
    }
    assert steps > accepted[0] > accepted[2] > 0
    assert llm.stats()["drafter"] == report["method"] == student.method


@torch.no_grad()
def test_each_step_of_a_packed_batch_gives_the_engines_logits(trained, make_llm, monkeypatch):
    target, head, _, student = trained
    drafts = (eagle if student.method == "eagle3" else block).watch_drafts(monkeypatch)
    llm = make_llm(target, sanitize=False, speculative_config=eagle.drafting(head, student.shape.drafts))
    llm.generate(models.random_prompts([4, 11], seed=5), eagle.hot(5))
    model, samples = models.oracle(target), []
    for draft in drafts:
        tokens = torch.tensor(draft.history + draft.tokens)
        states = model(tokens[None], output_hidden_states=True).hidden_states
        samples.append(Sample(tokens, torch.stack([states[at][0] for at in (0, 3, 5, -1)], 1), len(draft.history), 0))

    batch = Batch(samples, CPU)
    chains = chains_of(student, batch, batch.lessons)
    for step in range(student.shape.drafts):
        logits = chains.logits()[batch.ahead[chains.rows] == student.shape.drafts]
        expected = torch.stack([draft.logits[step] for draft in drafts])
        torch.testing.assert_close(logits, expected, atol=eagle.TOLERANCE, rtol=1e-3)
        chains.advance(chains.rows >= 0)


def test_training_beats_the_head_that_it_starts_from(trained):
    _, head, report, student = trained
    samples = training.stored_samples(head, ["train"])
    counts = torch.cat([sample.tokens for sample in samples]).bincount(minlength=models.VOCABULARY)
    start = student.initial(student.shape, student.tables, counts, lambda: [Batch(samples, CPU)])
    before = measured(start, training.stored_samples(head, ["held-out"]))
    assert report["held_out"]["tokens_per_step"] > before + 0.1


@pytest.mark.parametrize("trained", ["dspark"], indirect=True)
@torch.no_grad()
def test_the_saved_confidence_is_the_trained_one_and_tells_right_drafts_from_wrong(trained):
    _, head, _, student = trained
    batch = Batch(training.stored_samples(head, ["train"]), CPU)
    rows = batch.lessons[batch.answering[batch.lessons]]
    chains, whole = chains_of(student, batch, rows), student.whole_weights()
    saved = whole | {name: whole[name][batch.tokens] for name in LOOKUPS}
    chances = student.chains(student.shape, saved, batch, rows).confidence().sigmoid()
    torch.testing.assert_close(chances, chains.confidence().sigmoid(), atol=1e-3, rtol=0)
    right = student.fixed["vocabulary"][chains.logits().argmax(-1)] == chains.wanted
    assert chances[right].mean() > chances[~right].mean() + 0.02


def measured(student, samples):
    return measure(student, student.whole_weights(), samples).tokens_per_step


@pytest.mark.parametrize(
    ("method", "sizes", "least"), [("eagle3", {"heads": 2}, 1.7), ("dflash", {"heads": 4, "layers": 2}, 1.3)]
)
def test_an_untrained_head_copies_from_far_back(method, sizes, least):
    """Its data is random tokens whose states say nothing of the future, so only the built-in circuit can draft."""
    torch.manual_seed(0)
    shape = Shape(hidden=256, taps=(1, 2), intermediate=8, draft_vocabulary=2000, eps=1e-6, **sizes)
    embedding = torch.randn(2000, 256)
    tables = TargetTables(embedding, embedding @ torch.randn(256, 256) / 16)

    def sample(tokens, prompt_length=1):
        states = [tables.embedding[tokens], tables.embedding[tokens.roll(1)], torch.randn(len(tokens), 256) / 16]
        return Sample(tokens, torch.stack(states, 1), prompt_length, 0)

    data = Batch([sample(torch.randint(2000, (4000,)))], CPU)
    student = METHODS[method].initial(shape, tables, torch.ones(2000, dtype=torch.int64), lambda: [data])
    passage = torch.randint(2000, (600,))
    copied, novel = (
        measured(student, [sample(torch.cat([passage, answer]), 600)])
        for answer in (passage[:60], torch.randint(2000, (60,)))
    )
    assert copied > least
    assert novel < 1.05


@pytest.mark.parametrize(
    ("sizes", "method", "tokens", "expected"),
    [
        ((576, 1536, 30, 49152), "eagle3", 10**5, ((0, 15, 29), 1, 4, 768, 9216, 3, 0)),
        ((576, 1536, 30, 49152), "dspark", 10**5, ((0, 15, 29), 2, 4, 768, 18432, 4, 64)),
        ((576, 1536, 30, 49152), "dflash", 10**8, ((0, 15, 29), 3, 4, 768, 18432, 8, 0)),
        ((4096, 14336, 32, 128256), "eagle3", 10**8, ((0, 16, 31), 1, 16, 5504, 32000, 3, 0)),
        ((4096, 14336, 32, 128256), "dspark", 10**8, ((0, 16, 31), 4, 16, 5504, 32000, 8, 256)),
        ((896, 4864, 24, 151936), "eagle3", 10**5, ((0, 12, 23), 1, 7, 1280, 20480, 3, 0)),
        ((32, 64, 1, 128), "eagle3", 10, ((0,), 1, 2, 128, 128, 3, 0)),
        ((32, 64, 1, 128), "dspark", 10, ((0,), 2, 4, 128, 127, 4, 32)),
    ],
)
def test_a_heads_shape_follows_the_target_and_the_data(tmp_path, sizes, method, tokens, expected):
    config = dict(zip(["hidden_size", "intermediate_size", "num_hidden_layers", "vocab_size"], sizes, strict=True))
    (tmp_path / "config.json").write_text(json.dumps(config | {"model_type": "llama", "num_attention_heads": 8}))
    shape = METHODS[method].shape_for(ModelSource(Checkpoint(str(tmp_path)), dummy=True).arch, tokens)
    names = "taps", "layers", "heads", "intermediate", "draft_vocabulary", "drafts", "markov_rank"
    assert tuple(getattr(shape, name) for name in names) == expected


@pytest.mark.parametrize("tied", [False, True])
def test_a_dummy_targets_tables_give_its_own_logits(tmp_path, tied):
    source = ModelSource(Checkpoint(str(models.make_model(tmp_path, tie_word_embeddings=tied))), dummy=True)
    context, hidden = BuildContext(hal.Ops(), CPU, torch.float32, 0, int), torch.eye(source.arch.hidden)
    torch.testing.assert_close(TargetTables.read(source, context).head.T, source.build(context).logits(hidden))
