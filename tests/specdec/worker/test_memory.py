"""Sizing the cache on devices with little or oddly behaving memory."""

import itertools
import logging
import re

import pytest

import hal
from specdec import SpecdecError
from tests.support.engine import cache_of, greedy
from tests.support.models import make_model, random_prompts

MIB = 2**20


def device(total, free):
    """`free` gives each successive reading."""
    backend, readings = hal.load_backend("cpu"), iter(free)
    backend.memory = lambda: hal.Memory(next(readings), total)
    return backend


@pytest.fixture(scope="module")
def long(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("long"), max_position_embeddings=2**15)


def test_the_default_cache_is_no_larger_than_all_requests_need(make_llm, tiny):
    assert make_llm(tiny, max_num_seqs=3, max_model_len=40).stats()["num_blocks"] == 9


def test_free_memory_that_rises_does_not_enlarge_the_cache(make_llm, long, caplog):
    caplog.set_level(logging.INFO, "specdec")
    steady, rising = (
        make_llm(long, backend=device(100 * MIB, free), memory_utilization=0.8).stats()
        for free in (itertools.repeat(90 * MIB), itertools.count(90 * MIB, 5 * MIB))
    )
    assert rising["num_blocks"] == steady["num_blocks"] < 8 * 2**15 // 16
    assert "Free memory rose" in caplog.text


def test_memory_that_another_program_takes_meanwhile_counts_only_against_what_is_free(make_llm, long):
    def blocks(then):
        backend = device(400 * MIB, itertools.chain([400 * MIB], itertools.repeat(then)))
        return make_llm(long, backend=backend, memory_utilization=0.25).stats()["num_blocks"]

    assert blocks(400 * MIB) == blocks(200 * MIB) > blocks(80 * MIB)


@pytest.mark.parametrize("fraction", [0.9, 0.99])
def test_cache_and_graphs_together_fit_the_fraction(make_llm, long, fraction):
    backend = device(100 * MIB, itertools.repeat(100 * MIB))
    llm = make_llm(
        long,
        backend=backend,
        memory_utilization=fraction,
        speculative_config={"model": long, "num_speculative_tokens": 3},
    )
    assert len(llm.generate(random_prompts([5] * 8), greedy(3))) == 8
    stats = llm.stats()
    assert 0 < stats["estimated_graph_bytes"] < fraction * 100 * MIB - cache_of(llm).nbytes


def test_a_default_context_shrinks_to_fit_and_says_so(make_llm, long, caplog):
    stats = make_llm(long, backend=device(46 * MIB, itertools.repeat(46 * MIB)), memory_utilization=1).stats()
    assert 256 <= stats["max_model_len"] == stats["num_blocks"] * 16 < 2**15
    assert f"max_model_len is {stats['max_model_len']}" in caplog.text


@pytest.mark.parametrize("options", [{}, {"max_model_len": 2**15}, {"num_blocks": 10**6}])
def test_too_little_memory_is_refused_before_weights_load(make_llm, long, monkeypatch, options):
    monkeypatch.setattr("specdec.models.checkpoint.tensors._read", lambda *_: pytest.fail("a weight was read"))
    with pytest.raises(SpecdecError) as caught:
        make_llm(long, backend=device(16 * MIB, itertools.repeat(16 * MIB)), **options)
    assert re.search(r"[\d.]+ [MG]iB needed .* 8.00 MiB available", str(caught.value))


def test_a_backend_that_cannot_measure_memory_still_gets_a_clear_error(make_llm, tiny, monkeypatch):
    monkeypatch.setattr("specdec.worker.peers.Peers.memory", lambda self, backend: None)
    with pytest.raises(SpecdecError, match=r"Memory ran out .* num_blocks"):
        make_llm(tiny, backend=hal.Backend(), num_blocks=2**31 - 2, block_size=1024)


def test_a_backend_on_the_host_that_reports_no_memory_is_held_to_the_hosts(make_llm, long):
    with pytest.raises(SpecdecError, match="Too little memory"):
        make_llm(long, backend=hal.Backend(), num_blocks=2**31 - 2)
